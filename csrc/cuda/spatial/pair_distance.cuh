// The distance of one pair by one thread, with the bits that search/refine.cuh gives it.
#pragma once

#include "metrics/metrics.h"

namespace cdist::cuda {

// Row is a pointer or a HalfRow.
template <int kRun, class T, class Row, class Accumulate>
__device__ __forceinline__ T sum_in_runs(const T* x, Row y, int64_t features, Accumulate accumulate) {
  constexpr int kInFlight = 4;
  static_assert(kRun % kInFlight == 0);
  T total = 0, run = 0;
#pragma unroll 1
  for (int64_t first = 0; first < features; first += kInFlight) {
    if (first > 0 && first % kRun == 0) compensated_add(total, run);
    T a[kInFlight] = {}, b[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k < features) a[k] = x[first + k], b[k] = y[first + k];
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) run = accumulate(run, a[k], b[k]);
  }
  return run + total;
}

template <class Metric, class T>
__device__ __forceinline__ bool is_out_of_range(const Metric& metric, T sum) {
  if constexpr (Metric::kRescales) {
    return sum < metric.lowest || sum > metric.highest;
  } else {
    return false;
  }
}

// The rows are read only if their sum may have overflowed or underflowed.
template <class Metric, class T, class Row>
__device__ __forceinline__ T finalize_pair(const Metric& metric, T sum, const T* x, Row y, int64_t features) {
  if constexpr (Metric::kRescales) {
    if (is_out_of_range(metric, sum)) {
      const T largest = sum_in_runs<Chebyshev<T>::kRun>(
          x, y, features, [](T maximum, T a, T b) { return Chebyshev<T>().accumulate(maximum, a, b); });
      const typename Metric::Scale scale = Metric::scale(largest);
      const auto add_scaled = [&](T scaled, T a, T b) { return metric.scaled_accumulate(scaled, a, b, scale); };
      return rescaled_distance(metric, largest,
                               sum_in_runs<Metric::kRun>(x, y, largest > 0 ? features : 0, add_scaled));
    }
  }
  return metric.finalize(sum);
}

template <class Metric, class T, class Row>
__device__ __forceinline__ T pair_distance(const Metric& metric, const T* x, Row y, int64_t features) {
  const T sum =
      sum_in_runs<Metric::kRun>(x, y, features, [&](T sum, T a, T b) { return metric.accumulate(sum, a, b); });
  return finalize_pair(metric, sum, x, y, features);
}

}  // namespace cdist::cuda
