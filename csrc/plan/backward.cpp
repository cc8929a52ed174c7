// Chooses the backward kernels: one fused pass for low-dimensional Euclidean rows, or else one pass for each gradient.
#include "plan/backward.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "plan/gemm.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

Pass gradient_pass(const Config& config, const Vjp& vjp, const Device& device) {
  const Problem& problem = vjp.problem;
  Pass pass(config);
  pass.size = {vjp.kept, problem.rows, problem.features};
  pass.k_size = traits_of(problem).has_gradient ? vjp.summed * problem.cols : 0;
  pass.element_bytes = size_of(problem.real);
  pass.reduce_worst = reduce_time(device, 4);
  return pass;
}

int matrices_read(const Problem& problem) { return gradient_reads_distances(problem) ? 2 : 1; }

// A block has `vectors` threads along the features, and as many groups of rows as its threads and shared memory allow.
Pass tiles(const Vjp& vjp, int vectors, int max_threads, const Device& device) {
  const Problem& problem = vjp.problem;
  Pass pass = gradient_pass(GradientTiles{}, vjp, device);
  const int width = kVectorBytes / pass.element_bytes, step = kGradientStepBytes / pass.element_bytes;
  const int planes = traits_of(problem).staged_values;
  const int staged_rows = (kDefaultSharedBytes / kGradientStepBytes - vectors * width) / planes - width;
  const int max_groups = min(max_threads / vectors, staged_rows / kGradientRows);
  const int64_t all_groups = ceil_div(problem.rows, kGradientRows);
  const int groups = int(ceil_div(all_groups, ceil_div(all_groups, max_groups)));
  const int warps = int(ceil_div(vectors * groups, kWarp));
  pass.config = GradientTiles{{}, groups, vectors};
  pass.tile = {1, groups * kGradientRows, vectors * width};
  // Threads that own no part of the tile only help to stage the weights.
  pass.threads = kWarp * max(warps, min(groups / 4, 4));
  pass.k_granule = step;
  pass.shared_bytes = kGradientStepBytes * int(planes * (pass.tile.rows + width) + pass.tile.cols);
  pass.blocks_per_sm = resident_blocks(device, pass.shared_bytes, 2 * kGradientThreads / pass.threads);

  const Rates rates(device, problem.real);
  const MetricTraits& traits = traits_of(problem);
  // A block's warps synchronise at every step, so the scheduler with the most warps sets the pace.
  const double own = kGradientRows * width, entries = double(warps > 4 ? round_up(warps, 4) : warps) * kWarp * own;
  const double rows = double(min(pass.tile.rows, problem.rows)), cols = double(pass.tile.cols);
  // A matrix with few columns fills only part of each step, but pays the full latency.
  const double step_rows = double(min<int64_t>(step, max<int64_t>(problem.cols, 1)));
  const double staging_rounds = std::ceil(rows * step / (8.0 * pass.threads));
  const auto cost = [&](const Work& per, double read_ns, double pair_bytes, double tries) {
    const BlockTime arithmetic{entries * 24, entries * (per.gradient + 0.3) +
                                                 rows * per.grad_coefficient * step / step_rows + 6 * cols +
                                                 200 * pass.threads / step_rows};
    const BlockTime memory{
        2 * rows * cols * pass.element_bytes * rates.memory_ns,
        rows * matrices_read(problem) * pair_bytes * rates.memory_ns + cols * pass.element_bytes * read_ns};
    const double alone = warps < 4 ? own * per.gradient * rates.alone_ns : 0;
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), memory),
                {2 * kMemoryLatencyNs, alone + tries * staging_rounds * kMemoryLatencyNs / step_rows}};
  };
  pass.typical =
      cost(traits.typical, problem.rows > pass.tile.rows ? rates.cache_ns : rates.memory_ns, pass.element_bytes, 1);
  pass.worst = with_margin(cost(traits.worst, rates.memory_ns, 2 * kSectorBytes, 3));
  return pass;
}

Pass small(const Vjp& vjp, int lanes, const Device& device) {
  const Problem& problem = vjp.problem;
  Pass pass = gradient_pass(GradientSmall{}, vjp, device);
  pass.tile = {1, 1, kSmallFeatures};
  pass.threads = kFlatThreads;
  pass.lanes = lanes;
  pass.blocks_per_sm = 3;
  pass.k_granule = 4 * lanes;

  const Rates rates(device, problem.real);
  const MetricTraits& traits = traits_of(problem);
  const double items = kFlatThreads / lanes;
  // Uncoalesced reads are serialized in the L1 cache.
  const bool along_cols = std::abs(problem.grad_output.col_stride) <= std::abs(problem.grad_output.row_stride);
  const double adjacent = along_cols ? lanes : kWarp / lanes;
  const double sharing = double(min<int64_t>(ceil_div(problem.features, kSmallFeatures), kWarp));
  const double queueing = 128 * (matrices_read(problem) / (adjacent * sharing) + max(lanes, 4) * sharing / 64 / 8);
  const auto cost = [&](const Work& per, double bytes) {
    const double instructions = max(30 + 1.5 * per.grad_coefficient + kSmallFeatures * (per.gradient + 3), queueing);
    const BlockTime arithmetic{kFlatThreads * (150 + 10 * std::log2(lanes)), items * instructions};
    const BlockTime memory{items * 2 * kSmallFeatures * pass.element_bytes, items * bytes};
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), scaled(memory, rates.memory_ns)),
                {2 * kMemoryLatencyNs, kMemoryLatencyNs / (3 * lanes)}};
  };
  pass.typical = cost(traits.typical, matrices_read(problem) * pass.element_bytes / sharing);
  pass.worst = with_margin(cost(traits.worst, 6 * kSectorBytes));
  pass.worst.waiting.per_k *= 4;
  return pass;
}

Candidate best_one_sided(const Vjp& vjp, const Device& device, const Limits& limits) {
  const Candidate best = direct_gradient(vjp, device, limits);
  if (!gemm_may_beat(best)) return best;
  // The direct kernels' costs take their reads of the pairs to overlap their arithmetic. About one float a pair does
  // not.
  const Problem& problem = vjp.problem;
  const double pairs = double(problem.batch.count) * double(problem.rows) * double(problem.cols);
  const double exposed_ns = pairs * sizeof(float) / device.bytes_per_ns;
  const Candidate gemm = gradient_gemm(vjp, device, limits);
  return gemm.expected_ns < best.expected_ns + exposed_ns ? gemm : best;
}

// The fused pass writes a partial gradient of x for each tile of columns, and one of y for each tile of rows.
struct Fused {
  Pass pass;
  std::optional<Pass> sums[2];
  double expected_ns = INFINITY;
};

Fused fused(const Problem& problem, const Gradient (&gradients)[2], const Device& device, const Limits& limits) {
  const int element_bytes = size_of(problem.real);
  if (!traits_of(problem).is_euclidean || problem.features > low_dim_width(kLowDimWidthCount - 1)) return {};
  if (problem.batch.count == 0 || problem.rows == 0 || problem.cols == 0 || problem.grad_output.condensed_rows)
    return {};
  for (int d = 0; d < problem.batch.rank; ++d) {
    const BatchDim& dim = problem.batch.dims[d];
    if ((dim.x_broadcast && gradients[0].data) || (dim.y_broadcast && gradients[1].data)) return {};
  }

  GradientLowDim config{};
  Pass pass;
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.element_bytes = element_bytes;
  while (low_dim_width(config.width_index) < problem.features) ++config.width_index;
  const int width = low_dim_width(config.width_index), row_bytes = width * element_bytes;
  const int thread_cols = problem.cols <= kWarp && low_dim_has_one_col(row_bytes) ? 1 : low_dim_thread_cols(row_bytes);
  config.thread_cols = thread_cols;
  pass.config = config;
  pass.threads = int(min<int64_t>(kLowDimThreads, round_up(ceil_div(problem.cols, thread_cols), kWarp)));
  pass.blocks_per_sm = low_dim_blocks_per_sm(row_bytes, thread_cols) * kLowDimThreads / pass.threads;

  const Rates rates(device, problem.real);
  const double cols = pass.threads * thread_cols, partial_bytes = double(problem.features) * element_bytes;
  const double stride_bytes = std::abs(double(problem.grad_output.col_stride)) * element_bytes;
  Fused best;
  for (int64_t rows = 32; rows <= 4096 && rows < 2 * max<int64_t>(problem.rows, 32); rows *= 2) {
    pass.tile = {1, rows, int64_t(cols)};
    const double block_rows = double(min(rows, problem.rows));
    const auto cost = [&](double instructions, double bytes, double rows_in_flight) {
      const double busy = max((block_rows * cols * instructions + 700 * pass.threads) * rates.instruction_ns,
                              (block_rows * cols * bytes + 2 * (block_rows + cols) * partial_bytes) * rates.memory_ns);
      return Cost{{busy, 0}, {kMemoryLatencyNs * (3 + block_rows / rows_in_flight), 0}};
    };
    pass.typical = cost(5 * width + 6 + (4.0 * width + 24) / thread_cols,
                        stride_bytes > kSectorBytes ? 3 * element_bytes : element_bytes, 8);
    pass.worst = with_margin(cost(20 * width + 150, 4 * kSectorBytes, 0.5));
    const Candidate candidate = with_best_splits(pass, device, limits, false);

    Fused option{candidate.pass, {}, candidate.expected_ns};
    const int64_t owned[2] = {problem.rows, problem.cols};
    const int64_t partials[2] = {ceil_div(problem.cols, pass.tile.cols), ceil_div(problem.rows, rows)};
    for (int side = 0; side < 2; ++side) {
      if (!gradients[side].data) continue;
      if (partials[side] == 1) continue;
      const Extent size{problem.batch.count, owned[side], problem.features};
      const double bytes = double(size.count()) * double(partials[side]) * element_bytes;
      const Slot where = option.pass.workspace.take(0);
      const Candidate sum =
          with_best_splits(sum_of_partials(size, partials[side], where, device, problem.real), device, limits, false);
      if (std::isinf(sum.expected_ns) || where.offset + bytes + kWorkspaceAlignment > double(limits.workspace_bytes)) {
        option.expected_ns = INFINITY;
        break;
      }
      option.sums[side] = sum.pass;
      option.sums[side]->task = side;
      std::get<GradientLowDim>(option.pass.config).partials[side] = option.pass.workspace.take(int64_t(bytes));
      option.expected_ns += kLaunchNs + bytes / device.bytes_per_ns;
    }
    if (option.sums[0] || option.sums[1]) option.expected_ns += kAllocationNs;
    if (option.expected_ns < best.expected_ns) best = option;
  }
  return best;
}

}  // namespace

Candidate direct_gradient(const Vjp& vjp, const Device& device, const Limits& limits) {
  Candidate best = no_candidate();
  for (const int lanes : {kWarp, 4, 1}) keep_faster(best, with_best_splits(small(vjp, lanes, device), device, limits));
  const int64_t all_vectors = ceil_div(vjp.problem.features * size_of(vjp.problem.real), kVectorBytes);
  int64_t tried = 0;
  for (const int max_vectors : {64, 42, 32, 21, 16}) {
    const int64_t vectors = ceil_div(all_vectors, ceil_div(all_vectors, max_vectors));
    if (vectors == tried) continue;
    tried = vectors;
    keep_faster(best, with_best_splits(tiles(vjp, int(vectors), kGradientThreads, device), device, limits));
  }
  return best;
}

std::optional<Plan> backward(const Problem& problem, Gradient of_x, Gradient of_y, const Device& device,
                             const Limits& limits) {
  Plan plan(device);
  if (!of_x.data && !of_y.data) return plan;
  const Problem sides[2] = {problem, transposed(problem)};
  const Gradient gradients[2] = {of_x, of_y}, swapped[2] = {of_y, of_x};

  // Lanes run along the columns, so the transposed problem is better for few columns or a transposed grad_output.
  const Fused options[2] = {fused(sides[0], gradients, device, limits), fused(sides[1], swapped, device, limits)};
  const int lead = options[1].expected_ns < options[0].expected_ns;
  const double fused_ns = options[lead].expected_ns;

  Candidate separate[2];
  double separate_ns = (of_x.data && of_y.data ? kLaunchNs : 0);
  if (lacks_distances(problem)) separate_ns += kAllocationNs + kLaunchNs;
  plan.tasks.reserve(2);
  for (int side = 0; side < 2 && separate_ns <= fused_ns; ++side) {
    plan.tasks.push_back(vjp_of_x(sides[side], gradients[side]));
    if (!gradients[side].data) continue;
    separate[side] = best_one_sided(plan.tasks[side], device, limits);
    separate[side].pass.task = side;
    if (problem.metric.squared && separate[side].pass.kernel() != Kernel::gradient_gemm) {
      plan.tasks[side].problem.distances.data = nullptr;  // only the GEMM's guard reads squared distances
    }
    separate_ns += separate[side].expected_ns;
  }

  if (fused_ns < separate_ns) {
    plan.tasks = {{sides[lead], 0, 0, gradients[lead]}, {sides[1 - lead], 0, 0, gradients[1 - lead]}};
    schedule(options[lead].pass, plan, limits);
    for (const std::optional<Pass>& sum : options[lead].sums) {
      if (sum) schedule(*sum, plan, limits);
    }
    return plan;
  }
  if (lacks_distances(problem)) return std::nullopt;
  for (int side = 0; side < 2; ++side) {
    if (gradients[side].data) schedule(separate[side].pass, plan, limits);
  }
  return plan;
}

}  // namespace cdist::plan
