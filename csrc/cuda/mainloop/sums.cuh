// Compensated long sums, and reductions and scans across lanes, always in a fixed order.
#pragma once

#include "core/real.h"
#include "cuda/arch/grid.cuh"

namespace cdist::cuda {

// The running totals of a register tile that is summed in short runs (see compensated_add). They are touched only once
// per run, so they live in local memory to save registers. A sum that fits in one run never touches them.
template <class T, int kRows, int kCols>
class Totals {
 public:
  // Only the first `rows` rows are in use.
  __device__ __forceinline__ void absorb(T (&runs)[kRows][kCols], bool first, int rows = kRows) {
    if (first) {
      for_each(runs, rows, [](T& total, T& run) { total = run, run = 0; });
    } else {
      for_each(runs, rows, [](T& total, T& run) { compensated_add(total, run); });
    }
  }

  __device__ __forceinline__ void add_to(T (&runs)[kRows][kCols], int rows = kRows) {
    for_each(runs, rows, [](T total, T& run) { run += total; });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each(T (&runs)[kRows][kCols], int rows, Visit visit) {
    // threadIdx.y is always 0, but the compiler cannot know that, so this index keeps the array out of registers.
    T* const totals = totals_ + 4 * threadIdx.y;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows) break;
#pragma unroll
      for (int c = 0; c < kCols; ++c) visit(totals[r * kCols + c], runs[r][c]);
    }
  }

  alignas(16) T totals_[kRows * kCols + 4];
};

template <class Metric, class T, int kRows, int kCols>
__device__ __forceinline__ void finalize_all(const Metric& metric, T (&sums)[kRows][kCols]) {
  if (!metric.needs_finalize()) return;  // one branch for the whole tile
#pragma unroll
  for (auto& row : sums) {
#pragma unroll
    for (T& sum : row) sum = metric.finalize(sum);
  }
}

// Merges two partial results of a metric.
template <bool kAdds, class T>
__device__ __forceinline__ T merge(T a, T b) {
  return kAdds ? a + b : max_keeping_nan(a, b);
}

// An all-reduce over aligned groups of `lanes` lanes, which all get the same bits. The whole warp must call it.
template <bool kAdds, class T, int kCount>
__device__ __forceinline__ void merge_lanes(T (&values)[kCount], int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (T& value : values) value = merge<kAdds>(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
}

// How many of `count` items satisfy a test that holds for a prefix of them.
template <class Test>
__device__ __forceinline__ int partition_point(int count, Test test) {
  int passed = 0;
#pragma unroll 1
  for (int step = count > 0 ? 1 << (31 - __clz(count)) : 0; step > 0; step /= 2) {
    if (passed + step <= count && test(passed + step - 1)) passed += step;
  }
  return passed;
}

// The sum of a value over the threads before this one, and over all of them.
struct Scan {
  int before, total;
};

__device__ __forceinline__ Scan warp_scan(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  return {sum - value, __shfl_sync(kAllLanes, sum, 31)};
}

template <int kThreads>
__device__ __forceinline__ Scan block_scan(int value) {
  __shared__ int warp_totals[kThreads / 32];
  const Scan in_warp = warp_scan(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = in_warp.total;
  __syncthreads();
  Scan scan{in_warp.before, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    scan.before += warp < threadIdx.x / 32 ? warp_totals[warp] : 0;
    scan.total += warp_totals[warp];
  }
  return scan;
}

}  // namespace cdist::cuda
