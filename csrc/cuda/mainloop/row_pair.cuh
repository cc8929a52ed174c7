// A sum over the features of one pair of rows, which kRecomputeLanes adjacent lanes share.
// Error: at most 22 roundings of the sum.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/gemm_shapes.h"

namespace cdist::cuda {

// Whether all rows from x and y on can be loaded as vectors.
template <class T>
__device__ __forceinline__ bool are_aligned(const T* x, const T* y, int64_t x_stride, int64_t y_stride,
                                            int64_t features) {
  return (reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(y)) % plan::kVectorBytes == 0 &&
         (x_stride | y_stride | features) % kVectorWidth<T> == 0;
}

template <class T>
struct RowPair {
  const T *x, *y;
  int features;
  bool is_aligned;

  // Each lane takes the same features whether or not it can load them as vectors. The whole warp must call this.
  template <bool kAdds, class Accumulate>
  __device__ __forceinline__ T reduce(Accumulate accumulate) const {
    constexpr int kLanes = plan::kRecomputeLanes, kInFlight = 4, kWidth = kVectorWidth<T>, kApart = kLanes * kWidth;
    T total = 0, run = 0;
#pragma unroll 1
    for (int first = threadIdx.x % kLanes * kWidth; first < features; first += kInFlight * kApart) {
      T a[kInFlight * kWidth] = {}, b[kInFlight * kWidth] = {};
      if (is_aligned) {
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          if (first + u * kApart >= features) continue;
          load_vector<kWidth>(a + u * kWidth, x + first + u * kApart);
          load_vector_once(b + u * kWidth, y + first + u * kApart);
        }
      } else {
#pragma unroll
        for (int e = 0; e < kInFlight * kWidth; ++e) {
          if (const int k = first + e / kWidth * kApart + e % kWidth; k < features) a[e] = x[k], b[e] = y[k];
        }
      }
#pragma unroll
      for (int e = 0; e < kInFlight * kWidth; ++e) run = accumulate(run, a[e], b[e]);
      if (kAdds) compensated_add(total, run);
    }
    T result[1] = {total + run};
    merge_lanes<kAdds>(result, kLanes);
    return result[0];
  }
};

}  // namespace cdist::cuda
