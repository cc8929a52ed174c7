#include "cpu/schedule.h"

#include <algorithm>

#include "cpu/partition.h"
#include "metrics/metrics.h"

namespace cdist::cpu {
namespace {

constexpr int64_t kRowQuantum = 24;  // a multiple of every register tile's height
constexpr int64_t kMaxSplits = 64;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kFewRows = 4;

// Work is counted in features of one pair under a cheap metric. kTaskWork takes about as long as starting the threads,
// and kThreadWork is worth one more of them.
constexpr double kThreadWork = 1 << 16, kTaskWork = 1 << 18;

double work_of(const Problem& problem) {
  constexpr double kPairOverhead = 12, kMatrixOverhead = 1000;
  const double feature_cost = traits_of(problem).cpu_cost;
  // Reading a row costs about as much as pairing it with four others.
  const double pairs = (problem.rows + 4.0) * (problem.cols + 4.0);
  const double matrix = pairs * (problem.features + kPairOverhead) * feature_cost * (size_of(problem.real) / 4);
  return (matrix + kMatrixOverhead) * problem.batch.count;
}

int64_t worthwhile_tasks(const Problem& problem, int64_t maximum, double task_work = kTaskWork) {
  return static_cast<int64_t>(max(min(work_of(problem) / task_work, double(maximum)), 1.0));
}

bool is_skinny(const Problem& problem) {
  constexpr int64_t kFewCols = 12, kLongRow = 32;
  return problem.features >= kLongRow && (problem.rows <= kFewRows || max(problem.rows, problem.cols) <= kFewCols);
}

int64_t panel_cols(const Problem& problem) {
  return kPanelBytes / size_of(problem.real) / std::clamp<int64_t>(problem.features, 1, kMaxPanelK);
}

// Copying a distance across the diagonal is cheaper than computing it only if rows are wide.
bool is_worth_mirroring(const Problem& problem) {
  constexpr int64_t kMinRows = 384, kMinCost = 48;
  return problem.same_points && !problem.distances.condensed_rows && problem.rows >= kMinRows &&
         problem.features * traits_of(problem).cpu_cost >= kMinCost;
}

// Split-K: a few long rows have too few pairs to keep the threads busy, so their features are split too.
Cut splits_of(const Problem& problem) {
  constexpr int64_t kMinSplitLength = 4096;
  const int64_t fitting = kMaxPartialsBytes / size_of(problem.real) / problem.batch.count / problem.rows / problem.cols;
  const int64_t count = min(min(fitting, problem.features / kMinSplitLength), worthwhile_tasks(problem, kMaxSplits));
  return {problem.features, round_up(ceil_div(problem.features, max<int64_t>(count, 1)), kMaxPanelK)};
}

// Likewise a small gradient has too few elements, so its sum over the columns is split.
Cut splits_of(const Vjp& vjp, int64_t steps, int64_t gradient_bytes, int64_t feature_blocks) {
  const int64_t blocks = vjp.kept * ceil_div(vjp.problem.rows, kRowQuantum) * feature_blocks;
  const int64_t count = min(kMaxPartialsBytes / gradient_bytes, worthwhile_tasks(vjp.problem, kMaxSplits) / blocks);
  return {steps, ceil_div(steps, max<int64_t>(count, 1))};
}

}  // namespace

int64_t wanted_tasks(const Problem& problem, int threads) {
  if (threads == 1 || work_of(problem) < kTaskWork) return 1;
  return max(worthwhile_tasks(problem, threads, kThreadWork), worthwhile_tasks(problem, threads * kTasksPerThread));
}

Cut even_cut(int64_t length, int64_t maximum, int64_t quantum) {
  const int64_t count = ceil_div(length, maximum / quantum * quantum);
  return {length, min(round_up(ceil_div(length, count), quantum), length)};
}

void refine(Cut& cut, int64_t wanted, int64_t quantum) {
  if (cut.count < wanted) cut = even_cut(cut.length, max(round_up(cut.length / wanted, quantum), quantum), quantum);
}

ForwardSchedule schedule_forward(const Problem& given, int threads) {
  constexpr int64_t kMaxCols = 256;
  const Problem problem = given.cols <= kFewRows && given.rows > given.cols ? transposed(given) : given;
  const bool lanes_hold_features = is_skinny(problem);

  const int64_t size = size_of(problem.real), lanes = kWidestVectorBytes / size;
  const Cut splits = splits_of(problem);
  Cut cols = even_cut(problem.cols, min(panel_cols(problem), kMaxCols), 2 * lanes);
  Cut rows = even_cut(problem.rows, kSumsBytes / size / round_up(cols.piece, lanes), kRowQuantum);

  const int64_t wanted = wanted_tasks(problem, threads);
  const int64_t blocks = ceil_div(wanted, problem.batch.count * splits.count);
  refine(cols, ceil_div(blocks, rows.count), lanes_hold_features ? kFewRows : 2 * lanes);
  refine(rows, ceil_div(blocks, cols.count), lanes_hold_features ? 1 : kRowQuantum / 4);

  const int64_t tasks = problem.batch.count * splits.count * rows.count * cols.count;
  const int64_t split_rows = splits.count > 1 ? problem.batch.count * problem.rows : 0;
  const int64_t partials_bytes = splits.count * split_rows * problem.cols * size;
  const bool mirrors = splits.count == 1 && is_worth_mirroring(problem);
  const int64_t merge_tasks = mirrors ? problem.batch.count * ceil_div(problem.rows, kMirrorRows) : split_rows;
  return {{wanted > 1, tasks, merge_tasks, partials_bytes, kForwardScratchBytes},
          problem,
          lanes_hold_features,
          mirrors,
          rows,
          cols,
          splits};
}

BackwardSchedule schedule_backward(const Vjp& vjp, int threads) {
  const Problem& problem = vjp.problem;
  const int64_t size = size_of(problem.real), lanes = kWidestVectorBytes / size;
  Cut features = even_cut(problem.features, kGradientLineBytes / size, lanes);
  Cut rows = even_cut(problem.rows, kCoefficientLineBytes / size, kRowQuantum);
  static_assert(kCoefficientLineBytes / sizeof(float) * kGradientLineBytes <= kSumsBytes);

  const Cut runs{problem.cols, kStepCols};
  const Cut elements{vjp.kept * problem.rows * problem.features, kGradientLineBytes / size};
  const Cut splits = splits_of(vjp, vjp.summed * runs.count, elements.length * size, features.count);

  const int64_t wanted = wanted_tasks(problem, threads);
  const int64_t blocks = ceil_div(wanted, vjp.kept * splits.count);
  refine(rows, ceil_div(blocks, features.count), kRowQuantum / 2);
  refine(features, ceil_div(blocks, rows.count), 4 * lanes);

  const int64_t tasks = vjp.kept * splits.count * rows.count * features.count;
  const int64_t merge_tasks = splits.count > 1 ? elements.count : 0;
  const int64_t partials_bytes = splits.count > 1 ? splits.count * elements.length * size : 0;
  return {{wanted > 1, tasks, merge_tasks, partials_bytes, kBackwardScratchBytes},
          vjp,
          rows,
          features,
          runs,
          splits,
          elements};
}

SearchSchedule schedule_search(const Search& search, int threads) {
  constexpr int64_t kMaxCols = 128, kLongBlockRows = 3 * kRowQuantum;
  const Problem& problem = search.problem;
  // Column tiles write no sum without a feature. A signed sum from the skinny kernel would be no safe bound.
  const bool lanes_hold_features = (is_skinny(problem) && !traits_of(problem).has_signed_sums) || problem.features == 0;
  const int64_t size = size_of(problem.real), quantum = 2 * kWidestVectorBytes / size;
  int64_t step_cols = min(panel_cols(problem), kMaxCols) / quantum * quantum;
  Cut rows = even_cut(problem.rows, kSumsBytes / size / step_cols, kRowQuantum);
  const int64_t widened_bytes =
      (problem.normalizes_y ? problem.features : widened_pitch(problem.y, problem.features)) * size;
  if (widened_bytes > 0) {
    // The skinny kernel does too little with a row to pay for reading it back from the L2 cache.
    const int64_t fitting = (lanes_hold_features ? kPanelBytes : kMaxWidenedBytes) / widened_bytes;
    const int64_t unit = fitting >= quantum ? quantum : fitting >= kFewRows ? kFewRows : 1;
    step_cols = std::clamp<int64_t>(fitting / unit * unit, 1, step_cols);
  }

  // Columns are partitioned first, since every block of rows reads and transposes all of its part.
  const int64_t wanted = wanted_tasks(problem, threads);
  const int64_t blocks = ceil_div(wanted, problem.batch.count), lists = problem.batch.count * problem.rows;
  const int64_t part_bytes = lists * search.k * (size + sizeof(int64_t));
  const int64_t count = max<int64_t>(min(ceil_div(blocks, rows.count), kMaxPartialsBytes / part_bytes), 1);
  const int64_t part_cols = round_up(ceil_div(problem.cols, count), lanes_hold_features ? 1 : quantum);
  Cut parts{problem.cols, max<int64_t>(part_cols, 1)};
  parts.count = max<int64_t>(parts.count, 1);  // an empty part still writes the empty slots
  // Where long lists leave no room for parts, the blocks of rows get short only if each thread needs one.
  int64_t row_blocks = ceil_div(blocks, parts.count);
  if (count < ceil_div(blocks, rows.count)) {
    const int64_t sharers = ceil_div(threads, problem.batch.count * parts.count);
    row_blocks = min(row_blocks, round_up(ceil_div(problem.rows, kLongBlockRows), sharers));
  }
  refine(rows, row_blocks, lanes_hold_features ? 1 : kRowQuantum / 4);

  const int64_t tasks = problem.batch.count * parts.count * rows.count;
  const int64_t merge_tasks = parts.count > 1 ? lists : 0;
  const int64_t partials_bytes = parts.count > 1 ? parts.count * part_bytes : 0;
  return {{wanted > 1, tasks, merge_tasks, partials_bytes, kForwardScratchBytes + step_cols * widened_bytes},
          search,
          lanes_hold_features,
          rows,
          parts,
          step_cols};
}

EdgeSchedule schedule_edges(const EdgeVjp& vjp, const EdgeChunk& chunk, const SortedEdge* entries) {
  constexpr double kEdgeOverhead = 200, kFeatureCost = 4;
  const Cut features{chunk.features, kEdgeFeatureBytes / size_of(vjp.real)};
  const int64_t width = min(features.piece, chunk.features);
  const double row_edges = double(vjp.out_degree()) + double(chunk.edges) / double(chunk.rows);
  const double row_work = (row_edges + 0.25) * (kEdgeOverhead + kFeatureCost * double(width) * traits_of(vjp).cpu_cost);
  const Cut rows{chunk.rows, int64_t(std::clamp(kTaskWork / row_work, 1.0, double(chunk.rows)))};
  const bool threaded = row_work * double(chunk.matrices * chunk.rows * features.count) > 2 * kTaskWork;
  const int64_t scratch_bytes =
      (kMaxFloatLanes * widened_pitch(vjp.y, width) + widened_pitch(vjp.x, width)) * sizeof(float);
  return {{threaded, chunk.matrices * rows.count * features.count, 0, 0, scratch_bytes},
          vjp,
          chunk,
          entries,
          rows,
          features};
}

NormalizationSchedule schedule_normalization(const Normalization& job) {
  const Cut rows{job.rows, ceil_div(1 << 14, job.features + 16)};
  return {{rows.count > 4, rows.count, 0, 0, 0}, job, rows};
}

FinishingSchedule schedule_finishing(const Problem& problem) {
  const Cut rows{problem.rows, 64}, cols{problem.cols, kFinishedCols};
  const bool is_large = double(problem.batch.count) * double(problem.rows) * double(problem.cols) > 1 << 16;
  return {{is_large, problem.batch.count * rows.count * cols.count, 0, 0, 0}, problem, rows, cols};
}

CopySchedule schedule_copy(const Copy& copy) {
  const Cut elements{copy.count, 1 << 15};
  return {{true, elements.count, 0, 0, 0}, copy, elements};
}

}  // namespace cdist::cpu
