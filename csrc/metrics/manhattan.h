// p = 1: sum |x - y|.
#pragma once

#include "metrics/base.h"

namespace cdist {

template <class T>
struct Manhattan : MetricDefaults<T> {
  using Coefficient = GradCoefficient<T, 1>;
  static constexpr bool kGradientReadsDistances = false;
  static constexpr Work kTypicalWork{2, 4, 4, 12}, kWorstWork{2.5, 12, 6, 40};

  static bool matches(double p) { return p == 1; }
  CDIST_INLINE explicit Manhattan(const MetricSpec&) {}

  CDIST_INLINE T accumulate(T sum, T x, T y) const { return sum + magnitude(x - y); }

  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T) const { return {{grad_output}}; }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    if (x > y) sum += coefficient.part[0];
    if (x < y) sum -= coefficient.part[0];
    return sum;
  }
};

#ifdef __CUDACC__

template <class T>
struct FastPath<Manhattan<T>> : Manhattan<T> {
  using Coefficient = GradCoefficient<T, 1>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient, T grad_output, T) const { return is_finite(grad_output); }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    return sum + times_sign_of(coefficient.part[0], x - y) * is_nonzero(x - y);
  }
};

#if __CUDA_ARCH__ >= 860

// min.xorsign.abs gives the smaller of two magnitudes with the product of their signs. That is exactly the term, once
// the difference is scaled to exceed the coefficient. Unequal valid coordinates are at least 2^-79 apart.
template <>
struct FastPath<Manhattan<float>> : Manhattan<float> {
  static constexpr float kScale = 0x1p100f, kMaxGradOutput = 0x1p21f, kSmallest = 0x1p-56f, kLargest = 0x1p27f;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient, float grad_output, float) const {
    return fabsf(grad_output) <= kMaxGradOutput;
  }
  // y needs no upper limit: if it overflows when scaled, it is still larger in magnitude than every valid x.
  static __device__ __forceinline__ bool is_valid_y(float y) { return (fabsf(y) >= kSmallest) | (y == 0); }
  static __device__ __forceinline__ bool is_valid_x(float x) { return is_valid_y(x) & (fabsf(x) <= kLargest); }

  __device__ __forceinline__ float accumulate_gradient(float sum, float x, float y, Coefficient coefficient) const {
    return sum + min_magnitude_times_signs(__fmaf_rn(x, kScale, __fmul_rn(y, -kScale)), coefficient.part[0]);
  }
};

template <>
inline constexpr bool kLimitsCoordinates<FastPath<Manhattan<float>>> = true;

#endif
#endif

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<Manhattan<T>> : VectorDefaults<Manhattan<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 1, kChains = 2;
  static constexpr bool kHasFastPath = kHasSignInstruction<T>;

  CDIST_INLINE V accumulate(V sum, V x, V y) const { return sum + absolute(x - y); }

  CDIST_INLINE void grad_coefficient(V grad_output, V, V* coefficient) const { coefficient[0] = grad_output; }
  CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
    return sum + (x - y != 0 ? times_sign_of(coefficient[0], x - y) : V{});
  }

  struct Fast : VectorDefaults<Manhattan<T>> {
    static constexpr int kCoefficientParts = 1, kChains = Vectorized::kChains;
    static constexpr bool kIsFastPath = true;

    CDIST_INLINE void grad_coefficient(V grad_output, V, V* coefficient) const {
      coefficient[0] = grad_output * T(0.5);
    }
    CDIST_INLINE Mask<V> is_valid(V coefficient, V grad_output, V) const {
      return finite(coefficient) & (coefficient + coefficient == grad_output);
    }
    CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
      return multiply_add(coefficient[0], twice_sign(x - y), sum);
    }
  };
  CDIST_INLINE Fast fast() const { return {*this}; }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
