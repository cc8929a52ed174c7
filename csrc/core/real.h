// Scalar arithmetic that the metrics share. On a GPU the float versions are single special-function instructions.
#pragma once

#include <math.h>
#include <string.h>

#include <limits>

#include "core/problem.h"

namespace cdist {

template <class T>
struct RealTraits;

template <>
struct RealTraits<float> {
  static constexpr Dtype kDtype = Dtype::float32;
  static constexpr int kMaxExponent = 126;
  static constexpr float kMinNormal = 0x1p-126f, kMax = 0x1.fffffep127f;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  // In a sum at least this large, terms that underflowed are negligible.
  static constexpr float kMinSafeSum = 0x1p-100f;
  // Unequal numbers that are zero or at least this large have a difference whose square is not zero.
  static constexpr float kTinyInput = 0x1p-50f;
};

template <>
struct RealTraits<double> {
  static constexpr Dtype kDtype = Dtype::float64;
  static constexpr int kMaxExponent = 1022;
  static constexpr double kMinNormal = 0x1p-1022, kMax = 0x1.fffffffffffffp1023;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  static constexpr double kMinSafeSum = 0x1p-960;
  static constexpr double kTinyInput = 0x1p-480;
};

CDIST_INLINE float magnitude(float a) { return fabsf(a); }
CDIST_INLINE double magnitude(double a) { return fabs(a); }
CDIST_INLINE float with_sign_of(float a, float sign) { return copysignf(a, sign); }
CDIST_INLINE double with_sign_of(double a, double sign) { return copysign(a, sign); }
CDIST_INLINE float times_power_of_two(float a, int exponent) { return ldexpf(a, exponent); }
CDIST_INLINE double times_power_of_two(double a, int exponent) { return ldexp(a, exponent); }

template <class To, class From>
CDIST_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}
CDIST_INLINE uint32_t bits_of(float a) { return bit_cast<uint32_t>(a); }
CDIST_INLINE uint64_t bits_of(double a) { return bit_cast<uint64_t>(a); }
CDIST_INLINE float from_bits(uint32_t bits) { return bit_cast<float>(bits); }
CDIST_INLINE double from_bits(uint64_t bits) { return bit_cast<double>(bits); }

// 2^exponent, which must be a normal number.
CDIST_INLINE float power_of_two(int exponent, float) { return from_bits(uint32_t(exponent + 127) << 23); }
CDIST_INLINE double power_of_two(int exponent, double) { return from_bits(uint64_t(exponent + 1023) << 52); }

template <class T>
CDIST_INLINE bool is_finite(T a) {
  return magnitude(a) <= RealTraits<T>::kMax;
}

template <class T>
CDIST_INLINE T max_keeping_nan(T a, T b) {
  return (b > a || b != b) ? b : a;
}

// a = mantissa * 2^exponent, with the mantissa in [1, 2), for positive finite a.
template <class T>
struct Unpacked {
  T mantissa;
  int exponent;
};

CDIST_INLINE Unpacked<double> unpack(double a) {
  int exponent;
  const double half = frexp(a, &exponent);
  return {2 * half, exponent - 1};
}

#ifdef __CUDA_ARCH__

CDIST_INLINE Unpacked<float> unpack(float a) {
  const bool subnormal = a < RealTraits<float>::kMinNormal;
  const int bits = __float_as_int(subnormal ? a * 0x1p24f : a);
  return {__int_as_float((bits & 0x007fffff) | 0x3f800000), (bits >> 23) - (subnormal ? 151 : 127)};
}

#if __CUDA_ARCH__ >= 800
CDIST_INLINE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

CDIST_INLINE float log_two(float a) { return __log2f(a); }

CDIST_INLINE float log_two_of_normal(float a) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

CDIST_INLINE float exp_two(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// These are not inlined, because unrolled over a register tile they would be most of the binary.
static __device__ __noinline__ double log_two(double a) { return log2(a); }
static __device__ __noinline__ double exp_two(double a) { return exp2(a); }

// The argument must be a normal number.
CDIST_INLINE float reciprocal_root(float a) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
CDIST_INLINE double reciprocal_root(double a) { return rsqrt(a); }

// The argument must not be subnormal.
CDIST_INLINE float root(float a) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// Gives 0, inf or NaN where b or 1 / b is subnormal.
CDIST_INLINE float fast_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

CDIST_INLINE double fast_divide(double a, double b) {
  double guess;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(b));
  const double error = fma(-b, guess, 1.0);  // about 2^-20, so its cube is below rounding
  return a * fma(guess, fma(error, error, error), guess);
}

// Converts an integer of magnitude below 2^22. It avoids the conversion instruction, which shares a unit with log_two.
CDIST_INLINE float small_to_real(int a, float) { return __int_as_float(a + 0x4b400000) - 0x1.8p23f; }

#else

CDIST_INLINE Unpacked<float> unpack(float a) {
  int exponent;
  const float half = frexpf(a, &exponent);
  return {2 * half, exponent - 1};
}

CDIST_INLINE float log_two(float a) { return log2f(a); }
CDIST_INLINE float log_two_of_normal(float a) { return log2f(a); }
CDIST_INLINE float exp_two(float a) { return exp2f(a); }
CDIST_INLINE double log_two(double a) { return log2(a); }
CDIST_INLINE double exp_two(double a) { return exp2(a); }
CDIST_INLINE float reciprocal_root(float a) { return 1 / sqrtf(a); }
CDIST_INLINE double reciprocal_root(double a) { return 1 / sqrt(a); }
CDIST_INLINE float root(float a) { return sqrtf(a); }
CDIST_INLINE float fast_divide(float a, float b) { return a / b; }
CDIST_INLINE double fast_divide(double a, double b) { return a / b; }
CDIST_INLINE float small_to_real(int a, float) { return static_cast<float>(a); }

#endif

#ifdef __CUDACC__

// One instruction, where the compiler would compare and then select.
__device__ __forceinline__ float one_if_greater(float a, float b) {
  asm("set.gt.f32.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float one_if_greater(double a, double b) { return a > b; }

// 1 if t is nonzero, else 0. It runs on the FMA units, which have twice the throughput of comparisons.
__device__ __forceinline__ float is_nonzero(float t) { return __saturatef(fabsf(t) * RealTraits<float>::kInfinity); }
__device__ __forceinline__ double is_nonzero(double t) { return t != 0; }

__device__ __forceinline__ float is_equal(float a, float b) {
  asm("set.eq.f32.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ double is_equal(double a, double b) { return a == b; }

__device__ __forceinline__ float times_sign_of(float a, float t) {
  return __int_as_float(__float_as_int(a) ^ (__float_as_int(t) & 0x80000000));
}
__device__ __forceinline__ double times_sign_of(double a, double t) {
  return __hiloint2double(__double2hiint(a) ^ (__double2hiint(t) & 0x80000000), __double2loint(a));
}

__device__ __forceinline__ float at_most_one(float a) { return __saturatef(a); }
__device__ __forceinline__ double at_most_one(double a) { return fmin(a, 1.0); }

#if __CUDA_ARCH__ >= 860
__device__ __forceinline__ float min_magnitude_times_signs(float a, float b) {
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#endif

CDIST_INLINE double log_two_of_normal(double a) { return log_two(a); }
CDIST_INLINE double root(double a) { return sqrt(a); }
CDIST_INLINE double small_to_real(int a, double) { return a; }

// log2(a) as an integer and a fraction, so that the logarithm of a ratio is accurate for operands of any magnitude.
template <class T>
struct SplitLog {
  T whole, fraction;

  static CDIST_INLINE SplitLog of(T a) {
    const Unpacked<T> parts = unpack(a);
    return {small_to_real(parts.exponent, a), log_two_of_normal(parts.mantissa)};
  }
  // log2(this / larger), clamped to at most 0, since a large p would amplify a positive rounding error.
  CDIST_INLINE T below(SplitLog larger) const {
    return min((whole - larger.whole) + (fraction - larger.fraction), T(0));
  }
};

// Compensated (Kahan) summation: adds the sum of a short run of terms to the total, and leaves the rounding error in
// `run` to start the next run. The error of the whole sum is then that of one run, however many runs there are.
template <class T>
CDIST_INLINE void compensated_add_finite(T& total, T& run) {
  const T sum = total + run;
  run -= sum - total;
  total = sum;
}

// The same for a total that may be infinite, which must not turn into NaN.
template <class T>
CDIST_INLINE void compensated_add(T& total, T& run) {
  compensated_add_finite(total, run);
  if (!is_finite(total)) run = 0;
}

}  // namespace cdist
