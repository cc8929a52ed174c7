// p = inf: max |x - y|. Every coordinate that ties for the maximum gets the whole gradient.
#pragma once

#include "metrics/base.h"

namespace cdist {

template <class T>
struct Chebyshev : MetricDefaults<T> {
  using Coefficient = GradCoefficient<T, 2>;
  using Merge = Chebyshev<double>;
  static constexpr bool kAdds = false;
  static constexpr int kRun = 1 << 30, kStagedValues = 2;
  static constexpr Work kTypicalWork{MetricDefaults<T>::kIsDouble ? 5 : 2, 4, 4, 20}, kWorstWork{6, 12, 6, 60};

  static bool matches(double p) { return p == RealTraits<double>::kInfinity; }
  CDIST_INLINE Chebyshev() {}
  CDIST_INLINE explicit Chebyshev(const MetricSpec&) {}

  CDIST_INLINE T accumulate(T largest, T x, T y) const { return max_keeping_nan(largest, magnitude(x - y)); }

  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    return {{distance == 0 ? T(0) : grad_output, distance}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    if (magnitude(x - y) == coefficient.part[1]) sum += coefficient.part[0] * with_sign_of(T(1), x - y);
    return sum;
  }
};

#ifdef __CUDACC__

template <class T>
struct FastPath<Chebyshev<T>> : Chebyshev<T> {
  using Coefficient = GradCoefficient<T, 2>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient coefficient, T, T) const {
    return is_finite(coefficient.part[0]);
  }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    return sum + times_sign_of(coefficient.part[0], x - y) * is_equal(magnitude(x - y), coefficient.part[1]);
  }
};

#endif

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<Chebyshev<T>> : VectorDefaults<Chebyshev<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 2;

  // Compared as integers, magnitudes keep their order and NaN is the largest. Few CPUs have a 64-bit integer maximum,
  // so doubles propagate a NaN by ORing in its bits instead.
  CDIST_INLINE V merge(V largest, V t) const {
    if constexpr (sizeof(T) == 4) return V(max(Mask<V>(largest), Mask<V>(absolute(t))));
    return V(Bits<V>(max(largest, absolute(t))) | Bits<V>(t != t ? absolute(t) : V{}));
  }
  CDIST_INLINE V accumulate(V largest, V x, V y) const { return merge(largest, x - y); }

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* coefficient) const {
    coefficient[0] = distance == 0 ? V{} : grad_output;
    coefficient[1] = distance;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
    return sum + (absolute(x - y) == coefficient[1] ? times_sign_of(coefficient[0], x - y) : V{});
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
