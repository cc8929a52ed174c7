// The tuning constants that the planner and the kernels of the reductions must agree on.
#pragma once

#include "core/reduction.h"
#include "plan/shapes.h"

namespace cdist::plan {

// row_sums: a thread owns a few rows, and the block stages the other side's rows in shared memory.
inline constexpr int kRowSumThreads = 128;

enum class RowSumKind { products, logsumexp, differences };

struct RowSumShape {
  RowSumKind kind;
  bool reads_matrix;
  int width, values;  // the coordinates and the values of a row that a thread holds, padded with zeros

  CDIST_INLINE constexpr int channels() const {
    return kind == RowSumKind::products ? values : kind == RowSumKind::logsumexp ? 2 : width;
  }
  CDIST_INLINE constexpr int stage_cols() const { return reads_matrix ? kWarp : kRowSumThreads; }

  // The register tile is thread_rows by step_cols. For differences it also keeps each pair's coordinates.
  CDIST_INLINE constexpr int step_cols(int element_bytes) const {
    const bool is_light = kind != RowSumKind::differences && width + values <= 8 && element_bytes == 4;
    return kVectorBytes / element_bytes * (is_light ? 2 : 1);
  }
  CDIST_INLINE constexpr int row_registers(int element_bytes) const {
    const int cols = step_cols(element_bytes);
    return element_bytes / 4 * (width * (kind == RowSumKind::differences ? 2 + cols : 1) + values + cols);
  }
  CDIST_INLINE constexpr int thread_rows(int element_bytes) const {
    const int fitting = 96 / row_registers(element_bytes);
    return reads_matrix || fitting < 2 ? 1 : fitting < 4 || element_bytes == 8 ? 2 : 4;
  }
  CDIST_INLINE constexpr int blocks_per_sm(int element_bytes) const {
    const int registers = thread_rows(element_bytes) * row_registers(element_bytes);
    return element_bytes == 8 ? 2 : registers > 64 ? 3 : 4;
  }
  CDIST_INLINE constexpr int shared_bytes(int element_bytes) const {
    return element_bytes * (stage_cols() * (width + values + 1 + (reads_matrix ? kRowSumThreads + 1 : 0)) + width);
  }
};

inline constexpr int kRowSumShapeCount = 19;

// A job takes the first shape of its kind that is large enough, or else tiles its channels with the last.
CDIST_INLINE constexpr RowSumShape row_sum_shape(int index) {
  constexpr RowSumKind kProducts = RowSumKind::products, kLogsumexp = RowSumKind::logsumexp,
                       kDifferences = RowSumKind::differences;
  constexpr int kWide = kMaxFusedFeatures, kMany = kMaxFusedValues;
  // clang-format off
  constexpr RowSumShape kShapes[kRowSumShapeCount] = {
      {kProducts, false, 3, 1},        {kProducts, false, 3, kMany},
      {kProducts, false, 8, 1},        {kProducts, false, 8, kMany},
      {kProducts, false, kWide, 1},    {kProducts, false, kWide, kMany},
      {kProducts, true, 0, 1},         {kProducts, true, 0, kMany},
      {kLogsumexp, false, 3, 0},       {kLogsumexp, false, 8, 0},
      {kLogsumexp, false, kWide, 0},   {kLogsumexp, true, 0, 0},
      {kDifferences, false, 3, 1},     {kDifferences, false, 3, kMany},
      {kDifferences, false, 8, 1},     {kDifferences, false, 8, kMany},
      {kDifferences, false, kWide, 1}, {kDifferences, false, kWide, kMany},
      {kDifferences, true, kWide, 0},
  };
  // clang-format on
  return kShapes[index];
}

// recompute_row_sums: a block of kFlatThreads owns this many rows of one split, which is at most kMaxSplitTiles tiles
// of the GEMM. It computes whole tiles in this tile_shape.
inline constexpr int kRecomputedSumRows = 32, kMaxSplitTiles = 16, kRecomputedSumShape = 2;
inline constexpr int kRecomputedSumSharedBytes = 42 * 1024;

CDIST_INLINE constexpr int recomputed_sum_blocks_per_sm(int element_bytes) { return element_bytes == 8 ? 2 : 3; }

// map_pairs: a block of kFlatThreads owns a tile of pairs, and stages this many features or values at a time.
inline constexpr int kMapRows = 32, kMapCols = 128, kMapStep = 16;
inline constexpr int kMapBlocksPerSm = 2;

}  // namespace cdist::plan
