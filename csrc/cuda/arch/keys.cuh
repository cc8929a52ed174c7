// How a search orders distances and keys.
//
// Distances are never negative, so their bits, read as an unsigned integer, are in their order, with NaN above inf.
#pragma once

#include <type_traits>

#include "core/real.h"

namespace cdist::cuda {

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

// After every distance, even NaN.
template <class T>
inline constexpr SortKey<T> kEmptyKey = ~SortKey<T>{};

__device__ __forceinline__ SortKey<float> bits_of(float a) { return __float_as_uint(a); }
__device__ __forceinline__ SortKey<double> bits_of(double a) { return __double_as_longlong(a); }
__device__ __forceinline__ float from_bits(SortKey<float> bits) { return __uint_as_float(bits); }
__device__ __forceinline__ double from_bits(SortKey<double> bits) { return __longlong_as_double(bits); }

// Every NaN gets the same rank, so that they tie.
template <class T>
__device__ __forceinline__ SortKey<T> sort_key_of(T distance) {
  return min(bits_of(distance), bits_of(T(NAN)));
}

// The key of a group whose least sum this is: that pair's distance or, outside the safe range, a bound from below.
template <class Metric, class T>
__device__ __forceinline__ T group_bound_of(const Metric& metric, T sum) {
  if constexpr (Metric::kRescales) {
    if (sum < metric.lowest) return 0;
    if (sum > metric.highest) return metric.finalize(metric.highest / 2) * T(0.999);
  }
  return metric.finalize(sum);
}

// Whether every group with at most this key has a pair that is no farther.
template <class Metric, class T>
__device__ __forceinline__ bool is_reached(const Metric& metric, T group_bound) {
  if constexpr (Metric::kRescales) {
    return group_bound > metric.finalize(2 * metric.lowest) * T(1.001) &&
           group_bound < metric.finalize(metric.highest / 2) * T(0.998);
  } else {
    return true;
  }
}

}  // namespace cdist::cuda
