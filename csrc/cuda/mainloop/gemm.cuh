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
using Stages = Pipeline<2>;

template <Format kFormat, int kBlocksPerSm>
__device__ __forceinline__ void gemm_mainloop(Stages& pipeline, int steps, double (&dots)[kWarpSums]) {
  const int packed_row = threadIdx.x / kWarp * kWarpRows + sum_row(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = shared_address(pipeline.acquire(step)), y = x + plan::kPackedTileBytes;
    pipeline.refill(step);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      multiply(dots, load_fp64(x, packed_row, half), load_fp64(x, packed_row + 8, half), y, half);
    pipeline.release();
  }
}

template <Format kFormat, int kBlocksPerSm>
__device__ __forceinline__ void gemm_mainloop(Stages& pipeline, int steps, float (&dots)[kWarpSums]) {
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
    const uint32_t x = shared_address(pipeline.acquire(step)), y = x + plan::kPackedTileBytes;
    uint32_t rows[2][2][4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) load_rows(rows[quarter / 2][quarter % 2], x, quarter);
    if constexpr (kTakesHalves) {
      if (step > 0 && step % kStepsInRun == 0) stored_totals.absorb(runs, step == kStepsInRun);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sums[kSubtileSums];
        commit_fp16x3_mma(sums, rows[0], rows[1], y + half * plan::kSubtileBytes);
        if (half == 0) pipeline.refill(step);
        wait_mma(sums);
        if (half == 1) pipeline.release();
#pragma unroll
        for (int e = 0; e < kSubtileSums; ++e) dots[half * kSubtileSums + e] += sums[e];
      }
    } else if constexpr (kFormat == Format::fp16x3) {
      float sums[kWarpSums];
      commit_fp16x3_mma(sums, rows[0], rows[1], y);
      pipeline.refill(step);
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
      pipeline.refill(step);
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

// Prefetches a later tile of y into the L2 cache. The blocks in one column of a patch start together, and would
// otherwise all wait for that tile to come from DRAM.
template <class T>
__device__ __forceinline__ void prefetch_later_tile(const Operand<T>& y, int steps) {
  constexpr unsigned kBlocksAhead = 128;
  const Patch patch;
  const unsigned col = patch.col + kBlocksAhead / patch.rows;
  if (threadIdx.x != plan::kGemmThreads - 1 || patch.row != 0 || col >= gridDim.x) return;
  const int64_t slot = blockIdx.z * y.slots + int64_t{col} * kGemmTile;
  prefetch_chunks(y.stats + slot, kGemmTile * sizeof(RowStats<T>));
  prefetch_chunks(y.tiles_of(0, slot), min(steps, 4) * plan::kPackedTileBytes);
}

// A block's tile, relative to the origin of the launch's box.
struct GemmTile {
  int64_t top, left;

  __device__ __forceinline__ GemmTile()
      : top(int64_t{Patch().top + Patch().row} * kGemmTile), left(int64_t{Patch().col} * kGemmTile) {}

  // Runs the mainloop. It also loads the RowStats of the thread's two rows into x_stats, and passes those of column
  // threadIdx.x to take_y_stats. Then consume_more(pipeline, first_step) must take `more_steps` further steps. The
  // whole block must call it, and may reuse the dynamic shared memory afterwards.
  template <Format kFormat, int kBlocksPerSm = 1, class T, class TakeStats, class ConsumeMore>
  __device__ __forceinline__ void multiply(const Operands<T>& operands, int64_t features, char* shared, int stages,
                                           T (&dots)[kWarpSums], RowStats<T> (&x_stats)[2], TakeStats take_y_stats,
                                           int more_steps, ConsumeMore consume_more) const {
    __shared__ PipelineBarriers barriers;
    const int steps = int((features + plan::packed_row_features(kFormat) - 1) / plan::packed_row_features(kFormat));
    const int64_t x_slot = blockIdx.z * operands.x.slots + top, y_slot = blockIdx.z * operands.y.slots + left;
    Stages pipeline(shared, barriers, stages, steps + more_steps,
                    {operands.x.tiles_of(0, x_slot), operands.y.tiles_of(0, y_slot)}, plan::kPackedTileBytes,
                    plan::kDistanceStageBytes);
    prefetch_later_tile(operands.y, steps);
    const RowStats<T>* own = operands.x.stats + x_slot + threadIdx.x / kWarp * kWarpRows + sum_row(0);
    x_stats[0] = own[0];
    x_stats[1] = own[8];
    if (threadIdx.x < kGemmTile) take_y_stats(operands.y.stats[y_slot + threadIdx.x]);
    gemm_mainloop<kFormat, kBlocksPerSm>(pipeline, steps, dots);
    if (more_steps > 0) consume_more(pipeline, steps);
    __syncthreads();
  }
};

}  // namespace cdist::cuda

#endif
