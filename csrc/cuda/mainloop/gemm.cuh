// The tile loop of the matrix product: the dot products of 128 stored rows of x with 128 of y, for sm_80 and up.
#pragma once

#include "cuda/arch/pipeline.cuh"
#include "cuda/arch/tensor_cores.cuh"
#include "cuda/mainloop/operands.cuh"

#if __CUDA_ARCH__ >= 800

namespace cdist::cuda {

using plan::kProductTile;
using plan::kWarpRows;
using Stages = Ring<2, plan::kImageBytes, plan::kDistanceStageBytes>;

template <Format kFormat>
__device__ __forceinline__ void dot_products(Stages& ring, int steps, double (&dots)[kWarpSums]) {
  const int line = threadIdx.x / kWarp * kWarpRows + sum_row(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = shared_address(ring.acquire(step)), y = x + plan::kImageBytes;
    ring.refill(step);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      multiply(dots, load_wide(x, line, half), load_wide(x, line + 8, half), y, half);
    ring.release();
  }
}

template <Format kFormat>
__device__ __forceinline__ void dot_products(Stages& ring, int steps, float (&dots)[kWarpSums]) {
  // Truncation in the tensor cores would pile up over a long row, so the split format takes each step's sum out of
  // them.
  constexpr int kStepsInRun = 4;
  [[maybe_unused]] float totals[kWarpSums] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t x = shared_address(ring.acquire(step)), y = x + plan::kImageBytes;
    uint32_t rows[2][2][4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) load_rows(rows[quarter / 2][quarter % 2], x, quarter);
    if constexpr (kFormat == Format::split) {
      float sums[kWarpSums];
      submit_split_products(sums, rows[0], rows[1], y);
      ring.refill(step);
      if (step > 0 && step % kStepsInRun == 0) {
#pragma unroll
        for (int e = 0; e < kWarpSums; ++e) fold_finite(totals[e], dots[e]);
      }
      finish_products(sums);
      ring.release();
#pragma unroll
      for (int e = 0; e < kWarpSums; ++e) dots[e] += sums[e];
    } else {
      begin_products(dots);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) multiply(dots, rows[quarter / 2][quarter % 2], y, quarter);
      submit_products();
      ring.refill(step);
      finish_products(dots);
      ring.release();
    }
  }
  if constexpr (kFormat == Format::split) {
#pragma unroll
    for (int e = 0; e < kWarpSums; ++e) dots[e] += totals[e];
  }
}

// Blocks that run together take a patch of tiles, not a row of them, so that their operands stay in the L2 cache.
struct Patch {
  static constexpr unsigned kMostRows = 16;
  unsigned top = blockIdx.y / kMostRows * kMostRows, rows = lesser(+kMostRows, gridDim.y - top);
  unsigned index = (blockIdx.y - top) * gridDim.x + blockIdx.x, col = index / rows, row = index % rows;
};

// The blocks of a patch's column start together, and would all wait for their tile of y to come from memory.
template <class T>
__device__ __forceinline__ void prefetch_later_tile(const Operand<T>& y, int steps) {
  constexpr unsigned kBlocksAhead = 128;
  const Patch patch;
  const unsigned col = patch.col + kBlocksAhead / patch.rows;
  if (threadIdx.x != plan::kProductThreads - 1 || patch.row != 0 || col >= gridDim.x) return;
  const int64_t slot = blockIdx.z * y.slots + int64_t{col} * kProductTile;
  prefetch_chunks(y.facts + slot, kProductTile * sizeof(RowFacts<T>));
  prefetch_chunks(y.images + slot * steps * plan::kLineBytes, lesser(steps, 4) * plan::kImageBytes);
}

// A block's tile, counted from the corner of the launch's box.
struct ProductTile {
  int64_t top, left;

  __device__ __forceinline__ ProductTile()
      : top(int64_t{Patch().top + Patch().row} * kProductTile), left(int64_t{Patch().col} * kProductTile) {}

  // Leaves the facts of the thread's two rows in x_facts, and hands those of column threadIdx.x to take_y_facts. The
  // whole block must call it, and may use the dynamic shared memory afterwards.
  template <Format kFormat, class T, class TakeFacts>
  __device__ __forceinline__ void multiply(const Operands<T>& operands, int64_t features, char* shared, int stages,
                                           T (&dots)[kWarpSums], RowFacts<T> (&x_facts)[2],
                                           TakeFacts take_y_facts) const {
    __shared__ RingSignals signals;
    const int steps = int((features + plan::line_features(kFormat) - 1) / plan::line_features(kFormat));
    const int64_t x_slot = blockIdx.z * operands.x.slots + top, y_slot = blockIdx.z * operands.y.slots + left;
    const int64_t row_bytes = int64_t{steps} * plan::kLineBytes;
    Stages ring(shared, signals, stages, steps,
                {operands.x.images + x_slot * row_bytes, operands.y.images + y_slot * row_bytes});
    prefetch_later_tile(operands.y, steps);
    const RowFacts<T>* own = operands.x.facts + x_slot + threadIdx.x / kWarp * kWarpRows + sum_row(0);
    x_facts[0] = own[0];
    x_facts[1] = own[8];
    if (threadIdx.x < kProductTile) take_y_facts(operands.y.facts[y_slot + threadIdx.x]);
    dot_products<kFormat>(ring, steps, dots);
    __syncthreads();
  }
};

}  // namespace cdist::cuda

#endif
