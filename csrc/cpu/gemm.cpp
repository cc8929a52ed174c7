#include "cpu/gemm.h"

#include <algorithm>
#include <numeric>

#include "core/switches.h"
#include "cpu/partition.h"
#include "metrics/metrics.h"

namespace cdist::cpu {
namespace {

constexpr int64_t kTileQuantum = 8;

// Each row of y is centred once per group, and each row of x is sorted once, so both must be in enough terms. Backward
// has more work per pair, and does not split its sums between threads.
bool is_large_enough(const Problem& problem, Direction direction) {
  constexpr int64_t kMinCols = 256;
  constexpr double kMinRowTerms = 48 << 10, kMinTerms = 1 << 25;
  const bool is_forward = direction == Direction::forward;
  const int64_t min_rows = is_forward ? 64 : 256, min_features = is_forward ? 64 : 128;
  const double row_terms = double(problem.cols) * problem.features;
  return problem.rows >= min_rows && problem.cols >= kMinCols && problem.features >= min_features &&
         row_terms >= kMinRowTerms && row_terms * problem.rows * problem.batch.count >= kMinTerms;
}

// Mirroring is as fast as the GEMM. Unlike it, that keeps both the symmetry and the ties of cdist(x, x).
bool forward_applies(const Problem& problem) { return !problem.same_points; }

// The guard needs the distances, and the rows of both matrices are read in sorted order.
bool backward_applies(const Problem& problem) {
  const auto is_broadcast = [](const BatchDim& dim) { return dim.x_broadcast || dim.y_broadcast; };
  return !problem.metric.squared && problem.distances.data && problem.distances.col_stride <= 1 &&
         problem.grad_output.col_stride <= 1 &&
         std::none_of(problem.batch.dims, problem.batch.dims + problem.batch.rank, is_broadcast);
}

}  // namespace

bool gemm_applies(const Problem& problem, Direction direction, const Limits& limits) {
  return problem.allow_mm && (is_large_enough(problem, direction) || switches.prefers_gemm) &&
         traits_of(problem).is_euclidean && problem.features <= kMaxGemmFeatures && problem.rows <= INT32_MAX &&
         !problem.distances.condensed_rows &&
         (direction == Direction::forward ? forward_applies(problem) : backward_applies(problem)) &&
         lay_out_groups(problem, nullptr).bytes + kGemmScratchBytes <= limits.workspace_bytes;
}

RowGroups lay_out_groups(const Problem& problem, void* workspace) {
  constexpr int64_t kMinSamples = 128, kMinGroupSamples = 16, kColsPerSectionGroup = 32;
  const Cut groups = even_cut(problem.rows, kGemmBlock, kTileQuantum);
  // Longer sections give tighter groups, but take more passes to sort.
  const int64_t section_groups = std::clamp<int64_t>(problem.cols / kColsPerSectionGroup, 1, kMaxSectionGroups);
  const int64_t all_rows = problem.batch.count * problem.rows, all_groups = problem.batch.count * groups.count;
  RowGroups x{groups, even_cut(problem.rows, section_groups * groups.piece, groups.piece),
              max(kMinSamples / all_groups, kMinGroupSamples)};

  WorkspaceLayout layout;
  const Slot sketches = layout.take(all_rows * kSketchFeatures * size_of(problem.real));
  const Slot order = layout.take(all_rows * sizeof(int32_t)), norms = layout.take(all_rows * size_of(problem.real));
  const Slot centres = layout.take(all_groups * problem.features * size_of(problem.real));
  const Slot flagged = layout.take(all_groups * sizeof(int32_t));
  x.bytes = layout.bytes;
  if (!workspace) return x;
  x.sketches = sketches.in<char>(workspace);
  x.order = order.in<int32_t>(workspace);
  x.norms = norms.in<char>(workspace);
  x.centres = centres.in<char>(workspace);
  x.flagged = flagged.in<int32_t>(workspace);
  return x;
}

bool sample_favours_gemm(const Problem& problem, const RowGroups& x) {
  // A flagged pair has a cost per feature, and a fixed cost that matters more on narrow rows.
  constexpr double kMaxShare = 0.09, kOverheadFeatures = 200;
  const double max_share = kMaxShare * problem.features / (problem.features + kOverheadFeatures);
  const int64_t groups = problem.batch.count * x.groups.count;
  const int64_t flagged = std::accumulate(x.flagged, x.flagged + groups, int64_t{0});
  return switches.prefers_gemm || flagged <= max_share * groups * x.samples;
}

GroupSchedule schedule_sort(const Problem& problem, const RowGroups& x, Direction direction, int threads) {
  GroupSchedule schedule = schedule_describe(problem, x, direction, threads);
  schedule.merge_tasks = problem.batch.count * x.sections.count;
  const int64_t signs_bytes = round_up(problem.features, kSketchFeatures) * size_of(problem.real);
  schedule.scratch_bytes = max(kSortScratchBytes, signs_bytes);
  return schedule;
}

GroupSchedule schedule_describe(const Problem& problem, const RowGroups& x, Direction direction, int threads) {
  const int64_t tasks = problem.batch.count * x.groups.count;
  return {{wanted_tasks(problem, threads) > 1, tasks, 0, 0, 0}, problem, x, direction};
}

GemmForwardSchedule schedule_gemm_forward(const Problem& problem, const RowGroups& x, int threads) {
  const int64_t size = size_of(problem.real), quantum = 2 * kWidestVectorBytes / size;
  const int64_t wanted = wanted_tasks(problem, threads), groups = problem.batch.count * x.groups.count;
  // Wider blocks would save little here, and would not stay in the L2 cache.
  Cut cols = even_cut(problem.cols, kGemmLineBytes / 2 / size, quantum);
  refine(cols, ceil_div(wanted, groups), quantum);
  return {{wanted > 1, groups * cols.count, 0, 0, kGemmForwardScratchBytes}, problem, x, cols};
}

GemmBackwardSchedule schedule_gemm_backward(const Problem& problem, const RowGroups& x, Gradient gradient, bool is_of_x,
                                            int threads) {
  const int64_t size = size_of(problem.real), lanes = kWidestVectorBytes / size;
  const Cut cols = even_cut(problem.cols, kGemmBlock, lanes), blocks = is_of_x ? x.groups : cols;
  Cut pieces{blocks.piece, blocks.piece}, features = even_cut(problem.features, kGemmLineBytes / size, 2 * lanes);

  // Smaller blocks repeat the packing, so they are cut only to give each thread a task.
  const int64_t wanted = min<int64_t>(wanted_tasks(problem, threads), threads);
  const int64_t per_block = ceil_div(wanted, problem.batch.count * blocks.count);
  refine(pieces, ceil_div(per_block, features.count), 4 * kTileQuantum);
  refine(features, ceil_div(per_block, pieces.count), 4 * lanes);
  const int64_t tasks = problem.batch.count * blocks.count * pieces.count * features.count;
  return {{wanted > 1, tasks, 0, 0, kGemmScratchBytes},
          problem,
          x,
          gradient,
          is_of_x,
          blocks,
          pieces,
          features,
          is_of_x ? cols : x.groups};
}

}  // namespace cdist::cpu
