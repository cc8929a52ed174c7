// Maps block and thread indices to positions in the result. plan::Launch describes the grids.
#pragma once

#include "plan/plan.h"

namespace cdist::cuda {

inline constexpr unsigned kAllLanes = ~0u;

// The range of K that one split-K split covers.
struct Split {
  int index;  // within the launch
  int64_t begin;
  int length;

  __device__ __forceinline__ Split(const plan::Launch& launch, int index)
      : index(index),
        begin((launch.first_split + index) * launch.split_length),
        length(int(min(launch.split_length, launch.k_size - begin))) {}
};

__device__ __forceinline__ bool block_is_idle(const plan::Launch& launch) {
  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  return block < launch.first_block || block >= launch.end_block;
}

// Programmatic dependent launch: the next launch may start once every block of this one has called this.
__device__ __forceinline__ void launch_dependents([[maybe_unused]] const plan::Launch& launch) {
#if __CUDA_ARCH__ >= 900
  if (launch.is_overlapped) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Later work waits only for the last launch, so a launch must not end before the earlier one that it overlaps.
__device__ __forceinline__ void wait_for_previous_grid([[maybe_unused]] const plan::Launch& launch) {
#if __CUDA_ARCH__ >= 900
  if (launch.overlaps) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The tile of a block in a tiled kernel. Tile indices are relative to the origin of the launch's box.
struct TilePlace {
  int64_t batch, row_tile, col_tile;
  Split split;

  static __device__ __forceinline__ TilePlace of(const plan::Launch& launch) {
    unsigned col_tile = blockIdx.x, split = 0;
    if (launch.splits > 1) {
      const unsigned across = gridDim.x / unsigned(launch.splits);
      split = col_tile / across;
      col_tile -= split * across;
    }
    return {launch.origin.batches + blockIdx.z, blockIdx.y, col_tile, Split(launch, split)};
  }
};

// The work item of a flat (one-dimensional) kernel: kCols adjacent entries of a row and, if it has several rows, of
// every `row_step`-th row after it. Items past the end repeat the last one so that whole warps reach every shuffle, but
// they must store nothing.
template <int kCols>
struct ItemPlace {
  int64_t batch, row, col;
  int cols, row_step;
  bool exists;

  __device__ __forceinline__ ItemPlace(const plan::Launch& launch, unsigned item) {
    const unsigned across = launch.items_across, down = launch.items_down;
    const unsigned items = across * down * unsigned(launch.size.batches);
    exists = item < items;
    item = min(item, items - 1);
    const unsigned line = item / across, matrix = line / down;
    const int64_t first = int64_t{item - line * across} * kCols;
    batch = launch.origin.batches + matrix;
    row = launch.origin.rows + (line - matrix * down);
    col = launch.origin.cols + first;
    cols = int(min<int64_t>(kCols, launch.size.cols - first));
    row_step = down;
  }
};

// The index of this thread's work item. Each group of launch.lanes adjacent lanes shares one item.
__device__ __forceinline__ unsigned group_index(const plan::Launch& launch) {
  const int shift = __ffs(launch.lanes) - 1;
  return blockIdx.x * (blockDim.x >> shift) + (threadIdx.x >> shift);
}

}  // namespace cdist::cuda
