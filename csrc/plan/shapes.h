// The tuning constants that the planner and the kernels must agree on.
#pragma once

#include "core/copy.h"

namespace cdist::plan {

inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;
inline constexpr int kSectorBytes = 32;
inline constexpr int kDefaultSharedBytes = 48 * 1024;  // the shared memory that a block gets without opting in to more
inline constexpr int kFlatThreads = 256;               // the block size of flat (one-dimensional) kernels

// distance_tiles: a block of row_threads x col_threads threads, each with a register tile.
struct TileShape {
  int row_threads, col_threads;
  int thread_rows, thread_cols;
  int step_bytes;     // how much of each row is staged at a time
  int blocks_per_sm;  // the occupancy target, which caps the registers per thread

  CDIST_INLINE constexpr int rows() const { return row_threads * thread_rows; }
  CDIST_INLINE constexpr int cols() const { return col_threads * thread_cols; }
  CDIST_INLINE constexpr bool is_short() const { return rows() == 32; }
  CDIST_INLINE constexpr int threads() const { return row_threads * col_threads; }
};

inline constexpr int kTileShapeCount = 6;

CDIST_INLINE constexpr TileShape tile_shape(int index) {
  constexpr TileShape kShapes[kTileShapeCount] = {
      {16, 16, 8, 8, 64, 2},   // 128 x 128
      {16, 16, 4, 4, 128, 3},  // 64 x 64
      {8, 32, 4, 4, 128, 3},   // 32 x 128
      {32, 4, 4, 4, 128, 5},   // 128 x 16
      {16, 8, 2, 4, 256, 5},   // 32 x 32
      {16, 4, 1, 4, 256, 10},  // 16 x 16
  };
  return kShapes[index];
}

// Shape 0 is only for metrics with kHasLargeTile.
CDIST_INLINE constexpr int largest_tile_shape(bool has_large_tile) { return has_large_tile ? 0 : 1; }
// A larger tile has no registers to spare for the lengths of a padded batch.
inline constexpr int kMaxPaddedTile = 64 * 64;
// The only shape that is compiled for rows of y in a half type.
inline constexpr int kHalfRowsTileShape = 2;

// distance_skinny: the adjacent entries of a row that one group of lanes computes.
inline constexpr int kSkinnyCols = 4;
inline constexpr int kSkinnyTinyFeatures = 4;
// The scalings of a span's rows need registers of their own.
CDIST_INLINE constexpr int skinny_blocks_per_sm(bool has_scalings) { return has_scalings ? 3 : 4; }

// gradient_tiles: a thread owns this many rows, and one vector of features.
inline constexpr int kGradientRows = 8;
inline constexpr int kGradientThreads = 256;
inline constexpr int kGradientStepBytes = 128;  // how much of each row of grad_output is staged at a time

// gradient_small: the adjacent features of a row that one group of lanes computes.
inline constexpr int kSmallFeatures = 4;

// gradient_low_dim: rows are padded to one of these widths.
inline constexpr int kLowDimWidthCount = 8;
inline constexpr int kLowDimThreads = 128;

CDIST_INLINE constexpr int low_dim_width(int index) {
  constexpr int kWidths[kLowDimWidthCount] = {2, 3, 4, 6, 8, 10, 12, 16};
  return kWidths[index];
}

CDIST_INLINE constexpr int low_dim_thread_cols(int row_bytes) { return row_bytes <= 48 ? 4 : row_bytes <= 96 ? 2 : 1; }
// With rows this short, a matrix no wider than a warp gets one column per thread.
CDIST_INLINE constexpr bool low_dim_has_one_col(int row_bytes) { return row_bytes <= 16; }
CDIST_INLINE constexpr int low_dim_blocks_per_sm(int row_bytes, int thread_cols) {
  if (thread_cols == 1) return row_bytes <= 16 ? 6 : 3;
  return row_bytes <= 16 ? 4 : row_bytes <= 32 ? 3 : 2;
}

// group_min_tiles: the largest tile has a specialized mainloop for each number of features in this range.
inline constexpr int kMinFixedFeatures = 2, kMaxFixedFeatures = 4;

// select_nearest: a warp takes one row. It distributes the group bounds over kBuckets buckets, four per lane, and
// stages kRefineStepBytes at a time of each row of y that it refines.
inline constexpr int kMaxShortList = 128;
inline constexpr int kSelectWarps = 4, kSelectBlocksPerSm = 6;
inline constexpr int kBuckets = 4 * kWarp;
inline constexpr int kRefineStepBytes = 128;
inline constexpr int kSelectSharedBytes = 32 * 1024;
// In a tight cluster it may refine one in this many of the columns that it has passed.
inline constexpr int kRefinedShare = 12;

// select_long: a block takes one row. It samples the group bounds, scans kLongScanStep of them at a time into a queue,
// gathers candidates in a buffer, and merges that into the row's list kListTile slots at a time.
inline constexpr int kLongSelectThreads = kSelectWarps * kWarp, kLongSelectBlocksPerSm = 6;
inline constexpr int kSampledBounds = 2048, kLongScanStep = 4096, kQueuedGroups = 256, kListTile = 512;
inline constexpr int kLongBufferBytes = 16 * 1024, kLongSelectSharedBytes = 37 * 1024;

CDIST_INLINE constexpr int long_buffer_capacity(int element_bytes) { return kLongBufferBytes / (2 * element_bytes); }

// sort_edges: the entries that a block ranks at a time.
inline constexpr int kSortTile = 2048, kSortBlocksPerSm = 3, kSortSharedBytes = 25 * 1024;

// gradient_edges: a thread owns kSmallFeatures features of a row, and loads kEdgesInFlight edges before it adds them.
inline constexpr int kEdgesInFlight = 4, kEdgeBlocksPerSm = 3;

// finish_values: the rows of a column that one thread takes at a time.
inline constexpr int kFinishedRows = 16;

// copy: the number of elements per block.
inline constexpr int kCopyTile = 2048;
// A source whose rows are adjacent in memory is transposed in tiles of kWarp rows by this many columns.
inline constexpr int kTransposedCols = kCopyTile / kWarp;

CDIST_INLINE bool transposes(const Copy& copy) {
  return copy.rank > 1 && copy.dims[1].stride == 1 && min(copy.dims[0].size, copy.dims[1].size) >= kWarp / 2 &&
         !copy.is_of_integers() && !copy.source.condensed_rows;
}

CDIST_INLINE int64_t count_tiles(const Copy& copy) {
  if (!transposes(copy)) return ceil_div(copy.count, kCopyTile);
  const int64_t cols = copy.dims[0].size, rows = copy.dims[1].size;
  return copy.count / (rows * cols) * ceil_div(rows, kWarp) * ceil_div(cols, kTransposedCols);
}

}  // namespace cdist::plan
