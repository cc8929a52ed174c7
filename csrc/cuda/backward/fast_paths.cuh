// Faster forms of each norm's gradient, free of branches and predicates. They have the norms' weigh and pull, and are
// right for the pairs that serves() accepts. A step with any other pair uses the norm itself.
#pragma once

#include "metrics/metrics.h"

namespace cdist::cuda {

// 1 if t is not zero, else 0. It runs on the multiply-add units, which are twice as many as those that compare.
__device__ __forceinline__ float is_nonzero(float t) { return __saturatef(fabsf(t) * RealTraits<float>::kInfinity); }
__device__ __forceinline__ double is_nonzero(double t) { return t != 0; }

__device__ __forceinline__ float times_sign_of(float a, float t) {
  return __int_as_float(__float_as_int(a) ^ (__float_as_int(t) & 0x80000000));
}
__device__ __forceinline__ double times_sign_of(double a, double t) {
  return __hiloint2double(__double2hiint(a) ^ (__double2hiint(t) & 0x80000000), __double2loint(a));
}

__device__ __forceinline__ float is_equal(float a, float b) {
  asm("set.eq.f32.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ double is_equal(double a, double b) { return a == b; }

__device__ __forceinline__ float at_most_one(float a) { return __saturatef(a); }
__device__ __forceinline__ double at_most_one(double a) { return fmin(a, 1.0); }

template <class Metric>
struct FastPath;

template <class T>
struct FastPath<Manhattan<T>> : Manhattan<T> {
  using Coefficient = GradCoefficient<T, 1>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient, T grad_output, T) const { return is_finite(grad_output); }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    return sum + times_sign_of(weight.part[0], x - y) * is_nonzero(x - y);
  }
};

// Whether a rule also asks is_valid_x and is_valid_y of each coordinate.
template <class Rule>
inline constexpr bool kLimitsCoordinates = false;

#if __CUDA_ARCH__ >= 860

// One instruction gives the lesser of two sizes with the product of their signs. That is exactly the term, once the
// difference is lifted above the weight. Unequal coordinates that are served lie at least 2^-79 apart.
template <>
struct FastPath<Manhattan<float>> : Manhattan<float> {
  static constexpr float kLift = 0x1p100f, kHeaviest = 0x1p21f, kSmallest = 0x1p-56f, kLargest = 0x1p27f;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient, float grad_output, float) const {
    return fabsf(grad_output) <= kHeaviest;
  }
  // A y that overflows when it is lifted is still beyond every x.
  static __device__ __forceinline__ bool is_valid_y(float y) { return (fabsf(y) >= kSmallest) | (y == 0); }
  static __device__ __forceinline__ bool is_valid_x(float x) { return is_valid_y(x) & (fabsf(x) <= kLargest); }

  __device__ __forceinline__ float vjp(float sum, float x, float y, Coefficient weight) const {
    float term = __fmaf_rn(x, kLift, __fmul_rn(y, -kLift));
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(term) : "f"(weight.part[0]));
    return sum + term;
  }
};

template <>
inline constexpr bool kLimitsCoordinates<FastPath<Manhattan<float>>> = true;

#endif

template <class T>
struct FastPath<Euclidean<T>> : Euclidean<T> {
  using Coefficient = GradCoefficient<T, 1>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ Coefficient grad_coefficient(T grad_output, T distance) const {
    // Squared distances are not read, and stand at 1.
    return {{distance == 0 ? T(0) : fast_divide(grad_output, distance) * (this->squared ? 2 : 1)}};
  }
  __device__ __forceinline__ bool is_valid(Coefficient weight, T grad_output, T distance) const {
    const T size = magnitude(weight.part[0]);
    return (size <= RealTraits<T>::kMax) & ((size >= RealTraits<T>::kMinNormal) | (grad_output == 0) | (distance == 0));
  }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    return sum + weight.part[0] * (x - y);
  }
};

template <class T>
struct FastPath<Chebyshev<T>> : Chebyshev<T> {
  using Coefficient = GradCoefficient<T, 2>;

  __device__ __forceinline__ bool applies() const { return true; }
  __device__ __forceinline__ bool is_valid(Coefficient weight, T, T) const { return is_finite(weight.part[0]); }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    return sum + times_sign_of(weight.part[0], x - y) * is_equal(magnitude(x - y), weight.part[1]);
  }
};

template <class T>
struct FastPath<Minkowski<T>> : Minkowski<T> {
  using Coefficient = GradCoefficient<T, 2>;

  // From here up, a ratio that underflows has a power too small to matter.
  __device__ __forceinline__ bool applies() const { return this->p >= T(1.25); }
  __device__ __forceinline__ Coefficient grad_coefficient(T grad_output, T distance) const {
    return distance == 0 ? Coefficient{{T(0), T(1)}} : Coefficient{{grad_output, fast_divide(T(1), distance)}};
  }
  __device__ __forceinline__ bool is_valid(Coefficient weight, T, T) const {
    return is_finite(weight.part[0]) & (weight.part[1] >= RealTraits<T>::kMinNormal) & is_finite(weight.part[1]);
  }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    const T ratio = at_most_one(magnitude(x - y) * weight.part[1]);
    return sum + times_sign_of(weight.part[0], x - y) * exp_two(this->p_minus_one * log_two_of_normal(ratio));
  }
};

}  // namespace cdist::cuda
