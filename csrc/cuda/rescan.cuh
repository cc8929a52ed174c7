// The distances from one row of x to any 32 rows of y, one a lane.
//
// A lane sums its features in the order and the runs of tile_sweep.cuh, so it gets the very bits that made a key.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/sums.cuh"
#include "norms.h"

namespace cdist::cuda {

// The whole warp must call each member. A lane with a negative column takes no part, and gets garbage.
template <class T>
struct Rescan {
  static constexpr int kStep = plan::kRescanStepBytes / sizeof(T), kUnstaged = 4, kLanes = 8;

  // A feature of each lane's row, and then of x. The padding spreads the transposing writes over all banks.
  using Stage = T[kStep][plan::kWarp + kVectorWidth<T>];

  const T *x, *y;
  int64_t y_stride;
  int features;
  Stage& stage;

  template <class Norm>
  __device__ __forceinline__ T distance(const Norm& norm, int col) const {
    const T sum = sweep<Norm::kRun>(col, [&](T sum, T t) { return norm.step(sum, t); });
    if constexpr (Norm::kRescales) {
      if (!(sum < norm.lowest || sum > norm.highest)) col = -1;
      if (__any_sync(kAllLanes, col >= 0)) {
        const T largest = sweep<Chebyshev<T>::kRun>(col, [](T most, T t) { return Chebyshev<T>().step(most, t); });
        const typename Norm::Scale scale = Norm::scale(largest);
        T scaled = 0;
        if (__any_sync(kAllLanes, col >= 0 && largest != 0))
          scaled = sweep<Norm::kRun>(col, [&](T sum, T t) { return norm.scaled_step(sum, t, scale); });
        if (col >= 0) return rescaled_distance(norm, largest, scaled);
      }
    }
    return norm.finish(sum);
  }

 private:
  template <int kRun, class Step>
  __device__ __forceinline__ T sweep(int col, Step step) const {
    const int lane = threadIdx.x % plan::kWarp;
    T total = 0, run = 0;
    if (features <= kUnstaged) {
      const T* own = y + greater(col, 0) * y_stride;
      T t[kUnstaged];
#pragma unroll
      for (int k = 0; k < kUnstaged; ++k) t[k] = k < features ? __ldg(x + k) - __ldg(own + k) : T(0);
#pragma unroll
      for (const T difference : t) run = step(run, difference);
      return run;
    }
#pragma unroll 1
    for (int begin = 0; begin < features; begin += kStep) {
      const int count = lesser(features - begin, +kStep);
      if (lane < count) copy_async(shared_address(&stage[lane][plan::kWarp]), x + begin + lane);
#pragma unroll 2
      for (int owner = lane / kLanes; owner < plan::kWarp; owner += plan::kWarp / kLanes) {
        const int theirs = __shfl_sync(kAllLanes, col, owner), wanted = theirs < 0 ? 0 : count - lane % kLanes;
        const T* source = y + theirs * y_stride + begin + lane % kLanes;
#pragma unroll
        for (int k = 0; k < kStep; k += kLanes) {
          if (k < wanted) copy_async(shared_address(&stage[k + lane % kLanes][owner]), source + k);
        }
      }
      if (begin > 0 && begin % kRun == 0) fold(total, run);
      wait_for_copies();
      __syncwarp();
#pragma unroll 4
      for (int k = 0; k < count; ++k) run = step(run, stage[k][plan::kWarp] - stage[k][lane]);
      __syncwarp();
    }
    return run + total;
  }
};

}  // namespace cdist::cuda
