// p = 2: sqrt(sum (x - y)^2), or the sum itself when squared.
#pragma once

#include "metrics/base.h"

namespace cdist {

template <class T>
struct Euclidean : MetricDefaults<T> {
  using Traits = RealTraits<T>;
  using Coefficient = GradCoefficient<T, 2>;
  using Merge = Euclidean<double>;
  using MetricDefaults<T>::kIsDouble;
  static constexpr bool kRescales = true, kIsEuclidean = true, kHasGemmBounds = true;
  static constexpr int kGradientUnroll = 8;
  static constexpr Work kTypicalWork = kIsDouble ? Work{2, 30, 2, 40} : Work{2, 6, 2, 24};
  static constexpr Work kWorstWork = kIsDouble ? Work{14, 150, 5, 150} : Work{10, 80, 5, 100};

  bool squared;
  T lowest, highest, tiny_input = Traits::kTinyInput;

  static bool matches(double p) { return p == 2; }

  // A squared distance that overflows or underflows is the correct result, so only unsquared ones are recomputed.
  CDIST_INLINE explicit Euclidean(const MetricSpec& spec)
      : squared(spec.squared),
        lowest(squared ? T(0) : Traits::kMinSafeSum),
        highest(squared ? Traits::kInfinity : Traits::kMax) {}

  CDIST_INLINE T accumulate(T sum, T x, T y) const { return add_product(sum, x - y, x - y); }
  CDIST_INLINE bool needs_finalize() const { return !squared; }
  CDIST_INLINE T finalize(T sum) const { return squared ? sum : root(sum); }

  // The margin covers the rounding of the square and the root. Near overflow, a pair whose sum is inf may still be
  // nearer.
  CDIST_INLINE T sum_bound(T distance) const {
    if (squared) return distance;
    const T bound = distance * distance * T(1 + 0x1p-20);
    return bound < Traits::kMax / 2 ? max(bound, lowest) : Traits::kInfinity;
  }
  CDIST_INLINE T inner_sum_bound(T distance) const {
    if (squared) return distance;
    const T bound = min(distance * magnitude(distance) * T(1 - 0x1p-16), +Traits::kMax);
    return bound >= 2 * lowest ? bound : T(-1);
  }
  CDIST_INLINE bool bounds_differences() const { return !squared; }

  struct Scale {
    T factor, inverse;  // powers of two
  };
  static CDIST_INLINE Scale scale(T largest) {
    const int exponent = min(max(unpack(largest).exponent, -Traits::kMaxExponent), +Traits::kMaxExponent);
    return {power_of_two(-exponent, T()), power_of_two(exponent, T())};
  }
  CDIST_INLINE T scaled_accumulate(T sum, T x, T y, Scale by) const {
    const T scaled = (x - y) * by.factor;
    return add_product(sum, scaled, scaled);
  }
  CDIST_INLINE T scaled_finalize(T sum, Scale by) const { return root(sum) * by.inverse; }

  // The term is grad_output * (x - y) / distance. Two factors are used so that neither overflows or underflows.
  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    if (squared) return {{grad_output, T(2)}};
    if (distance == 0) return {{T(0), T(0)}};
    const T factor = scale(distance).factor;
    return {{fast_divide(grad_output, distance * factor), factor}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    return x == y ? sum : sum + coefficient.part[0] * ((x - y) * coefficient.part[1]);
  }
};

#ifdef __CUDACC__

template <class T>
struct FastPath<Euclidean<T>> : Euclidean<T> {
  using Coefficient = GradCoefficient<T, 1>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ Coefficient grad_coefficient(T grad_output, T distance) const {
    // Squared distances are not read, and the kernels pass 1 for them.
    return {{distance == 0 ? T(0) : fast_divide(grad_output, distance) * (this->squared ? 2 : 1)}};
  }
  __device__ __forceinline__ bool is_valid(Coefficient coefficient, T grad_output, T distance) const {
    const T size = magnitude(coefficient.part[0]);
    return (size <= RealTraits<T>::kMax) & ((size >= RealTraits<T>::kMinNormal) | (grad_output == 0) | (distance == 0));
  }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    return sum + coefficient.part[0] * (x - y);
  }
};

#endif

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<Euclidean<T>> : VectorDefaults<Euclidean<T>> {
  using V = Vector<T>;
  using Traits = RealTraits<T>;
  static constexpr int kTileRows = kRegisters == 16 ? 6 : 8;
  static constexpr int kCoefficientParts = 2, kChains = 2;
  static constexpr bool kHasFastPath = true;

  CDIST_INLINE V accumulate(V sum, V x, V y) const { return multiply_add(x - y, x - y, sum); }
  CDIST_INLINE V finalize(V sum) const { return this->scalar.squared ? sum : square_root(sum); }

  CDIST_INLINE T tiny_input() const { return this->scalar.squared ? 0 : this->scalar.tiny_input; }

  struct Rescaled : VectorDefaults<Euclidean<T>> {
    T factor;
    CDIST_INLINE V accumulate(V sum, V x, V y) const { return multiply_add((x - y) * factor, (x - y) * factor, sum); }
  };
  CDIST_INLINE Rescaled rescaled(T largest) const { return {*this, Euclidean<T>::scale(largest).factor}; }

  struct Fast : VectorDefaults<Euclidean<T>> {
    static constexpr int kCoefficientParts = 1, kChains = Vectorized::kChains;
    static constexpr bool kIsFastPath = true, kBoundByLoads = true;

    CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* coefficient) const {
      coefficient[0] = this->scalar.squared ? grad_output + grad_output : distance == 0 ? V{} : grad_output / distance;
    }
    CDIST_INLINE Mask<V> is_valid(V coefficient, V grad_output, V distance) const {
      if (this->scalar.squared) return finite(coefficient);
      return finite(coefficient) &
             ((absolute(coefficient) >= Traits::kMinNormal) | (grad_output == 0) | (distance == 0));
    }
    CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
      return multiply_add(coefficient[0], x - y, sum);
    }
  };
  CDIST_INLINE Fast fast() const { return {*this}; }

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* coefficient) const {
    V quotient;
    fast().grad_coefficient(grad_output, distance, &quotient);
    const Mask<V> valid = fast().is_valid(quotient, grad_output, distance);
    const V binade = V(Bits<V>(distance) & Bits<V>(splat(Traits::kInfinity)));
    const V factor = 1 / min(max(binade, splat(Traits::kMinNormal)), splat(1 / Traits::kMinNormal));
    coefficient[0] = valid ? quotient : this->scalar.squared ? grad_output : grad_output / (distance * factor);
    coefficient[1] = valid ? splat(T(1)) : this->scalar.squared ? splat(T(2)) : factor;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
    return multiply_add(x - y != 0 ? coefficient[0] : V{}, (x - y) * coefficient[1], sum);
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
