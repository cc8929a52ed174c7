// Plans the GEMM that gives a search its group bounds.
#include <cmath>

#include "core/switches.h"
#include "plan/gemm.h"
#include "plan/gemm_pass.h"
#include "plan/long_lists.h"
#include "plan/packed_rows.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

double bound_ns_of(const Pass& pass, const Search& search, const Device& device) {
  return 2.5 * pass.element_bytes * Rates(device, search.problem.real).memory_ns;
}

Candidate with_lists(Pass pass, const Selection& selection, const Search& search, const Device& device,
                     const Limits& limits) {
  const Rates rates(device, search.problem.real);
  const Format format = pass.gemm()->format;
  const double bound_ns = bound_ns_of(pass, search, device);
  const int group = selection.group;
  const bool is_long = selection.is_long;
  pass.selection = selection;
  const double epilogue_ns =
      double(pass.tile.count()) * ((is_long ? 12 : 8) * rates.instruction_ns + bound_ns / (is_long ? 1 : 2) / group);
  pass.typical = {tile_gemm_time(format, 0.8 * rates.cache_ns, epilogue_ns, device), {2 * kMemoryLatencyNs, 0}};
  const double table_ns = kDistanceStageBytes * rates.memory_ns + 10 * double(pass.tile.count()) * rates.instruction_ns;
  const double tables_ns = pass.gemm()->pivots ? table_steps(pass.element_bytes) * table_ns : 0;
  pass.worst = with_margin(
      {tile_gemm_time(format, rates.memory_ns, epilogue_ns + tables_ns, device), {3 * kMemoryLatencyNs, 0}});
  return with_flags(pass, device, limits);
}

// Gives each block several tiles of a chunk, so that it starts less often, as far as the device stays full.
void widen_blocks(Pass& pass, const Device& device, const Limits& limits) {
  constexpr int kMaxTiles = 8, kEnoughStages = 3;
  constexpr double kStartSteps = 4, kEpilogueSteps = 1;  // their times, in steps of the mainloop
  Gemm& gemm = *pass.gemm();
  const int column_bytes = tile_column_bytes(gemm.format);
  const double steps = tile_steps(gemm.format, gemm.features, false) + kEpilogueSteps;
  const auto widened = [](Cost cost, int tiles) { return Cost{scaled(cost.busy, tiles), scaled(cost.waiting, tiles)}; };
  const auto stages_for = [&](int tiles) {
    return stages_within(device, pass.blocks_per_sm, kDistanceStageBytes, kPackedTileAlignment + tiles * column_bytes);
  };
  // One row of tiles waits only for DRAM, so a block's start costs little, and long blocks only lengthen the tail.
  constexpr double kMaxStreamedSteps = 32;
  const int max_tiles = pass.chunk.rows <= kGemmTile ? min(int(kMaxStreamedSteps / steps), +kMaxTiles) : kMaxTiles;
  int best = 1;
  double best_steps = INFINITY;
  for (int tiles = 1; tiles <= max_tiles; ++tiles) {
    const int64_t blocks =
        pass.chunk.batches * ceil_div(pass.chunk.rows, kGemmTile) * ceil_div(pass.chunk.cols, tiles * kGemmTile);
    if (stages_for(tiles) < min(gemm.stages, +kEnoughStages) ||
        worst_ms(widened(pass.worst, tiles), pass.blocks_per_sm, blocks, pass.k_size, device) > limits.launch_ms)
      break;
    const double in_turn =
        double(ceil_div(blocks, device.num_sms * pass.blocks_per_sm)) * (kStartSteps + tiles * steps);
    if (in_turn < best_steps) best = tiles, best_steps = in_turn;
  }
  pass.tile.cols *= best;
  gemm.stages = stages_for(best);
  pass.shared_bytes = gemm.stages * kDistanceStageBytes + best * column_bytes;
  pass.worst = widened(pass.worst, best);
}

}  // namespace

Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  if (!is_applicable(problem, device, true)) return {{}, INFINITY};
  // The GEMM only rules columns out, so a search can use the least precise format whatever the result's dtype.
  const Format format = tile_format(problem, true);
  GroupMinGemm config{};
  if (problem.packed_y) config.prepared = packed_rows_of(problem, PackedFor::search, device);
  if (!switches.unguarded) {
    const double features = double(problem.features);
    config.row_error = format == Format::fp16 ? 0x1.1p-11 : format == Format::fp16x3 ? 0x1p-21 : 0x1p-52;
    config.square_error = format == Format::fp16     ? (features + 32) * 0x1.2p-23
                          : format == Format::fp16x3 ? 0x1p-17
                                                     : (features + 128) * 0x1p-53;
  }
  Pass pass = tile_gemm_pass(config, format, problem, device);
  if (pass.gemm()->stages < 2) return {{}, INFINITY};

  // The bounds fail only in clusters that are about as narrow as their error. Pivots pay if there are so few of those
  // that the sampled rows cover them, and the selection refines a row's whole cluster if there are more.
  constexpr double kCloseShare = 0x1p-7;
  constexpr int kMinClosePairs = kPivots * (kPivots - 1) / 2 / 40;
  // Assigning a column to its pivot takes as long as the direct formula does for a few hundred rows.
  constexpr int64_t kMinRowsForPivots = 512;
  const bool may_use_pivots = traits_of(problem).is_euclidean && !config.prepared && !problem.y.is_half();
  if (may_use_pivots && switches.pivots.value_or(format == Format::fp16 && problem.rows >= kMinRowsForPivots))
    pass.gemm()->pivots = Pivots{kCloseShare, switches.pivots ? 0 : kMinClosePairs};

  // A block for each row is often faster well before a warp's list is full, and at any k with very few rows.
  // It also keeps the time limit with rows too wide for a warp.
  Candidate best = no_candidate();
  if (search.k <= kMaxShortList) {
    const int group = best_group(search, bound_ns_of(pass, search, device), kMinGemmGroup, kMaxGemmGroup, device);
    best = with_lists(pass, selection_for(search, group, BoundSource::gemm, device, limits), search, device, limits);
  }
  const bool has_few = has_few_rows(search, device);
  if (search.k > kWarp / 2 || has_few || std::isinf(best.expected_ns)) {
    const int64_t packed_bytes =
        tile_steps(format, problem.features, pass.gemm()->pivots.has_value()) * kPackedRowBytes;
    const int64_t chunk_cols =
        config.prepared ? problem.cols : min(problem.cols, limits.workspace_bytes / 2 / packed_bytes);
    keep_faster(best,
                with_lists(pass, gemm_long_selection(search, chunk_cols, device, limits), search, device, limits));
  }
  if (const auto runs = has_few ? gemm_run_selection(search, device, limits) : std::nullopt) {
    Candidate in_runs = with_lists(pass, *runs, search, device, limits);
    if (switches.merges_runs) in_runs.expected_ns -= 1;
    if (in_runs.pass.chunk.cols == problem.cols) keep_faster(best, in_runs);
  }
  if (!std::isinf(best.expected_ns)) widen_blocks(best.pass, device, limits);
  return best;
}

}  // namespace cdist::plan
