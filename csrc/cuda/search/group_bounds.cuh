// The group bounds that the direct kernels compute for a search.
#pragma once

#include "core/real.h"

namespace cdist::cuda {

// The bound of a group, given its smallest sum: that pair's distance or, outside the safe range, a lower bound on it.
// A signed sum has been finalized already.
template <class Metric, class T>
__device__ __forceinline__ T group_bound_of(const Metric& metric, T sum) {
  if constexpr (Metric::kRescales) {
    if (sum < metric.lowest) return 0;
    if (sum > metric.highest) return metric.finalize(metric.highest / 2) * T(0.999);
  }
  return Metric::kHasSignedSums ? sum : metric.finalize(sum);
}

// Whether every group whose bound is at most `bound` really contains a pair within that distance.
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
