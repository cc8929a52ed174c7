// One tile of squared distances by the guarded GEMM. With a and b the centred rows, and n = |a|^2 + |b|^2:
//
//   distance^2 = n - 2 a.b       if all rows have one centre
//   distance^2 = U + V - 2 a.b   if each is centred on its own pivot, with U and V from the pivot tables
//
// A pair passes the guard only if that is at least guard * n. docs/accuracy.md derives the error bound.
#pragma once

#include "cuda/mainloop/flagged_pairs.cuh"
#include "cuda/mainloop/gemm.cuh"
#include "cuda/mainloop/pivot_tables.cuh"

namespace cdist::cuda {

template <class T>
struct GuardThresholds {
  T with_centre, with_pivots;

  explicit GuardThresholds(const plan::GuardedGemm& config)
      : with_centre(T(config.guard)), with_pivots(T(config.guard_with_pivots)) {}
};

#if __CUDA_ARCH__ >= 800

// A thread's pairs, in the order of tensor_cores.cuh.
template <class T>
class GuardedTile {
 public:
  // Runs the mainloop, so the whole block must call it. Before that, the first kGemmTile threads each pass the RowStats
  // of their column to take_column, which may change them. Afterwards the block may reuse `shared`.
  template <Format kFormat, int kBlocksPerSm, class TakeColumn>
  __device__ __forceinline__ void multiply(const GemmTile& tile, const Operands<T>& operands, int64_t features,
                                           char* shared, int stages, TileColumns<T>& columns, TakeColumn take_column) {
    uses_pivots_ = operands.centres.uses_pivots(blockIdx.z);
    const int steps = steps_of<kFormat>(features);
    auto pipeline = tile.start(operands, shared, stages, steps + (uses_pivots_ ? kTableSteps<T> : 0), steps);
    int x_pivots[2];
    tile.load_rows(operands.x, uses_pivots_, x_stats, x_pivots);
    if (threadIdx.x < kGemmTile) {
      const int64_t slot = blockIdx.z * operands.y.slots + tile.left + threadIdx.x;
      RowStats<T> stats = operands.y.stats[slot];
      if (uses_pivots_) columns.lines[threadIdx.x] = table_line(operands.y.cells[slot]);
      take_column(stats);
      columns.stats[threadIdx.x] = stats;
    }
    gemm_mainloop<kFormat, kBlocksPerSm>(pipeline, 0, steps, sums_);
    if (uses_pivots_) {
      __syncthreads();
#pragma unroll
      for (int e = 0; e < kWarpSums; ++e)
        sums_[e] = (-2 * x_stats[e / 2 % 2].unit) * (columns.stats[sum_col(e)].unit * sums_[e]);
      add_table_entries(sums_, pipeline, steps, x_pivots, columns.lines);
    }
    __syncthreads();
  }

  // Calls take(e, square) with the squared distance of each pair e, in order. It sets a bit in flagged[h] for each pair
  // in row h that fails the guard.
  template <class Take>
  __device__ __forceinline__ void take_squares(const TileColumns<T>& columns, GuardThresholds<T> guards,
                                               uint32_t (&flagged)[2], Take take) const {
    if (uses_pivots_) {
      guard_squares<true>(columns.stats, guards.with_pivots, flagged, take);
    } else {
      guard_squares<false>(columns.stats, guards.with_centre, flagged, take);
    }
  }

  RowStats<T> x_stats[2];

 private:
  // The sums are dot products of packed rows, or with kHasSquares already squared distances.
  template <bool kHasSquares, class Take>
  __device__ __forceinline__ void guard_squares(const RowStats<T>* y, T guard, uint32_t (&flagged)[2],
                                                Take take) const {
#pragma unroll
    for (int e = 0; e < kWarpSums; ++e) {
      const RowStats<T> a = x_stats[e / 2 % 2], b = y[sum_col(e)];
      const T norms = a.norm + b.norm, square = kHasSquares ? sums_[e] : norms - (2 * a.unit) * (b.unit * sums_[e]);
      if (!(square >= guard * norms)) flagged[e / 2 % 2] |= 1u << FlaggedPairs::bit_of_sum(e);
      take(e, square);
    }
  }

  T sums_[kWarpSums] = {};
  bool uses_pivots_;
};

// The whole warp must call this, with the index of its band in the block's tile.
__device__ __forceinline__ void store_flags(const FlaggedPairs& pairs, int64_t index, const uint32_t (&flagged)[2]) {
  const int count = __reduce_add_sync(kAllLanes, __popc(flagged[0]) + __popc(flagged[1]));
  if (threadIdx.x % kWarp == 0) pairs.counts[index] = count;
#pragma unroll
  for (int h = 0; h < 2 && count > 0; ++h) pairs.row_masks(index, sum_row(2 * h))[threadIdx.x % 4] = flagged[h];
}

#endif

}  // namespace cdist::cuda
