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

// pack_rows: 8 to 32 lanes share a row, and each has kPackVectors vector loads in flight.
inline constexpr int kPackThreads = 128, kPackVectors = 4;

// Forward: a packed row holds this many features of one row. A stage holds one packed tile of x and one of y.
CDIST_INLINE constexpr int packed_row_features(Format format) {
  return format == Format::fp16x3 ? 32 : format == Format::fp16 ? 64 : 16;
}
inline constexpr int kDistanceStageBytes = 2 * kPackedTileBytes;
// If more of a warp's pairs than this fail the guard, the whole tile falls back to the direct kernel.
inline constexpr int kMaxRecomputed = 128;
inline constexpr int kResultPitch = kGemmTile + 8;

// The epilogue reuses the stages' shared memory for the output tile and the lists of pairs to recompute.
CDIST_INLINE constexpr int result_bytes(Format format) {
  return kGemmTile * kResultPitch * real_bytes(format) + kGemmWarps * kMaxRecomputed * 2;
}

// Search: a thread holds kMaxGemmGroup adjacent columns of a tile, and takes minima over groups of them.
inline constexpr int kMinGemmGroup = 4, kMaxGemmGroup = 32;

// Backward: a packed row holds one feature of all the rows of y in a step. Their RowStats follow the packed tile.
CDIST_INLINE constexpr int step_rows(Format format) { return format == Format::fp64 ? 16 : 32; }
CDIST_INLINE constexpr int tile_features(Format format) { return format == Format::fp16 ? 256 : 128; }
inline constexpr int kStepBytes = kPackedTileBytes + 256;
inline constexpr int kGradientStageBytes = kPackedTileBytes + kPackedTileAlignment;

// The shared memory for a warp's pairs in one step, row-major or column-major, with 16 spare bytes per row or column.
CDIST_INLINE constexpr int window_bytes(int cols, int element_bytes) {
  return kWarpRows * cols * element_bytes + 16 * max(+kWarpRows, cols);
}

// Shared memory holds the sums of the recomputed pairs' terms, then the pipeline stages, then the windows.
CDIST_INLINE constexpr int direct_sums_bytes(Format format) {
  return kGemmTile * tile_features(format) * real_bytes(format);
}

}  // namespace cdist::plan
