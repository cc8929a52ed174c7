#include "plan/reductions.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "plan/backward.h"
#include "plan/forward.h"
#include "plan/gemm.h"
#include "plan/reduction_shapes.h"
#include "plan/schedule.h"

namespace cdist::plan {
namespace {

// Instructions for one pair's profile, counted as in Work. In float64 the root and the exponential are routines.
double profile_instructions(const PairTerms& terms, bool is_worst) {
  const bool has_root = is_worst || (terms.profile != Profile::rbf && terms.profile != Profile::exponential);
  if (terms.real == Dtype::float64) return is_worst ? 160 : has_root ? 70 : 40;
  return is_worst ? 40 : has_root ? 12 : 4;
}

int shape_index_for(const RowSums& job) {
  const PairTerms& terms = job.terms;
  const RowSumKind kind = job.is_by_feature()                 ? RowSumKind::differences
                          : job.summand == Summand::logsumexp ? RowSumKind::logsumexp
                                                              : RowSumKind::products;
  const bool reads_matrix = terms.matrix.data;
  for (int index = 0; index < kRowSumShapeCount; ++index) {
    const RowSumShape shape = row_sum_shape(index);
    if (shape.kind == kind && shape.reads_matrix == reads_matrix && (reads_matrix || shape.width >= terms.features) &&
        (shape.values != 1 || terms.values == 1))
      return index;
  }
  throw std::logic_error("rows this wide need a matrix of distances");
}

Pass row_sums_pass(const RowSums& job, const Device& device) {
  const PairTerms& terms = job.terms;
  const int index = shape_index_for(job), bytes = size_of(terms.real);
  const RowSumShape shape = row_sum_shape(index);
  const int thread_rows = shape.thread_rows(bytes);
  Pass pass(RowSumTiles{{}, index});
  pass.size = {terms.batches, terms.rows, job.channels()};
  pass.tile = {1, kRowSumThreads * thread_rows, shape.channels()};
  pass.k_size = terms.cols;
  pass.k_granule = shape.stage_cols();
  pass.element_bytes = bytes;
  pass.threads = kRowSumThreads;
  pass.blocks_per_sm = resident_blocks(device, shape.shared_bytes(bytes), shape.blocks_per_sm(bytes));

  const Rates rates(device, terms.real);
  // Warps without rows only help to stage.
  const double rows = double(min(pass.tile.rows, round_up(terms.rows, kWarp * thread_rows)));
  const double row_elements = shape.width + shape.values + 2;
  const auto cost = [&](bool is_worst) {
    const double per_feature = (shape.kind == RowSumKind::differences ? 3 : 2) + (is_worst ? 3 : 0);
    const double instructions = per_feature * shape.width + shape.values + profile_instructions(terms, is_worst) +
                                row_elements / 4 / thread_rows + (shape.reads_matrix ? 8 : 0);
    const double read_ns = is_worst ? kSectorBytes * rates.memory_ns : bytes * rates.cache_ns;
    const BlockTime arithmetic{kRowSumThreads * (300 + 100.0 * terms.batch_rank * 8) + rows * 40 * row_elements,
                               rows * instructions + 10 * row_elements};
    const BlockTime memory{2 * rows * row_elements * read_ns,
                           row_elements * read_ns + (shape.reads_matrix ? rows * bytes * rates.memory_ns : 0)};
    const double alone = rows < kRowSumThreads * thread_rows ? thread_rows * instructions * rates.alone_ns : 0;
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), memory),
                {3 * kMemoryLatencyNs, alone + (is_worst ? 4 : 1) * kMemoryLatencyNs / shape.stage_cols()}};
  };
  pass.typical = cost(false);
  pass.worst = with_margin(cost(true));
  return pass;
}

bool needs_gradient_gemm(const RowSums& job) {
  return job.summand == Summand::gradient && job.terms.matrix.data && !job.terms.per_feature;
}

bool needs_gemm(const RowSums& job) { return !job.terms.matrix.data && job.terms.features > kMaxFusedFeatures; }

double matrix_bytes(const PairTerms& terms) {
  return double(terms.batches) * double(terms.rows) * double(terms.cols) * size_of(terms.real);
}

// The job's distances, as they would be written to a contiguous matrix.
Problem distances_of(const PairTerms& terms) {
  Problem problem{};
  problem.metric = {Metrics::index_for(2), 2, terms.squared};
  problem.real = terms.real;
  problem.allow_mm = true;
  problem.rows = terms.rows;
  problem.cols = terms.cols;
  problem.features = terms.features;
  const Operand &x = terms.own.points, &y = terms.other.points;
  problem.x = {x.data, x.row_stride};
  problem.y = {y.data, y.row_stride};
  problem.distances = {nullptr, terms.real, terms.cols, 1, 0};
  Batch& batch = problem.batch;
  for (batch.count = 1; batch.rank < terms.batch_rank; batch.count *= terms.batch_sizes[batch.rank++]) {
    const BatchOffsets stride{x.batch_strides[batch.rank], y.batch_strides[batch.rank],
                              batch.count * terms.rows * terms.cols, 0};
    batch.dims[batch.rank] = {terms.batch_sizes[batch.rank], stride, stride.x == 0, stride.y == 0};
  }
  return problem;
}

// The gradient of the job's distances. No batch is summed, so the dimensions stay those of the terms.
Vjp gradient_of(const RowSums& job) {
  const PairTerms& terms = job.terms;
  Problem problem = distances_of(terms);
  problem.grad_output = problem.distances = {const_cast<void*>(terms.matrix.data), terms.real, terms.matrix.row_stride,
                                             terms.cols == 1 ? 1 : terms.matrix_col_stride, 0};
  for (int d = 0; d < terms.batch_rank; ++d) {
    BatchDim& dim = problem.batch.dims[d];
    dim.stride.grad_output = dim.stride.distances = terms.matrix.batch_strides[d];
    dim.x_broadcast = dim.y_broadcast = false;
  }
  return {problem, terms.batches, 1, {job.output, terms.real}};
}

// The direct kernels would need map_pairs to write the weights, and would read them.
bool prefers_gradient_gemm(const RowSums& job, const Device& device, const Limits& limits) {
  if (job.terms.real != Dtype::float32 || job.terms.values != 1 || job.terms.cols > kMaxInLaunch) return false;
  const Vjp vjp = gradient_of(job);
  const Candidate direct = direct_gradient(vjp, device, limits);
  if (!gemm_may_beat(direct)) return false;
  const double weights_ns = 3 * matrix_bytes(job.terms) / device.bytes_per_ns + kAllocationNs + kLaunchNs;
  const double gemm_ns = gradient_gemm(vjp, device, limits, true).expected_ns;
  return gemm_ns < direct.expected_ns + weights_ns;
}

Candidate gemm_with_splits(const RowSums& job, int64_t split_tiles, const Device& device, const Limits& limits) {
  const PairTerms& terms = job.terms;
  RowSumsGemm config{};
  config.channels = int(job.channels());
  config.staged_values = int(terms.values);
  config.split_tiles = int(split_tiles);
  config.term_instructions = profile_instructions(terms, true) + 2.0 * config.channels;
  config.setup_instructions = 300 + 100.0 * terms.batch_rank * 8;
  config.launch_ms = limits.launch_ms;
  return row_sums_gemm(config, profile_instructions(terms, false) + 1.5 * config.channels, distances_of(terms), device,
                       limits);
}

// Splits are as long as the limits allow, while recompute_row_sums has the blocks to fill the device.
Candidate best_gemm(const RowSums& job, const Device& device, const Limits& limits) {
  const double rows = double(job.terms.batches) * double(ceil_div(job.terms.rows, kRecomputedSumRows));
  const double tiles = double(ceil_div(job.terms.cols, kGemmTile));
  auto split_tiles = int64_t(std::clamp(rows * tiles / (6 * device.num_sms), 1.0, min<double>(tiles, kMaxSplitTiles)));
  for (;; split_tiles /= 2) {
    const Candidate candidate = gemm_with_splits(job, split_tiles, device, limits);
    if (split_tiles == 1 || !std::isinf(candidate.expected_ns)) return candidate;
  }
}

const Pass& checked_pass(const Candidate& gemm) {
  if (std::isinf(gemm.expected_ns)) throw std::logic_error("no GEMM can take this part of a reduction");
  return gemm.pass;
}

}  // namespace

bool fuses_wide_rows(const RowSums& job, const Device& device, const Limits& limits) {
  if (needs_gradient_gemm(job)) return prefers_gradient_gemm(job, device, limits);
  const PairTerms& terms = job.terms;
  const bool is_summed = terms.profile == Profile::exponential ? job.summand == Summand::logsumexp && terms.squared
                                                               : job.summand == Summand::value;
  if (!needs_gemm(job) || !is_summed || terms.per_feature || terms.values > kMaxFusedValues) return false;
  // cdist can merge a batch into the rows, and then packs y only once.
  const Problem problem = simplified(distances_of(terms));
  Candidate matrix = direct_distances(problem, Summation::any, device, limits);
  if (!gemm_may_beat(matrix)) return false;
  keep_faster(matrix, distance_gemm({problem, problem.batch.count, 1, {}}, device, limits));
  return best_gemm(job, device, limits).expected_ns <
         matrix.expected_ns + 2 * matrix_bytes(terms) / device.bytes_per_ns + kAllocationNs + kLaunchNs;
}

int64_t split_length(const RowSums& job, const Device& device, const Limits& limits) {
  if (needs_gradient_gemm(job)) return job.terms.cols;
  if (needs_gemm(job))
    return std::get<RowSumsGemm>(checked_pass(best_gemm(job, device, limits)).config).split_tiles * kGemmTile;
  return with_best_splits(row_sums_pass(job, device), device, limits).pass.split_length;
}

Plan sum_rows(const RowSums& job, const Device& device, const Limits& limits) {
  Plan plan(device);
  plan.job = job;
  if (needs_gradient_gemm(job)) {
    plan.tasks.push_back(gradient_of(job));
    schedule(checked_pass(gradient_gemm(plan.tasks[0], device, limits, true)), plan, limits);
    return plan;
  }
  if (needs_gemm(job)) {
    plan.tasks.push_back({distances_of(job.terms), job.terms.batches, 1, {}});
    schedule(checked_pass(gemm_with_splits(job, ceil_div(job.split_length, kGemmTile), device, limits)), plan, limits);
    return plan;
  }
  // Each split has its own matrices in the output, so to the schedule the splits are more batches.
  Pass pass = row_sums_pass(job, device);
  pass.size.batches *= job.splits();
  pass.k_size = pass.split_length = job.split_length;
  schedule(pass, plan, limits);
  return plan;
}

Plan map_pairs(const PairMap& job, const Device& device, const Limits& limits) {
  const PairTerms& terms = job.terms;
  Plan plan(device);
  plan.job = job;
  // Either map is linear in its sum over K, so the split-K reduce treats the output as it does a gradient.
  Vjp& task = plan.tasks.emplace_back();
  task.problem.real = terms.real;
  task.gradient = {job.output, terms.real};

  Pass pass(MapPairs{});
  pass.size = {terms.batches, terms.rows, terms.cols};
  pass.tile = {1, kMapRows, kMapCols};
  pass.k_size = terms.matrix.data ? terms.values : terms.features;
  pass.k_granule = kMapStep;
  pass.element_bytes = size_of(terms.real);
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = kMapBlocksPerSm;
  pass.reduce_worst = reduce_time(device, 4);

  const Rates rates(device, terms.real);
  const double entries = kMapRows * kMapCols, staged = kMapRows + kMapCols;
  const auto cost = [&](bool is_worst) {
    const BlockTime arithmetic{
        entries * (30 + profile_instructions(terms, is_worst)) + kFlatThreads * (300 + 100.0 * terms.batch_rank * 8),
        4 * entries + 20 * staged};
    const BlockTime memory{3 * entries * rates.memory_ns, staged * (is_worst ? 2 * rates.memory_ns : rates.cache_ns)};
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), scaled(memory, pass.element_bytes)),
                {4 * kMemoryLatencyNs, (is_worst ? 4 : 1) * kMemoryLatencyNs / kMapStep}};
  };
  pass.typical = cost(false);
  pass.worst = with_margin(cost(true));
  schedule(with_best_splits(pass, device, limits).pass, plan, limits);
  return plan;
}

Plan accumulate(const Accumulation& job, const Device& device, const Limits& limits) {
  constexpr int kTermsPerLane = 8, kLoadsInFlight = 2;
  Plan plan(device);
  plan.job = job;
  Pass pass(AccumulateEntries{});
  pass.size = {1, 1, job.entries};
  pass.tile = {1, 1, 1};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;
  pass.lanes = 1;
  const int64_t threads = int64_t{device.num_sms} * device.threads_per_sm;
  while (pass.lanes < kFlatThreads && pass.lanes * kTermsPerLane <= job.terms && job.entries < threads / pass.lanes)
    pass.lanes *= 2;

  // In the worst case each term is in a different sector, and each dimension costs a 64-bit division.
  const Rates rates(device, Dtype::float64), integers(device, Dtype::float32);
  const double merge_ns = (job.is_logsumexp ? 60 : 2) * rates.instruction_ns;
  const double entries = kFlatThreads / pass.lanes, sector_ns = kSectorBytes * rates.memory_ns;
  const double entry_ns = (50 + 100 * job.kept_rank) * integers.instruction_ns + 3 * (merge_ns + sector_ns);
  const double term_ns = max(merge_ns + (100 * job.summed_rank - 90) * integers.instruction_ns, sector_ns);
  pass.worst = with_margin({{kFlatThreads * entry_ns, entries * term_ns},
                            {4 * kMemoryLatencyNs, kMemoryLatencyNs / kLoadsInFlight / pass.lanes}});

  // Terms that would outlast a launch are left to another pass, which goes on from the totals.
  const Cost& cost = pass.worst;
  const double spare_ns = limits.launch_ms * kNsPerMs - cost.busy.fixed - cost.waiting.fixed;
  const double fitting = std::floor(spare_ns / (cost.busy.per_k + cost.waiting.per_k));
  const int64_t length = int64_t(std::clamp(fitting, 1.0, double(kMaxInLaunch)));
  for (int64_t first = 0; first == 0 || first < job.terms; first += length) {
    pass.config = AccumulateEntries{{}, first};
    pass.k_size = pass.split_length = min(length, job.terms - first);
    schedule(pass, plan, limits);
  }
  return plan;
}

}  // namespace cdist::plan
