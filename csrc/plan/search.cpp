// Chooses how a search computes its group bounds: as plain distances, with group_min_tiles, or with group_min_gemm.
#include <cmath>

#include "core/switches.h"
#include "plan/forward.h"
#include "plan/gemm.h"
#include "plan/long_lists.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int kMaxBlockCols = 8192, kMaxGroup = 2048;

// A block loops over several tiles, to amortize its setup when there are few features.
Pass group_min_tiles(const Search& search, int group, const Device& device) {
  const Problem& problem = search.problem;
  Pass pass(GroupMinTiles{});
  const int shape_index = largest_tile_shape(traits_of(problem).has_large_tile);
  const TileShape shape = tile_shape(shape_index);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, shape.rows(), kMaxBlockCols};
  pass.k_size = problem.features;
  pass.threads = shape.threads();
  pass.element_bytes = size_of(problem.real);
  pass.blocks_per_sm = tile_blocks_per_sm(shape_index, device);

  const double row_tiles = double(problem.batch.count) * double(ceil_div(problem.rows, shape.rows()));
  const auto is_too_wide = [&] {
    // The longer a block runs, the more waves it takes to amortize the partly empty last wave.
    const double waves = max(3.5, double(pass.tile.cols) / 256);
    return row_tiles * double(ceil_div(problem.cols, pass.tile.cols)) < waves * device.num_sms * pass.blocks_per_sm ||
           pass.tile.cols >= 2 * problem.cols || pass.tile.cols * problem.features > 4 * kMaxBlockCols;
  };
  while (pass.tile.cols > group && is_too_wide()) pass.tile.cols /= 2;

  const Rates rates(device, problem.real);
  const MetricTraits& traits = traits_of(problem);
  const double tiles = double(pass.tile.cols / shape.cols()), entries = double(pass.tile.count());
  const double own = shape.thread_rows * shape.thread_cols, step_features = shape.step_bytes / pass.element_bytes;
  const auto cost = [&](double step, double finalize, double read_ns) {
    const BlockTime arithmetic{
        pass.threads * (300 + tiles * (60 + own) + double(pass.tile.cols / group) * (50 + finalize)),
        entries * (step + 24 / own)};
    const BlockTime memory{entries / group * kSectorBytes * rates.cache_ns,
                           tiles * (shape.rows() + shape.cols()) * pass.element_bytes * read_ns};
    return Cost{slower(scaled(arithmetic, rates.instruction_ns), memory),
                {(2 + tiles / 2) * kMemoryLatencyNs, tiles * kMemoryLatencyNs / step_features / 2}};
  };
  pass.typical = cost(traits.typical.accumulate, traits.typical.finalize, rates.cache_ns);
  // This kernel never recomputes a pair, so a rescaling metric's worst-case accumulate cost does not apply.
  pass.worst = with_margin(cost(traits_of(problem).rescales ? 1.5 * traits.typical.accumulate : traits.worst.accumulate,
                                traits.worst.finalize, rates.memory_ns));
  return pass;
}

// Chooses chunks whose group bounds fit in the workspace after `reserved` bytes, with enough rows to fill the device.
Candidate with_selection(Candidate candidate, const Selection& selection, int64_t reserved, const Device& device,
                         const Limits& limits) {
  Pass& pass = candidate.pass;
  pass.selection = selection;
  const int64_t spare = min(limits.workspace_bytes, kMaxInLaunch) - reserved - 2 * kWorkspaceAlignment;
  const int64_t for_partials = pass.splits > 1 ? limits.workspace_bytes / 2 : 0;
  const int64_t bounds =
      (pass.splits > 1 ? spare / 2 : spare) * (selection.splits > 1 ? 3 : 4) / 4 / pass.element_bytes;
  const auto whole_tiles_of = [](int64_t maximum, int64_t all, int64_t tile) {
    return maximum >= all ? all : min(max(maximum / tile, int64_t{1}) * tile, all);
  };

  const Extent all = pass.size;
  const int64_t wanted_rows = max(min(rows_in_wave(device), int64_t(std::sqrt(double(bounds)))), pass.tile.rows);
  const int64_t pitch = bounds / min(all.batches * all.rows, wanted_rows) - kSectorBytes;
  pass.size.cols = whole_tiles_of(min(pitch * selection.group, selection.max_cols), all.cols, pass.tile.cols);
  if (pass.size.cols > selection.max_cols) candidate.expected_ns = INFINITY;
  const int64_t rows = bounds / round_up(ceil_div(pass.size.cols, selection.group), kSectorBytes / 4);
  pass.size.rows = whole_tiles_of(rows, all.rows, pass.tile.rows);
  pass.size.batches = whole_tiles_of(rows / all.rows, all.batches, 1);
  choose_boxes(pass, device, {limits.launch_ms, for_partials});
  pass.size = all;

  pass.workspace.bytes += reserved;
  place_selection(pass, device, limits);
  candidate.expected_ns += selection_ns(pass, device) + double(chunks_of(pass).count()) * kLaunchNs;
  return candidate;
}

// A search whose bounds are single distances.
Candidate with_distances(const Search& search, const Candidate& distances, BoundSource source, int64_t reserved,
                         const Device& device, const Limits& limits) {
  Candidate candidate =
      with_selection(distances, selection_for(search, 1, source, device, limits), reserved, device, limits);
  if (switches.prefers_gemm) candidate.expected_ns *= 1e9;
  return candidate;
}

Candidate with_groups(const Search& search, int64_t reserved, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  const int minimum = tile_shape(largest_tile_shape(traits_of(problem).has_large_tile)).cols();
  if (problem.features == 0 || ceil_div(problem.cols, minimum) <= search.k) return {{}, INFINITY};
  const Rates rates(device, problem.real);
  const double bound_ns = 2 * size_of(problem.real) * rates.memory_ns + 240 * rates.instruction_ns;
  const int group = best_group(search, bound_ns, minimum, kMaxGroup, device);
  return with_selection(with_best_splits(group_min_tiles(search, group, device), device, limits, false),
                        selection_for(search, group, BoundSource::in_order, device, limits), reserved, device, limits);
}

// A warp could hold these lists too, but with few rows it is slower than a block well before its list is full.
bool may_merge_runs(const Search& search, const Device& device) {
  return search.k > (has_few_rows(search, device) ? kWarp : kMaxShortList);
}

// The faster way to select from single distances: by lists, or by merging sorted runs.
Candidate best_with_distances(const Search& search, const Candidate& distances, Summation summation, BoundSource source,
                              const Device& device, const Limits& limits) {
  Candidate best = with_distances(search, distances, source, 0, device, limits);
  if (!may_merge_runs(search, device)) return best;
  Candidate sorted = merge_sorted_search(search, summation, source, device, limits);
  if (switches.prefers_gemm) sorted.expected_ns *= 1e10;
  if (switches.merges_runs) sorted.expected_ns *= 1e-3;
  keep_faster(best, sorted);
  return best;
}

// The best search without the GEMM.
Candidate direct_search(const Search& search, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  Candidate best = no_candidate();
  const auto consider = [&](const Candidate& distances, Summation summation, BoundSource source) {
    keep_faster(best, best_with_distances(search, distances, summation, source, device, limits));
  };
  const Candidate fastest = direct_distances(problem, Summation::any, device, limits);
  const bool is_in_order = sums_in_order(fastest.pass);
  consider(is_in_order ? fastest : direct_distances(problem, Summation::in_order, device, limits), Summation::in_order,
           BoundSource::in_order);
  if (!is_in_order) consider(fastest, Summation::any, BoundSource::reordered);
  keep_faster(best, with_groups(search, 0, device, limits));
  // If a row is too long to be summed in order within the time limit, the reordered distances are returned.
  if (std::isinf(best.expected_ns) && !traits_of(problem).has_signed_sums)
    consider(fastest, Summation::any, BoundSource::in_order);
  return best;
}

// For Problem::normalizes_y.
Candidate with_cosine_bounds(const Search& search, const Device& device, const Limits& limits) {
  const Candidate bounds = cosine_bounds(search.problem, device, limits);
  if (std::isinf(bounds.expected_ns)) return bounds;
  return best_with_distances(search, bounds, Summation::any, BoundSource::reordered, device, limits);
}

Pass refine_all(const Search& search, const Device& device, const Limits& limits) {
  Pass pass(RefineAll{});
  pass.size = {search.problem.batch.count, search.problem.rows, max<int64_t>(search.problem.cols, 1)};
  pass.tile = {1, 1, pass.size.cols};
  pass.chunk = {min(max<int64_t>(kMaxInLaunch / pass.size.rows, 1), pass.size.batches),
                min(pass.size.rows, kMaxInLaunch), pass.size.cols};
  pass.selection = selection_for(search, kWarp, BoundSource::in_order, device, limits);
  place_selection(pass, device, limits);
  pass.workspace.bytes = 0;
  return pass;
}

}  // namespace

bool fuses_normalizing(const Search& search, const Device& device, const Limits& limits) {
  // With the few queries at which the choice is close, a normalising pass and the search after it are bound by memory.
  // Together they take as long as this many reads of y, and of some bytes more for each row.
  constexpr double kReads = 3.75, kRowBytes = 56;
  const Problem& problem = search.problem;
  const double bytes = double(problem.cols) * (double(problem.features * size_of(problem.y.dtype)) + kRowBytes);
  const double unfused_ns = kLaunchNs + kReads * bytes / device.bytes_per_ns;
  // For one query, cosine_bounds reads y no more often than the normalising pass alone would.
  const bool is_faster = problem.rows == 1 || cosine_bounds(problem, device, limits).expected_ns < unfused_ns;
  return is_faster && std::isfinite(with_cosine_bounds(search, device, limits).expected_ns);
}

Plan search(const Search& search, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  Plan plan(device);
  if (problem.batch.count == 0 || problem.rows == 0) return plan;
  plan.tasks.push_back({problem, problem.batch.count, 1, {}});
  plan.job = search;
  if (problem.normalizes_y) {
    schedule(with_cosine_bounds(search, device, limits).pass, plan, limits);
    return plan;
  }
  // Refining every column saves the launch that computes bounds.
  const bool may_refine_all = search.k <= kMaxShortList && !switches.prefers_gemm;
  if (problem.cols == 0 || (may_refine_all && refine_all_ns(search, device) < kLaunchNs)) {
    schedule(refine_all(search, device, limits), plan, limits);
    return plan;
  }

  const Candidate direct = direct_search(search, device, limits);
  const Candidate gemm = gemm_may_beat(direct) ? group_min_gemm(search, device, limits) : no_candidate();
  if (gemm.expected_ns < direct.expected_ns) {
    const int64_t reserved = gemm.pass.gemm()->centres.offset;
    Candidate fallback =
        with_distances(search, whole_tiles(problem, device, limits), BoundSource::in_order, reserved, device, limits);
    keep_faster(fallback, with_groups(search, reserved, device, limits));
    if (!std::isinf(fallback.expected_ns)) {
      fallback.pass.tile_flags = gemm.pass.tile_flags;
      schedule(gemm.pass, plan, limits);
      schedule(fallback.pass, plan, limits);
      return plan;
    }
  }
  schedule(direct.pass, plan, limits);
  return plan;
}

}  // namespace cdist::plan
