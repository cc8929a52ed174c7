// The layout that the planner and the GEMM kernels must agree on. docs/accuracy.md derives the constants.
#pragma once

#include "core/problem.h"

namespace cdist::plan {

// How centred rows are packed for the tensor cores.
enum class Format {
  fp16x3,  // float32 and float16 results: a high and a low float16 half of each number, and three MMAs
  fp16,    // bfloat16 results, and searches: one float16 and one MMA
  fp64,    // float64
};
inline constexpr int kFormatCount = 3;

inline constexpr int kGemmThreads = 256, kGemmWarps = 8;
inline constexpr int kGemmTile = 128;  // the rows of a block's tile, and in forward also its columns
inline constexpr int kWarpRows = kGemmTile / kGemmWarps;

// Operands are stored as packed tiles of 128 packed rows, with the same layout in the workspace as in shared memory.
inline constexpr int kPackedRowBytes = 128;
inline constexpr int kPackedTileBytes = kGemmTile * kPackedRowBytes;
inline constexpr int kPackedTileAlignment = 1024;
inline constexpr int kMaxStages = 6;

CDIST_INLINE constexpr int real_bytes(Format format) { return format == Format::fp64 ? 8 : 4; }
CDIST_INLINE constexpr int row_stats_bytes(Format format) { return 2 * real_bytes(format); }

// Rows are centred on the nearest of this many pivots. A block of assign_rows takes kAssignedRows rows.
inline constexpr int kPivots = 64, kAssignedRows = 16;
// The pipeline steps that the pivot table of one tile of rows takes.
CDIST_INLINE constexpr int table_steps(int element_bytes) { return kPivots * element_bytes / kPackedRowBytes; }

// pack_rows: 8 to 32 lanes share a row, and each has kPackVectors vector loads in flight.
inline constexpr int kPackThreads = 128, kPackVectors = 4;

// Forward: a packed row holds this many features of one row. A stage holds one packed tile of x and one of y.
CDIST_INLINE constexpr int packed_row_features(Format format) {
  return format == Format::fp16x3 ? 32 : format == Format::fp16 ? 64 : 16;
}
CDIST_INLINE int tile_steps(Format format, int64_t features, bool has_pivots) {
  return int(ceil_div(features, packed_row_features(format))) + (has_pivots ? table_steps(real_bytes(format)) : 0);
}
inline constexpr int kDistanceStageBytes = 2 * kPackedTileBytes;
inline constexpr int kResultPitch = kGemmTile + 8;

// The shared memory for the RowStats and the pivots of a tile's columns.
CDIST_INLINE constexpr int tile_column_bytes(Format format) { return kGemmTile * (row_stats_bytes(format) + 4); }

// The epilogue reuses the stages' shared memory for the output tile.
CDIST_INLINE constexpr int result_bytes(Format format) { return kGemmTile * kResultPitch * real_bytes(format); }

// recompute_distances: a block takes kWarpRows rows by kRecomputeCols columns, and kRecomputeLanes lanes share a pair.
inline constexpr int kRecomputeCols = 4096, kRecomputeLanes = 8, kRecomputeBlocksPerSm = 3;
// If more than one pair in so many fails the guard, a row of tiles falls back to the direct kernel.
inline constexpr int kMaxRecomputedShare = 16;

// Search: a thread holds kMaxGemmGroup adjacent columns of a tile, and takes minima over groups of them.
inline constexpr int kMinGemmGroup = 4, kMaxGemmGroup = 32;

// Backward: a packed row holds one feature of all the rows of y in a step.
CDIST_INLINE constexpr int step_rows(Format format) { return format == Format::fp64 ? 16 : 32; }

// A tile of the gradient is made of subtiles of this many features, so that few columns are wasted at any width.
inline constexpr int kSubtileFeatures = 64, kSubtileBytes = kSubtileFeatures * kPackedRowBytes;
CDIST_INLINE constexpr int max_subtiles(Format format) { return format == Format::fp64 ? 2 : 4; }

// A step of y is the ColumnStats of its rows, and then its subtiles. In fp16, a packed row has room for two features,
// so a step always takes one packed tile.
inline constexpr int kColumnStatsBytes = 256;
CDIST_INLINE constexpr int step_bytes(Format format, int subtiles) {
  return kColumnStatsBytes + (format == Format::fp16 ? kPackedTileBytes : subtiles * kSubtileBytes);
}
// In shared memory, padding in front of a step aligns its subtiles.
inline constexpr int kStepPadding = kPackedTileAlignment - kColumnStatsBytes;

// The shared memory for a warp's pairs in one step, row-major or column-major, with 16 spare bytes per row or column.
CDIST_INLINE constexpr int window_bytes(int cols, int element_bytes) {
  return kWarpRows * cols * element_bytes + 16 * max(+kWarpRows, cols);
}

// The same for a grad_output that is computed, from three numbers for each column.
inline constexpr int kComputedWindowBytes = 3 * step_rows(Format::fp16x3) * sizeof(float);

// Each row has a 32-bit mask of flagged columns for each step of a split, and starts on a sector.
CDIST_INLINE constexpr int64_t mask_pitch(int64_t steps) { return round_up(steps, 8); }

// recompute_gradient: a warp takes kTermBytes of one row.
inline constexpr int kTermBytes = 1024, kTermWarps = 4, kTermBlocksPerSm = 5, kTermSharedBytes = 34 * 1024;

// pivot_terms: a thread adds the terms of kTermRows rows at a time.
inline constexpr int kTermRows = 8, kMaxWeightWarps = 14;

}  // namespace cdist::plan
