// The bounds that the direct kernels give for groups of columns.
#pragma once

#include "core/real.h"

namespace cdist::cuda {

// The bound of a group whose smallest sum this is: that pair's distance or, outside the safe range, a lower bound.
template <class Metric, class T>
__device__ __forceinline__ T group_bound_of(const Metric& metric, T sum) {
  if constexpr (Metric::kRescales) {
    if (sum < metric.lowest) return 0;
    if (sum > metric.highest) return metric.finalize(metric.highest / 2) * T(0.999);
  }
  return metric.finalize(sum);
}

// Whether every group with at most this bound has a pair that is no farther.
template <class Metric, class T>
__device__ __forceinline__ bool is_reached(const Metric& metric, T bound) {
  if constexpr (Metric::kRescales) {
    return bound > metric.finalize(2 * metric.lowest) * T(1.001) &&
           bound < metric.finalize(metric.highest / 2) * T(0.998);
  } else {
    return true;
  }
}

}  // namespace cdist::cuda
