// The names of the CUDA kernels, and each kernel's configuration apart from its tiling.
#pragma once

#include <optional>
#include <variant>

#include "core/workspace.h"
#include "plan/gemm_shapes.h"

namespace cdist::plan {

// clang-format off
#define CDIST_KERNELS(X)                                                                       \
  X(copy) X(reduce_distances) X(reduce_sums)                                                   \
  X(distance_tiles) X(distance_skinny) X(distance_gemm) X(recompute_distances)                 \
  X(gradient_tiles) X(gradient_small) X(gradient_low_dim)                                      \
  X(gradient_gemm) X(pivot_terms) X(recompute_gradient)                                        \
  X(find_centres) X(compare_pivots) X(assign_x) X(assign_y) X(pack_x) X(pack_y) X(transpose_y) \
  X(group_min_tiles) X(group_min_gemm) X(select_nearest) X(merge_lists)                        \
  X(sample_splits) X(select_long) X(merge_runs) X(copy_lists)                                  \
  X(sort_edges) X(gradient_edges)                                                              \
  X(set_up_lattices) X(wrap_points) X(subtract_points)                                         \
  X(split_nodes) X(finish_subtrees) X(fit_boxes)                                               \
  X(walk_tree) X(sum_counts) X(sort_pairs) X(write_pairs)                                      \
  X(row_sums) X(row_sums_gemm) X(recompute_row_sums) X(map_pairs) X(accumulate)                \
  X(normalize_rows) X(cosine_bounds) X(finish_values)
// clang-format on

#define CDIST_ENUMERATOR(name) name,
#define CDIST_NAME(name) #name,
enum class Kernel { CDIST_KERNELS(CDIST_ENUMERATOR) };
inline constexpr const char* kKernelNames[] = {CDIST_KERNELS(CDIST_NAME)};
#undef CDIST_NAME
#undef CDIST_ENUMERATOR
#undef CDIST_KERNELS

inline const char* name_of(Kernel kernel) { return kKernelNames[int(kernel)]; }

template <Kernel kWhich>
struct ConfigOf {
  static constexpr Kernel kKernel = kWhich;
};

struct CopyElements : ConfigOf<Kernel::copy> {};

struct NormalizeRows : ConfigOf<Kernel::normalize_rows> {};

struct CosineBounds : ConfigOf<Kernel::cosine_bounds> {};

struct FinishValues : ConfigOf<Kernel::finish_values> {
  bool only_zero_rows;  // the other values are final already
};

struct DistanceTiles : ConfigOf<Kernel::distance_tiles> {
  int shape;  // see tile_shape
};

struct DistanceSkinny : ConfigOf<Kernel::distance_skinny> {
  bool has_tiny_rows;
};

struct GradientTiles : ConfigOf<Kernel::gradient_tiles> {
  int groups, vectors;  // groups of rows, and threads along the features
};

struct GradientSmall : ConfigOf<Kernel::gradient_small> {};

struct GradientLowDim : ConfigOf<Kernel::gradient_low_dim> {
  int width_index, thread_cols;
  // The partials of each gradient, as [tile][batch][row][feature]. If absent, the kernel writes the gradient directly.
  std::optional<Slot> partials[2];
};

// Adds up the partial gradients that gradient_low_dim wrote.
struct ReduceSums : ConfigOf<Kernel::reduce_sums> {
  Slot partials;
};

// One operand of a GEMM, with room for `slots` rows in each batch of a chunk.
struct PackedOperand {
  Slot stats, cells, packed_tiles;
  int64_t slots;
};

// A batch uses its sampled pivots if at least min_close_pairs pairs of them would fail a guard of `close_share`.
struct Pivots {
  double close_share;
  int min_close_pairs;
  Slot squares{}, close_pairs{};
};

// The centres and a whole operand y that are kept between calls. These slots and those of the pivots are in
// Problem::packed_y.
struct PackedRows {
  Format format;
  std::optional<Pivots> pivots;
  Slot centres, stats, cells, packed_tiles;
  int64_t bytes;
};

// What the GEMM kernels, and the kernels that pack their operands, have in common.
struct Gemm {
  Format format;
  int64_t features;
  int stages;
  Slot centres;
  std::optional<Pivots> pivots;
  int tile_steps;  // in forward, the packed tiles of one tile of rows, with those of its pivot table
  PackedOperand x, y;
  std::optional<PackedRows> prepared;  // stands in for `centres` and `y`
};

// A GEMM that gives squared distances, and flags the pairs that fail its guard.
struct GuardedGemm : Gemm {
  double guard, guard_with_pivots;
  Slot flag_counts, flag_masks;
};

struct DistanceGemm : ConfigOf<Kernel::distance_gemm>, GuardedGemm {
  int max_recomputed;  // by one block
};

struct RowSumsGemm : ConfigOf<Kernel::row_sums_gemm>, GuardedGemm {
  int channels, staged_values;  // of a row's sums, and of a column
  int split_tiles;              // RowSums::split_length, in tiles
  double term_instructions;     // of one pair at worst, from its squared distance to its row's sums
  double setup_instructions;    // of one thread
  double launch_ms;             // the limit for recompute_row_sums
  Slot tile_sums;
};

struct GradientGemm : ConfigOf<Kernel::gradient_gemm>, Gemm {
  double guard;
  int subtiles;  // of a tile
  int window_stages;
  int pivot_splits, recompute_splits;  // that a block of pivot_terms, and of recompute_gradient, takes together
  int warp_rows;                       // of pivot_terms
  double launch_ms;                    // the limit for recompute_gradient
  Slot flag_masks, first_flagged;
};

struct GroupMinGemm : ConfigOf<Kernel::group_min_gemm>, Gemm {
  // The error of a packed row relative to its length, and that of a squared distance relative to |a|^2 + |b|^2.
  double row_error, square_error;

  // What the kernel subtracts from a squared distance of residuals, relative to |a|^2 + |b|^2.
  double pivot_error() const { return 2.1 * row_error + 2 * square_error; }

  // The error of a direct inner product relative to |a| |b|: of the packing, the GEMM and the direct sum, in turn.
  double product_error() const {
    return 2.01 * row_error + square_error + (square_error == 0 ? 0 : format == Format::fp64 ? 0x1p-44 : 0x1p-15);
  }
};

// Fills Gemm::prepared, and multiplies nothing.
struct PackRows : ConfigOf<Kernel::pack_y>, Gemm {};

struct GroupMinTiles : ConfigOf<Kernel::group_min_tiles> {};

// A search with too few columns to be worth group bounds. It has only a selection, which refines every group.
struct RefineAll : ConfigOf<Kernel::select_nearest> {};

struct SetUpLattices : ConfigOf<Kernel::set_up_lattices> {};

struct WrapPoints : ConfigOf<Kernel::wrap_points> {};

struct SubtractPoints : ConfigOf<Kernel::subtract_points> {};

struct BuildArrays {
  int64_t split_nodes;  // that are larger than a block, over all levels
  Slot counts, keys, spare_rows;
};

struct SplitNodes : ConfigOf<Kernel::split_nodes> {
  BuildArrays arrays;
  int level, stage;
  int64_t first_node;  // of this level, in arrays.counts
};

struct FinishSubtrees : ConfigOf<Kernel::finish_subtrees> {
  BuildArrays arrays;
};

struct FitBoxes : ConfigOf<Kernel::fit_boxes> {
  int lowest_level, top_level;
};

// The batches of its pass are the launches, each of which resumes the one before.
struct WalkTree : ConfigOf<Kernel::walk_tree> {
  int64_t cycles;     // that one launch may take
  bool shares_heaps;  // whether they are in shared memory
  Slot next_group, progress, collectors, heaps;
};

struct SumCounts : ConfigOf<Kernel::sum_counts> {
  bool scans;
  Slot sums;
};

struct SortPairs : ConfigOf<Kernel::sort_pairs> {
  int64_t sorted;  // the length of the runs that are sorted already
};

struct WritePairs : ConfigOf<Kernel::write_pairs> {};

// For each digit, stage 2 * place counts and stage 2 * place + 1 scatters, from one array of entries to the other.
struct SortEdges : ConfigOf<Kernel::sort_edges> {
  int first_stage, end_stage;
  Slot entries[2], counts;
};

struct GradientEdges : ConfigOf<Kernel::gradient_edges> {
  bool sums_runs;                     // whether this launch sums runs of edges instead of rows
  int feature_threads, edge_threads;  // that share a row
  int warp_rows, run_length;
  Slot entries, run_sums;
};

struct RowSumTiles : ConfigOf<Kernel::row_sums> {
  int shape;  // see row_sum_shape
};

struct MapPairs : ConfigOf<Kernel::map_pairs> {};

struct AccumulateEntries : ConfigOf<Kernel::accumulate> {
  int64_t first_term;
};

using Config = std::variant<CopyElements, DistanceTiles, DistanceSkinny, DistanceGemm, GradientTiles, GradientSmall,
                            GradientLowDim, ReduceSums, GradientGemm, GroupMinTiles, GroupMinGemm, PackRows, RefineAll,
                            SortEdges, GradientEdges, RowSumTiles, RowSumsGemm, MapPairs, AccumulateEntries,
                            SetUpLattices, WrapPoints, SubtractPoints, SplitNodes, FinishSubtrees, FitBoxes, WalkTree,
                            SumCounts, SortPairs, WritePairs, NormalizeRows, CosineBounds, FinishValues>;

}  // namespace cdist::plan
