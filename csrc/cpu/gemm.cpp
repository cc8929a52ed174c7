#include "cpu/gemm.h"

#include <algorithm>
#include <numeric>

#include "core/switches.h"
#include "cpu/partition.h"
#include "metrics/metrics.h"

namespace cdist::cpu {
namespace {

constexpr int64_t kTileQuantum = 8;

bool is_large_enough(const Problem& problem) {
  // Each row of y is centred once per group, and each row of x is sorted once. Both must be shared by enough pairs.
  constexpr int64_t kMinRows = 64, kMinCols = 256, kMinFeatures = 48;
  return problem.rows >= kMinRows && problem.cols >= kMinCols && problem.features >= kMinFeatures;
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
  constexpr int64_t kMaxFeatures = 1 << 16;  // keeps the work between two polls short
  return problem.allow_mm && (is_large_enough(problem) || switches.prefers_gemm) && traits_of(problem).is_euclidean &&
         problem.features <= kMaxFeatures && problem.rows <= INT32_MAX && !problem.distances.condensed_rows &&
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
  const Slot order = layout.take(all_rows * sizeof(int32_t)), norms = layout.take(all_rows * size_of(problem.real));
  const Slot centres = layout.take(all_groups * problem.features * size_of(problem.real));
  const Slot flagged = layout.take(all_groups * sizeof(int32_t));
  x.bytes = layout.bytes;
  if (!workspace) return x;
  x.order = order.in<int32_t>(workspace);
  x.norms = norms.in<char>(workspace);
  x.centres = centres.in<char>(workspace);
  x.flagged = flagged.in<int32_t>(workspace);
  return x;
}

bool sample_favours_gemm(const Problem& problem, const RowGroups& x, Direction direction) {
  // A flagged pair has a cost per feature, and a fixed cost that matters more on narrow rows.
  constexpr double kOverheadFeatures = 200;
  const double max_share =
      (direction == Direction::forward ? 0.12 : 0.12) * problem.features / (problem.features + kOverheadFeatures);
  const int64_t groups = problem.batch.count * x.groups.count;
  const int64_t flagged = std::accumulate(x.flagged, x.flagged + groups, int64_t{0});
  return switches.prefers_gemm || flagged <= max_share * groups * x.samples;
}

GroupSchedule schedule_groups(const Problem& problem, const RowGroups& x, Direction direction) {
  return {{true, problem.batch.count * x.sections.count, 0, 0, kGemmScratchBytes}, problem, x, direction};
}

GemmForwardSchedule schedule_gemm_forward(const Problem& problem, const RowGroups& x, int threads) {
  const int64_t size = size_of(problem.real), quantum = 2 * kWidestVectorBytes / size;
  const int64_t wanted = wanted_tasks(problem, threads), groups = problem.batch.count * x.groups.count;
  Cut cols = even_cut(problem.cols, kGemmLineBytes / size, quantum);
  refine(cols, ceil_div(wanted, groups), quantum);
  return {{wanted > 1, groups * cols.count, 0, 0, kGemmScratchBytes}, problem, x, cols};
}

GemmBackwardSchedule schedule_gemm_backward(const Problem& problem, const RowGroups& x, Gradient gradient, bool is_of_x,
                                            int threads) {
  const int64_t size = size_of(problem.real), lanes = kWidestVectorBytes / size;
  const Cut cols = even_cut(problem.cols, kGemmBlock, lanes), blocks = is_of_x ? x.groups : cols;
  Cut pieces{blocks.piece, blocks.piece}, features = even_cut(problem.features, kGemmLineBytes / size, 2 * lanes);

  // Smaller blocks repeat the packing, so they are cut only to give each thread a task.
  const int64_t wanted = min<int64_t>(wanted_tasks(problem, threads), threads);
  const int64_t per_block = ceil_div(wanted, problem.batch.count * blocks.count);
  refine(features, per_block, 4 * lanes);
  refine(pieces, ceil_div(per_block, features.count), 2 * kTileQuantum);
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
