// What gradient_gemm leaves to recompute_gradient: the pairs that failed its guard.
#pragma once

#include <climits>

#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"

namespace cdist::cuda {

// Adjacent splits that pivot_terms or recompute_gradient takes together. Their result goes with the first.
struct SplitGroup {
  int first, count;
  int64_t begin;
  int length;

  __device__ __forceinline__ SplitGroup(const Launch& launch, int size, int index)
      : first(index * size),
        count(min(size, int(launch.splits) - first)),
        begin(Split(launch, first).begin),
        length(int(min(count * launch.split_length, launch.k_size - begin))) {}
};

// Joins the flags that the lanes of a quad have for its two rows, a byte from each. Lanes 0 and 1 get the rows' masks.
__device__ __forceinline__ uint32_t gather_row_mask(const unsigned (&flagged)[2]) {
  const bool is_odd = threadIdx.x % 2;
  uint32_t bytes = flagged[0] | flagged[1] << 16;
  bytes = __byte_perm(bytes, __shfl_xor_sync(~0u, bytes, 1), is_odd ? 0x2604 : 0x6240);
  return __byte_perm(bytes, __shfl_xor_sync(~0u, bytes, 2), is_odd ? 0x7632 : 0x5410);
}

// The column in a step for which a bit of such a mask stands.
__device__ __forceinline__ int column_of_flag(int bit) { return bit / 8 + bit % 8 * 4; }

// Each array has one item for each split, batch and row of the launch's box.
struct LeftOutTerms {
  static constexpr int kNoStep = INT_MAX;

  uint32_t* masks;   // for each step, a bit for each flagged column. Those before the first step are not written.
  int* first_steps;  // kNoStep if nothing is flagged
  int64_t mask_pitch, rows, batches;
  int group_splits;

  LeftOutTerms(const Job& job, const plan::GradientGemm& config)
      : masks(config.flag_masks.in<uint32_t>(job.workspace)),
        first_steps(config.first_flagged.in<int>(job.workspace)),
        mask_pitch(plan::mask_pitch(job.launch.split_length)),
        rows(config.x.slots),
        batches(job.launch.size.batches),
        group_splits(config.recompute_splits) {}

  __device__ __forceinline__ int64_t item(int split, int64_t batch, int64_t row) const {
    return (split * batches + batch) * rows + row;
  }
};

}  // namespace cdist::cuda
