// A time limit for work whose amount depends on the data, by the SM's clock.
#pragma once

#include "cuda/arch/grid.cuh"

namespace cdist::cuda {

struct Deadline {
  int64_t start, cycles;

  // The whole warp must call this.
  __device__ __forceinline__ bool has_passed() const { return __any_sync(kAllLanes, clock64() - start > cycles); }
};

}  // namespace cdist::cuda
