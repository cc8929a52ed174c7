// Vectorized log2 and exp2, each accurate to a few ulps.
#pragma once

#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

inline constexpr double kLogOfTwo = 0.693147180559945309417, kRootOfHalf = 0.707106781186547524401;

template <class T>
inline constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
template <class T>
inline constexpr int kExponentBias = RealTraits<T>::kMaxExponent + 1;
// Numbers between this and twice this have an ulp of 1, so their low mantissa bits hold an integer.
template <class T>
inline constexpr T kUnitScale = T(uint64_t{1} << kMantissaBits<T>);

template <class T, int kTerms>
struct Series {
  T coefficient[kTerms];

  CDIST_INLINE Vector<T> at(Vector<T> a) const {
    Vector<T> sum = splat(coefficient[kTerms - 1]);
    CDIST_UNROLL
    for (int n = kTerms - 2; n >= 0; --n) sum = multiply_add(sum, a, splat(coefficient[n]));
    return sum;
  }
};

// log2((1 + s) / (1 - s)) / s in powers of s^2, long enough for |s| < 0.172.
template <class T, int kTerms = sizeof(T) == 4 ? 5 : 10>
CDIST_INLINE constexpr Series<T, kTerms> logarithm_series() {
  Series<T, kTerms> series{};
  for (int n = 0; n < kTerms; ++n) series.coefficient[n] = T(2 / kLogOfTwo / (2 * n + 1));
  return series;
}

// 2^f in powers of f, long enough for |f| <= 1/2.
template <class T, int kTerms = sizeof(T) == 4 ? 8 : 14>
CDIST_INLINE constexpr Series<T, kTerms> power_series() {
  Series<T, kTerms> series{};
  double term = 1;
  for (int n = 0; n < kTerms; ++n, term *= kLogOfTwo / n) series.coefficient[n] = T(term);
  return series;
}

// The vector form of SplitLog in real.h, with |fraction| <= 1/2.
template <class T>
struct VectorLog {
  using V = Vector<T>;
  V whole, fraction;

  // For positive finite a, subnormal too. Anything else gives some finite number.
  static CDIST_INLINE VectorLog of(V a) {
    constexpr auto kSeries = logarithm_series<T>();
    const Mask<V> subnormal = a < RealTraits<T>::kMinNormal;
    const Bits<V> min_mantissa = Bits<V>(splat(T(kRootOfHalf)));
    const Bits<V> bits = Bits<V>(subnormal ? a * kUnitScale<T> : a) + (Bits<V>(splat(T(1))) - min_mantissa);
    const Bits<V> exponent = bits >> kMantissaBits<T>;
    const V mantissa = V(bits - (exponent << kMantissaBits<T>)+min_mantissa);
    const V whole = V(exponent | Bits<V>(splat(kUnitScale<T>))) - (kUnitScale<T> + kExponentBias<T>);
    const V s = (mantissa - 1) / (mantissa + 1);
    return {whole - (subnormal ? splat(T(kMantissaBits<T>)) : V{}), s * kSeries.at(s * s)};
  }
  CDIST_INLINE V value() const { return whole + fraction; }
  CDIST_INLINE V below(VectorLog larger) const {
    return min((whole - larger.whole) + (fraction - larger.fraction), V{});
  }
};

// 2^a, clamped to the normal range, so it is never zero, subnormal or inf.
template <class V, class T = Lane<V>>
CDIST_INLINE V clamped_exp_two(V a) {
  constexpr auto kSeries = power_series<T>();
  constexpr T kRounder = kUnitScale<T> + kExponentBias<T>;
  a = min(max(a, splat(T(-RealTraits<T>::kMaxExponent))), splat(T(kExponentBias<T>)));
  const V rounded = a + kRounder;
  return kSeries.at(a - (rounded - kRounder)) * V(Bits<V>(rounded) << kMantissaBits<T>);
}

// factor * 2^a, computed so that it overflows or underflows only if the result itself does.
template <class V>
CDIST_INLINE V times_exp_two(V factor, V a) {
  const V root = clamped_exp_two(a * Lane<V>(0.5));
  return factor * root * root;
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
