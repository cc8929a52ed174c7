// The GEMM mainloop: the dot products of 128 packed rows of x with 128 of y, for sm_80 and up.
#pragma once

#include "cuda/arch/pipeline.cuh"
#include "cuda/arch/tensor_cores.cuh"
#include "cuda/mainloop/operands.cuh"
#include "cuda/mainloop/sums.cuh"

#if __CUDA_ARCH__ >= 800

namespace cdist::cuda {

using plan::kGemmTile;
using plan::kWarpRows;

template <Format kFormat>
__device__ __forceinline__ int steps_of(int64_t features) {
  return int(ceil_div(features, plan::packed_row_features(kFormat)));
}

template <Format kFormat, int kBlocksPerSm, class Stages>
__device__ __forceinline__ void gemm_mainloop(Stages& pipeline, int first_step, int steps, double (&dots)[kWarpSums]) {
  const int packed_row = threadIdx.x / kWarp * kWarpRows + sum_row(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = shared_address(pipeline.acquire(first_step + step)), y = x + plan::kPackedTileBytes;
    pipeline.refill(first_step + step);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      multiply(dots, load_fp64(x, packed_row, half), load_fp64(x, packed_row + 8, half), y, half);
    pipeline.release();
  }
}

template <Format kFormat, int kBlocksPerSm, class Stages>
__device__ __forceinline__ void gemm_mainloop(Stages& pipeline, int first_step, int steps, float (&dots)[kWarpSums]) {
  // The tensor cores truncate, and that error would build up over a long row. So fp16x3 starts each step's MMAs from
  // zero and adds the steps outside the tensor cores.
  // For two blocks to share an SM's registers, a step takes half a tile at a time, and the totals are in memory.
  constexpr int kStepsInRun = 4;
  constexpr bool kTakesHalves = kFormat == Format::fp16x3 && kBlocksPerSm > 1;
  [[maybe_unused]] float totals[kWarpSums] = {};
  [[maybe_unused]] Totals<float, 1, kTakesHalves ? kWarpSums : 1> stored_totals;
  [[maybe_unused]] auto& runs = reinterpret_cast<float (&)[1][kWarpSums]>(dots);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = shared_address(pipeline.acquire(first_step + step)), y = x + plan::kPackedTileBytes;
    uint32_t rows[2][2][4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) load_rows(rows[quarter / 2][quarter % 2], x, quarter);
    if constexpr (kTakesHalves) {
      if (step > 0 && step % kStepsInRun == 0) stored_totals.absorb(runs, step == kStepsInRun);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sums[kSubtileSums];
        commit_fp16x3_mma(sums, rows[0], rows[1], y + half * plan::kSubtileBytes);
        if (half == 0) pipeline.refill(first_step + step);
        wait_mma(sums);
        if (half == 1) pipeline.release();
#pragma unroll
        for (int e = 0; e < kSubtileSums; ++e) dots[half * kSubtileSums + e] += sums[e];
      }
    } else if constexpr (kFormat == Format::fp16x3) {
      float sums[kWarpSums];
      commit_fp16x3_mma(sums, rows[0], rows[1], y);
      pipeline.refill(first_step + step);
      if (step > 0 && step % kStepsInRun == 0) {
#pragma unroll
        for (int e = 0; e < kWarpSums; ++e) compensated_add_finite(totals[e], dots[e]);
      }
      wait_mma(sums);
      pipeline.release();
#pragma unroll
      for (int e = 0; e < kWarpSums; ++e) dots[e] += sums[e];
    } else {
      begin_mma(dots);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) multiply(dots, rows[quarter / 2][quarter % 2], y, quarter);
      commit_mma();
      pipeline.refill(first_step + step);
      wait_mma(dots);
      pipeline.release();
    }
  }
  if constexpr (kTakesHalves) {
    if (steps > kStepsInRun) stored_totals.add_to(runs);
  } else if constexpr (kFormat == Format::fp16x3) {
#pragma unroll
    for (int e = 0; e < kWarpSums; ++e) dots[e] += totals[e];
  }
}

// Threadblock swizzle: concurrent blocks cover a patch of tiles, not a row, to keep their operands in the L2 cache.
struct Patch {
  static constexpr unsigned kMaxRows = 16;
  unsigned top = blockIdx.y / kMaxRows * kMaxRows, rows = min(+kMaxRows, gridDim.y - top);
  unsigned index = (blockIdx.y - top) * gridDim.x + blockIdx.x, col = index / rows, row = index % rows;
};

// Prefetches the start of a tile of y into the L2 cache, once for the blocks in one column of a patch. They run
// together, and would otherwise all wait for that tile to come from DRAM.
template <class T>
__device__ __forceinline__ void prefetch_tile(const Operand<T>& y, const Patch& patch, int64_t col, int steps) {
  if (threadIdx.x != plan::kGemmThreads - 1 || patch.row != 0) return;
  const int64_t slot = blockIdx.z * y.slots + col;
  prefetch_chunks(y.stats + slot, kGemmTile * sizeof(RowStats<T>));
  prefetch_chunks(y.tiles_of(0, slot), min(steps, 4) * plan::kPackedTileBytes);
}

// A block's first tile, relative to the origin of the launch's box. The block has `width` columns in all.
struct GemmTile {
  Patch patch;
  int width;
  int64_t top = int64_t{patch.top + patch.row} * kGemmTile, left = int64_t{patch.col} * width;

  __device__ __forceinline__ explicit GemmTile(int width = kGemmTile) : width(width) {}

  template <class T>
  __device__ __forceinline__ int64_t x_slot(const Operand<T>& x) const {
    return blockIdx.z * x.slots + top + threadIdx.x / kWarp * kWarpRows + sum_row(0);
  }
  // Loads the RowStats of the thread's two rows, and their pivots if those are in use.
  template <class T>
  __device__ __forceinline__ void load_rows(const Operand<T>& x, bool uses_pivots, RowStats<T> (&stats)[2],
                                            int (&pivots)[2]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      stats[h] = x.stats[x_slot(x) + 8 * h];
      pivots[h] = uses_pivots ? x.cells[x_slot(x) + 8 * h] : 0;
    }
  }

  // The whole block must call this. It starts the first copies. The dot products of the rows past `rows` are garbage.
  template <class T, class Order = InOrder>
  __device__ __forceinline__ Pipeline<2, Order> start(const Operands<T>& operands, char* shared, int stages,
                                                      int all_steps, int steps_in_tile, Order order = {},
                                                      int rows = kGemmTile) const {
    constexpr unsigned kBlocksAhead = 128;
    __shared__ PipelineBarriers barriers;
    const Pipeline<2, Order> pipeline(shared, barriers, stages, all_steps,
                                      {operands.x.tiles_of(blockIdx.z, top), operands.y.tiles_of(blockIdx.z, left)},
                                      plan::kPackedTileBytes, rows * plan::kPackedRowBytes, plan::kDistanceStageBytes,
                                      order);
    if (const unsigned later = patch.col + kBlocksAhead / patch.rows; later < gridDim.x)
      prefetch_tile(operands.y, patch, int64_t{later} * width, steps_in_tile);
    return pipeline;
  }
};

}  // namespace cdist::cuda

#endif
