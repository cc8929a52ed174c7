// The layout that the planner and the matrix-product kernels must agree on. docs/accuracy.md derives the constants.
#pragma once

#include "core/problem.h"

namespace cdist::plan {

// How centred rows are stored for the tensor cores.
enum class Format {
  fp16x3,  // float32 and float16 results: two float16 halves of each number, and three products
  fp16,    // bfloat16 results: one float16, and one product
  fp64,    // float64
};
inline constexpr int kFormatCount = 3;

inline constexpr int kGemmThreads = 256, kGemmWarps = 8;
inline constexpr int kGemmTile = 128;  // rows of a block; in forward, columns too
inline constexpr int kWarpRows = kGemmTile / kGemmWarps;

// An operand reaches shared memory as images of 128 lines, which lie in the workspace just as they will there.
inline constexpr int kPackedRowBytes = 128;
inline constexpr int kPackedTileBytes = kGemmTile * kPackedRowBytes;
inline constexpr int kPackedTileAlignment = 1024;
inline constexpr int kMaxStages = 6;

CDIST_INLINE constexpr int real_bytes(Format format) { return format == Format::fp64 ? 8 : 4; }
CDIST_INLINE constexpr int row_stats_bytes(Format format) { return 2 * real_bytes(format); }

// pack_rows: from 8 to 32 lanes share a row, each with so many vectors in flight.
inline constexpr int kPackThreads = 128, kPackVectors = 4;

// Forward: a line is a few features of one row. A stage has an image of x and one of y.
CDIST_INLINE constexpr int packed_row_features(Format format) {
  return format == Format::fp16x3 ? 32 : format == Format::fp16 ? 64 : 16;
}
inline constexpr int kDistanceStageBytes = 2 * kPackedTileBytes;
inline constexpr int kMaxRecomputed = 128;  // a warp with more pairs in doubt leaves its tile to the direct kernel
inline constexpr int kResultPitch = kGemmTile + 8;

// The finished tile and the lists of doubted pairs take the place of the stages.
CDIST_INLINE constexpr int result_bytes(Format format) {
  return kGemmTile * kResultPitch * real_bytes(format) + kGemmWarps * kMaxRecomputed * 2;
}

// A search: a thread has so many adjacent columns of a tile, and takes minima over groups of them.
inline constexpr int kMinGemmGroup = 4, kMaxGemmGroup = 32;

// Backward: a line is one feature of the rows of a step. Their facts follow the image.
CDIST_INLINE constexpr int step_rows(Format format) { return format == Format::fp64 ? 16 : 32; }
CDIST_INLINE constexpr int tile_features(Format format) { return format == Format::fp16 ? 256 : 128; }
inline constexpr int kStepBytes = kPackedTileBytes + 256;
inline constexpr int kGradientStageBytes = kPackedTileBytes + kPackedTileAlignment;

// Room for a warp's pairs of one step, in lines along either axis, each with a chunk to spare.
CDIST_INLINE constexpr int window_bytes(int cols, int element_bytes) {
  return kWarpRows * cols * element_bytes + 16 * max(+kWarpRows, cols);
}

// The sums of the doubted pairs' terms come first in shared memory, then the stages, then the windows.
CDIST_INLINE constexpr int direct_sums_bytes(Format format) {
  return kGemmTile * tile_features(format) * real_bytes(format);
}

}  // namespace cdist::plan
