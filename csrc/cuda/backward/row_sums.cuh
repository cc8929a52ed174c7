// Sums a sparse set of gradient terms for one row of x, in order.
//
// A group of lanes shares the row. Each lane owns a few features, and looks up a few terms for the whole group.
// Error: at most 8 roundings of the sum of the terms' magnitudes, plus the error of the terms.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {

using plan::kEdgesInFlight;
using plan::kSmallFeatures;

// A thread's features lie `step` apart, so that accesses to a row are coalesced at any alignment.
struct OwnFeatures {
  int step, reach;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) {
      if (k * step < reach) visit(k, k * step);
    }
  }
  template <class T>
  __device__ __forceinline__ void load(T (&values)[kSmallFeatures], const T* first) const {
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) values[k] = k * step < reach ? __ldg(first + k * step) : T(0);
  }
};

template <class Metric>
struct Term {
  static constexpr int64_t kNone = -1;
  int64_t y_offset = kNone;  // of the other row, in elements
  typename Metric::Coefficient coefficient{};

  __device__ __forceinline__ Term from_lane(int source, int lanes) const {
    if (lanes == 1) return *this;
    Term term{__shfl_sync(kAllLanes, y_offset, source, lanes)};
#pragma unroll
    for (int part = 0; part < coefficient.kSize; ++part)
      term.coefficient.part[part] = __shfl_sync(kAllLanes, coefficient.part[part], source, lanes);
    return term;
  }
};

template <class T>
struct RowSums {
  T totals[kSmallFeatures] = {}, runs[kSmallFeatures] = {};

  __device__ __forceinline__ T sum(int k) const { return totals[k] + runs[k]; }

  // Adds `count` terms. look_up(terms, first) fills in terms first to first + kEdgesInFlight - 1, as far as they exist.
  // `y` points to the thread's first feature at offset 0. The whole warp must call this.
  template <class Metric, class LookUp>
  __device__ __forceinline__ void add_terms(const Metric& metric, const T (&x)[kSmallFeatures], const T* y,
                                            OwnFeatures own, int count, LookUp look_up) {
    const int lanes = own.step, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int first = 0; __any_sync(kAllLanes, first < count);) {
      Term<Metric> own_terms[kEdgesInFlight];
      look_up(own_terms, first + lane * kEdgesInFlight);
      int source = 0;
#pragma unroll 1
      do {
        Term<Metric> terms[kEdgesInFlight];
        T others[kEdgesInFlight][kSmallFeatures];
#pragma unroll
        for (int n = 0; n < kEdgesInFlight; ++n) {
          terms[n] = own_terms[n].from_lane(source, lanes);
          if (terms[n].y_offset != terms[n].kNone) own.load(others[n], y + terms[n].y_offset);
        }
#pragma unroll
        for (int n = 0; n < kEdgesInFlight; ++n) {
          if (terms[n].y_offset == terms[n].kNone) continue;
#pragma unroll
          for (int k = 0; k < kSmallFeatures; ++k)
            runs[k] = metric.accumulate_gradient(runs[k], x[k], others[n][k], terms[n].coefficient);
        }
        // Other rows of the warp may have more terms, and they must not change this row's bits.
#pragma unroll
        for (int k = 0; k < kSmallFeatures && first < count; ++k) compensated_add(totals[k], runs[k]);
        first += kEdgesInFlight;
      } while (++source < lanes && __any_sync(kAllLanes, first < count));
    }
  }

  // Adds `count` rows of partial sums.
  __device__ __forceinline__ void add_partials(const T* first, int64_t stride, int count, OwnFeatures own) {
#pragma unroll kEdgesInFlight
    for (int row = 0; row < count; ++row) {
      T sums[kSmallFeatures];
      own.load(sums, first + row * stride);
#pragma unroll
      for (int k = 0; k < kSmallFeatures; ++k) compensated_add(totals[k], runs[k] += sums[k]);
    }
  }
};

}  // namespace cdist::cuda
