// The pairs that failed the guard of guarded_tile.cuh, which a later kernel computes directly.
#pragma once

#include "cuda/arch/launch.cuh"

namespace cdist::cuda {

// A band is the 16 rows of one warp of the GEMM. Indices count from the origin of the launch's box.
struct FlaggedPairs {
  static constexpr int kRowWords = plan::kGemmTile / 32;

  uint16_t* counts;  // [batch][band][column tile]
  // [batch][band][column tile][row][word], written only where the count is not 0. Word t is that of lane t of a quad.
  uint32_t* masks;
  int64_t bands, tiles;

  explicit FlaggedPairs(const Job& job, const plan::GuardedGemm& config)
      : counts(config.flag_counts.in<uint16_t>(job.workspace)),
        masks(config.flag_masks.in<uint32_t>(job.workspace)),
        bands(config.x.slots / plan::kWarpRows),
        tiles(ceil_div(job.launch.size.cols, plan::kGemmTile)) {}

  __device__ __forceinline__ int64_t index(int64_t band, int64_t tile) const {
    return (blockIdx.z * bands + band) * tiles + tile;
  }
  __device__ __forceinline__ uint32_t* row_masks(int64_t index, int row) const {
    return masks + (index * plan::kWarpRows + row) * kRowWords;
  }

  static __device__ __forceinline__ int bit_of_sum(int e) { return e / 4 * 2 + e % 2; }
  static __device__ __forceinline__ int column_of(int word, int bit) { return bit / 2 * 8 + word * 2 + bit % 2; }
};

}  // namespace cdist::cuda
