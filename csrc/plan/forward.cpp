// Chooses the forward kernel and its tile.
#include "plan/forward.h"

#include <cmath>
#include <numeric>

#include "plan/gemm.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

Pass distance_pass(const Config& config, const Problem& problem, const Device& device) {
  Pass pass(config);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.k_size = problem.features;
  pass.element_bytes = size_of(problem.real);
  pass.reduce_worst = reduce_time(device, traits_of(problem).merge_instructions);
  return pass;
}

// Stores cost almost double when two warps write the same 32-byte sector. Rows that are a whole number of sectors apart
// have the same alignment, so a block that takes every n-th row can align all its stores with one column shift. This
// returns n, the number of row phases. The price is that the row count is rounded up to a larger multiple.
int row_phases(const Problem& problem, const TileShape& shape) {
  constexpr int64_t kStoreBoundFeatures = 24;
  const int64_t sector = kSectorBytes / size_of(problem.real), phases = sector / std::gcd(problem.cols, sector);
  const bool little_waste = problem.rows >= shape.rows() * phases && problem.cols >= 8 * shape.cols();
  const bool wanted =
      problem.features <= kStoreBoundFeatures && problem.distances.condensed_rows == 0 && problem.is_dense();
  return wanted && little_waste ? int(phases) : 1;
}

int largest_shape_for(const Problem& problem) {
  static_assert(tile_shape(1).rows() * tile_shape(1).cols() == kMaxPaddedTile);
  return largest_tile_shape(traits_of(problem).has_large_tile && problem.is_dense());
}

Pass tiles(const Problem& problem, int shape_index, const Device& device) {
  const TileShape shape = tile_shape(shape_index);
  Pass pass = distance_pass(DistanceTiles{{}, shape_index}, problem, device);
  pass.tile = {1, shape.rows(), shape.cols()};
  pass.threads = shape.threads();
  pass.k_granule = shape.step_bytes / pass.element_bytes;
  pass.blocks_per_sm = tile_blocks_per_sm(shape_index, device);

  const Rates rates(device, problem.real);
  const MetricTraits& traits = traits_of(problem);
  const double entries = shape.rows() * shape.cols(), own = shape.thread_rows * shape.thread_cols;
  const double rows = double(min<int64_t>(shape.rows(), problem.rows)),
               cols = double(min<int64_t>(shape.cols(), problem.cols));
  // `staging` counts the instructions that fill and read shared memory, per pair and feature. `setup` counts those that
  // set up a thread, per pair.
  const double staging = 0.9 * (shape.thread_rows + shape.thread_cols) / own + 12 * (rows + cols) / entries;
  const double warp_rows = kWarp / shape.col_threads * shape.thread_rows;
  const double working =
      shape.is_short() ? min(1.0, (std::ceil(rows / warp_rows) + 0.5) * warp_rows / shape.rows()) : 1;
  const double setup = 600 / own;
  // Writing short pieces of rows lowers the memory bandwidth.
  const double scattering = problem.cols > shape.cols() ? 0.9 + 48.0 / (shape.cols() * pass.element_bytes) : 1;
  const auto cost = [&](const Work& per, double share, double read_ns, double reads) {
    const BlockTime arithmetic{entries * (per.finalize + setup), entries * (share * per.accumulate + reads * staging)};
    const BlockTime memory{rows * cols * max(scattering, 1.0) * rates.memory_ns, reads * (rows + cols) * read_ns};
    // A small register tile is bound by the latency of its dependent accumulations.
    const double alone = own < 16 ? (own * per.accumulate + 16) * rates.alone_ns : 0;
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), scaled(memory, pass.element_bytes)),
                {2 * reads * kMemoryLatencyNs, max(alone, reads * kMemoryLatencyNs / pass.k_granule / 2)}};
  };
  const bool rereads = problem.rows > shape.rows() && problem.cols > shape.cols();
  // With one row, so few warps have work that they do not hide the latency of the loads.
  const double streaming_ns = (problem.rows == 1 ? 1.8 : 1.2) * rates.memory_ns;
  pass.typical = cost(traits.typical, working, rereads ? rates.cache_ns : streaming_ns, 1);
  pass.worst = with_margin(cost(traits.worst, 1, rates.memory_ns, traits_of(problem).rescales ? 4 : 1));
  return pass;
}

// That variant of the skinny kernel is not compiled for rows of a half type.
bool are_rows_tiny(const Problem& problem) { return problem.features <= kSkinnyTinyFeatures && !problem.y.is_half(); }

Pass skinny(const Problem& problem, const Device& device) {
  const bool has_tiny_rows = are_rows_tiny(problem);
  Pass pass = distance_pass(DistanceSkinny{{}, has_tiny_rows}, problem, device);
  pass.tile = {1, 1, kSkinnyCols};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = skinny_blocks_per_sm(problem.y.scalings != nullptr);
  pass.lanes = 1;
  const int vector_features = problem.y.is_half() ? 8 : 4;  // each lane gets at least these
  while (pass.lanes < kWarp && 2 * pass.lanes * vector_features <= problem.features) pass.lanes *= 2;
  pass.k_granule = 8 * pass.lanes;

  // Tiny rows are so little work that a thread takes several, to amortize its index arithmetic.
  const double all_spans = double(pass.size.count()) / kSkinnyCols,
               threads = double(device.num_sms) * device.threads_per_sm;
  const int64_t max_rows = has_tiny_rows && all_spans > 4 * threads ? traits_of(problem).max_skinny_rows : 1;
  pass.tile.rows = ceil_div(problem.rows, ceil_div(problem.rows, max_rows));

  const Rates rates(device, problem.real);
  const MetricTraits& traits = traits_of(problem);
  const double items = kFlatThreads / pass.lanes, entries = items * kSkinnyCols * pass.tile.rows;
  const double loads = items * (kSkinnyCols + 1) * pass.tile.rows * pass.element_bytes;
  // Tiny matrices stay in the L1 cache; otherwise each row of x reads y again, at best from the L2 cache.
  const bool tiny = (problem.rows + problem.cols) * problem.features * pass.element_bytes <= 2048;
  const double typical_read_ns = tiny               ? rates.cache_ns / 8
                                 : problem.rows > 1 ? 0.8 * rates.cache_ns
                                                    : 0.8 * rates.memory_ns;
  const auto cost = [&](const Work& per, double read_ns, double reads) {
    const BlockTime arithmetic{kFlatThreads * (250 + pass.tile.rows * (30 + kSkinnyCols * per.finalize)),
                               entries * (per.accumulate + 3 * reads)};
    const BlockTime memory{entries * pass.element_bytes * rates.memory_ns, reads * loads * read_ns};
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), memory),
                {reads * kMemoryLatencyNs, reads * kMemoryLatencyNs / (4 * pass.lanes)}};
  };
  pass.typical = cost(traits.typical, typical_read_ns, 1);
  const double unused_sector = max(1.0, double(kSectorBytes) / (pass.lanes * pass.element_bytes));
  pass.worst = with_margin(cost(traits.worst, unused_sector * rates.memory_ns, 3));
  return pass;
}

void schedule_distances(Plan& plan, const Limits& limits) {
  const Problem& problem = plan.tasks[0].problem;
  const Device& device = plan.device;
  Candidate best = direct_distances(problem, Summation::any, device, limits);
  const Candidate gemm = gemm_may_beat(best) ? distance_gemm(plan.tasks[0], device, limits) : no_candidate();
  if (gemm.expected_ns < best.expected_ns) {
    Candidate fallback = whole_tiles(problem, device, limits);
    if (!std::isinf(fallback.expected_ns)) {
      fallback.pass.tile_flags = gemm.pass.tile_flags;
      schedule(gemm.pass, plan, limits);
      return schedule(fallback.pass, plan, limits);
    }
  }
  if (const auto* config = std::get_if<DistanceTiles>(&best.pass.config); config && best.pass.splits == 1) {
    best.pass.row_phases = row_phases(problem, tile_shape(config->shape));
  }
  schedule(best.pass, plan, limits);
}

}  // namespace

int tile_blocks_per_sm(int shape_index, const Device& device) {
  const TileShape shape = tile_shape(shape_index);
  return resident_blocks(device, 2 * shape.step_bytes * (shape.rows() + shape.cols() + 8), shape.blocks_per_sm);
}

Candidate direct_distances(const Problem& problem, Summation summation, const Device& device, const Limits& limits) {
  if (problem.normalizes_y) return cosine_bounds(problem, device, limits);
  const bool may_split = summation == Summation::any && !traits_of(problem).has_signed_sums;
  Candidate best = no_candidate();
  if (summation == Summation::any || are_rows_tiny(problem))
    best = with_best_splits(skinny(problem, device), device, limits, may_split);
  for (int shape_index = largest_shape_for(problem); shape_index < kTileShapeCount; ++shape_index) {
    if (problem.y.is_half() && shape_index != kHalfRowsTileShape) continue;
    keep_faster(best, with_best_splits(tiles(problem, shape_index, device), device, limits, may_split));
  }
  return best;
}

bool sums_in_order(const Pass& pass) {
  const auto* skinny = std::get_if<DistanceSkinny>(&pass.config);
  return pass.splits == 1 && (!skinny || skinny->has_tiny_rows);
}

Candidate whole_tiles(const Problem& problem, const Device& device, const Limits& limits) {
  if (problem.y.is_half()) return with_best_splits(tiles(problem, kHalfRowsTileShape, device), device, limits, false);
  const int shape_index = largest_shape_for(problem);
  const Candidate largest = with_best_splits(tiles(problem, shape_index, device), device, limits, false);
  return std::isinf(largest.expected_ns) ? with_best_splits(tiles(problem, 1, device), device, limits, false) : largest;
}

Plan forward(const Problem& given, const Device& device, const Limits& limits) {
  Plan plan(device);
  if (given.batch.count == 0 || given.rows == 0 || given.cols == 0) return plan;
  // A single column has the same memory layout as a single row, and the kernels vectorize along rows.
  plan.tasks.push_back({given.cols == 1 ? transposed(given) : given, given.batch.count, 1, {}});
  const Problem& problem = plan.tasks[0].problem;

  schedule_distances(plan, limits);
  if (problem.metric.form == Form::norm) return plan;
  // The kernels for large matrices halve as they store, which saves reading and writing the result again.
  const bool halves = problem.metric.form == Form::cosine && plan.passes[0].splits == 1 &&
                      plan.passes[0].kernel() != Kernel::distance_skinny;
  for (Pass& pass : plan.passes) pass.halves = halves;
  schedule_finishing(Finishing::after_forward(given), halves, plan, limits);
  return plan;
}

}  // namespace cdist::plan
