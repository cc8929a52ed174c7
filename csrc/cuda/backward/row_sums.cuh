// Sums a sparse set of gradient terms for one row of x, in order.
//
// A group of lanes shares the row. Each lane owns a few features, and looks up a few terms for the whole group.
// Error: at most 8 roundings of the sum of the terms' magnitudes, plus the error of the terms.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {

using plan::kEdgesInFlight;

// A thread's features lie `step` apart, so that accesses to a row are coalesced at any alignment.
template <int kCount>
struct OwnFeatures {
  int step, reach;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k * step < reach) visit(k, k * step);
    }
  }
  template <class T>
  __device__ __forceinline__ void load(T (&values)[kCount], const T* first) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) values[k] = k * step < reach ? __ldg(first + k * step) : T(0);
  }
  __device__ __forceinline__ OwnFeatures only_if(bool exists) const { return {step, exists ? reach : 0}; }
};

template <class Metric>
struct alignas(16) Term {
  int64_t y_offset;  // of the other row: in elements, or in rows for ScaledRows
  typename Metric::Coefficient coefficient;

  static __device__ __forceinline__ Term none() { return {-1, {}}; }
  __device__ __forceinline__ bool exists() const { return y_offset >= 0; }

  __device__ __forceinline__ Term from_lane(int source, int lanes) const {
    if (lanes == 1) return *this;
    Term term{__shfl_sync(kAllLanes, y_offset, source, lanes)};
#pragma unroll
    for (int part = 0; part < coefficient.kSize; ++part)
      term.coefficient.part[part] = __shfl_sync(kAllLanes, coefficient.part[part], source, lanes);
    return term;
  }
};

// The other rows of the terms, in the computing type. `first` points to the thread's first feature at offset 0.
template <class T>
struct PlainRows {
  const T* first;

  template <int kCount, class Terms>
  __device__ __forceinline__ void load(T (&rows)[kEdgesInFlight][kCount], OwnFeatures<kCount> own,
                                       const Terms& terms) const {
#pragma unroll
    for (int n = 0; n < kEdgesInFlight; ++n)
      own.only_if(terms[n].exists()).load(rows[n], opaque(first + terms[n].y_offset));
  }
};

template <class T, int kCount>
struct RowSums {
  T totals[kCount] = {}, runs[kCount] = {};

  __device__ __forceinline__ T sum(int k) const { return totals[k] + runs[k]; }

  __device__ __forceinline__ void end_run() {
#pragma unroll
    for (int k = 0; k < kCount; ++k) compensated_add(totals[k], runs[k]);
  }

  template <class Metric, class Rows>
  __device__ __forceinline__ void add_run(const Metric& metric, const T (&x)[kCount], const Rows& y,
                                          OwnFeatures<kCount> own, const Term<Metric> (&terms)[kEdgesInFlight]) {
    T others[kEdgesInFlight][kCount];
    y.load(others, own, terms);
#pragma unroll
    for (int n = 0; n < kEdgesInFlight; ++n) {
      if (!terms[n].exists()) continue;
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        runs[k] = metric.accumulate_gradient(runs[k], x[k], others[n][k], terms[n].coefficient);
    }
    end_run();
  }

  // Adds `count` terms. look_up(terms, first) fills in terms first to first + kEdgesInFlight - 1, or none past the end.
  // The whole warp must call this.
  template <class Metric, class Rows, class LookUp>
  __device__ __forceinline__ void add_terms(const Metric& metric, const T (&x)[kCount], const Rows& y,
                                            OwnFeatures<kCount> own, int count, LookUp look_up) {
    const int lanes = own.step, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int first = 0; __any_sync(kAllLanes, first < count);) {
      Term<Metric> own_terms[kEdgesInFlight];
      look_up(own_terms, first + lane * kEdgesInFlight);
      int source = 0;
#pragma unroll 1
      do {
        Term<Metric> terms[kEdgesInFlight];
#pragma unroll
        for (int n = 0; n < kEdgesInFlight; ++n) terms[n] = own_terms[n].from_lane(source, lanes);
        if (first < count) add_run(metric, x, y, own, terms);
        first += kEdgesInFlight;
      } while (++source < lanes && __any_sync(kAllLanes, first < count));
    }
  }

  // Adds up the sums of `count` lanes that are `step` apart. The whole warp must call this.
  __device__ __forceinline__ void merge_lanes(int step, int count) {
#pragma unroll 1
    for (int distance = step; distance < step * count; distance *= 2) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        totals[k] = sum(k) + __shfl_xor_sync(kAllLanes, sum(k), distance);
        runs[k] = 0;
      }
    }
  }

  // Adds `count` rows of partial sums.
  __device__ __forceinline__ void add_partials(const T* first, int64_t stride, int count, OwnFeatures<kCount> own) {
#pragma unroll kEdgesInFlight
    for (int row = 0; row < count; ++row) {
      T sums[kCount];
      own.load(sums, first + row * stride);
#pragma unroll
      for (int k = 0; k < kCount; ++k) compensated_add(totals[k], runs[k] += sums[k]);
    }
  }
};

}  // namespace cdist::cuda
