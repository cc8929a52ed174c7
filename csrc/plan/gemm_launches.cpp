#include "plan/gemm_launches.h"

#include <algorithm>
#include <cmath>

#include "plan/reduction_shapes.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int kFlatWarps = kFlatThreads / kWarp;

Rates rates_of(const Gemm& gemm, const Device& device) {
  return {device, gemm.format == Format::fp64 ? Dtype::float64 : Dtype::float32};
}

Launch with_grid(Launch launch, Kernel kernel, int64_t grid_x, int64_t grid_y, int threads) {
  launch.kernel = kernel;
  launch.grid_x = grid_x;
  launch.grid_y = grid_y;
  launch.end_block = grid_x * grid_y;
  launch.threads = threads;
  return launch;
}

int64_t blocks_of(const Launch& launch) { return launch.grid_x * launch.grid_y * launch.grid_z; }

// The worst cost of one pair in recompute_distances, which may have to rescale it. A block has many pairs in flight.
struct PairCost {
  double busy, waiting;

  PairCost(const Gemm& gemm, const Device& device) {
    const Rates rates = rates_of(gemm, device);
    const double features = double(gemm.features), bytes = features * real_bytes(gemm.format);
    const double instructions = 12 * features + 200 * kRecomputeLanes;
    const double rounds = 3 * std::ceil(bytes / (kRecomputeLanes * 4 * kVectorBytes));
    busy = kSafetyFactor * max(instructions * rates.instruction_ns, (2 * bytes + 4 * kSectorBytes) * rates.memory_ns);
    waiting = kSafetyFactor * rounds * kMemoryLatencyNs / (kFlatThreads / kRecomputeLanes);
  }

  double in_full_sm() const { return kRecomputeBlocksPerSm * busy + waiting; }
};

// The pairs are spread over the blocks in an unknown way, but only a share of them is recomputed.
Launch recompute_distances(const DistanceGemm& gemm, const Launch& whole, const Device& device) {
  Launch launch = with_grid(whole, Kernel::recompute_distances, ceil_div(whole.size.rows, kWarpRows),
                            ceil_div(whole.size.cols, kRecomputeCols), kFlatThreads);
  const Rates rates(device, Dtype::float32);
  const double counts = double(kGemmWarps * ceil_div(whole.size.cols, kGemmTile));
  const Cost listing = with_margin(
      {{(kFlatThreads * 600 + 8 * counts) * rates.instruction_ns + (kWarpRows * kRecomputeCols / 8) * rates.memory_ns,
        0},
       {(4 + counts / kFlatThreads) * kMemoryLatencyNs, 0}});
  const double pairs = double(whole.size.count()) / kMaxRecomputedShare;
  const double in_turn = pairs / (kRecomputeBlocksPerSm * device.num_sms) + min<double>(pairs, gemm.max_recomputed);
  launch.worst_ms = worst_ms(listing, kRecomputeBlocksPerSm, blocks_of(launch), 0, device) +
                    in_turn * PairCost(gemm, device).in_full_sm() / kNsPerMs;
  return launch;
}

// The launches of recompute_row_sums for each chunk. They are sized for the worst data, on which each tile is computed
// again or has the longest list of pairs.
class RowSumLaunches {
 public:
  RowSumLaunches(const Pass& pass, const RowSumsGemm& gemm, const Device& device)
      : device_(device),
        split_tiles_(gemm.split_tiles),
        blocks_per_sm_(resident_blocks(device, kRecomputedSumSharedBytes + 1024,
                                       recomputed_sum_blocks_per_sm(pass.element_bytes))) {
    const Rates rates = rates_of(gemm, device), sum_rates(device, Dtype::float64);
    const PairCost pair(gemm, device);
    const double pairs = kRecomputedSumRows * kGemmTile, listed = pairs / kMaxRecomputedShare;
    const double features = double(gemm.features), bytes = features * pass.element_bytes;
    const double whole_ns = max(pairs * (5 * features + 4 * gemm.term_instructions) * rates.instruction_ns,
                                (kRecomputedSumRows + kGemmTile) * (bytes + kSectorBytes) * rates.memory_ns);
    // One lane of a warp may have all the listed pairs of a tile to add.
    const double add_ns = gemm.channels * (4 * sum_rates.instruction_ns + 30 * rates.instruction_ns);
    const double listed_ns =
        listed * (kWarp * add_ns + kRecomputeLanes * gemm.term_instructions * rates.instruction_ns);
    const double sums_ns = gemm.channels * (kRecomputedSumRows + kGemmTile) * kSectorBytes * rates.memory_ns;
    const double step_bytes = tile_shape(kRecomputedSumShape).step_bytes;
    cost_ = with_margin({{kFlatThreads * (gemm.setup_instructions * rates.instruction_ns + 8 * add_ns),
                          max(whole_ns, listed_ns + listed * pair.busy / kSafetyFactor) + sums_ns},
                         {(6 + gemm.channels) * kMemoryLatencyNs,
                          max((2 + gemm.channels + bytes / step_bytes) * kMemoryLatencyNs,
                              listed * (pair.waiting / kSafetyFactor + gemm.channels * kMemoryLatencyNs / 16))}});

    const int64_t wave = int64_t{device.num_sms} * blocks_per_sm_;
    const double waves = std::floor(gemm.launch_ms / worst_ms(cost_, blocks_per_sm_, wave, split_tiles_, device));
    const int64_t blocks =
        waves < 1 ? device.num_sms : wave * int64_t(min(waves, double(kMaxInLaunch / kGemmTile / 2 / wave)));
    count_ = ceil_div(down(pass.chunk) * across(pass.chunk), max<int64_t>(blocks / pass.chunk.batches, 1));
  }

  int64_t count() const { return count_; }

  bool for_each(const Launch& whole, const VisitLaunch& visit) const {
    const int64_t blocks = ceil_div(down(whole.size) * across(whole.size), count_);
    Launch part = with_grid(whole, Kernel::recompute_row_sums, blocks, 1, kFlatThreads);
    part.first_split = whole.origin.cols / (split_tiles_ * kGemmTile);
    part.items_down = int(down(whole.size));
    part.items_across = int(across(whole.size));
    part.worst_ms = worst_ms(cost_, blocks_per_sm_, blocks_of(part), split_tiles_, device_);
    for (int64_t n = 0; n < count_; ++n) {
      part.first_block = n * blocks;
      part.end_block = part.first_block + blocks;
      if (!visit(part)) return false;
    }
    return true;
  }

 private:
  int64_t down(Extent box) const { return ceil_div(box.rows, kRecomputedSumRows); }
  int64_t across(Extent box) const { return ceil_div(box.cols, split_tiles_ * kGemmTile); }

  const Device& device_;
  const int split_tiles_, blocks_per_sm_;
  Cost cost_;  // of a block, by number of tiles
  int64_t count_;
};

Launch pivot_terms(const Pass& pass, const GradientGemm& gemm, const Launch& whole, const Device& device) {
  constexpr int kWarpBytes = kWarp * kPivots * sizeof(double), kThreadCols = 256, kWarpsInPlenty = 6;
  const int rows = max(gemm.warp_rows, +kTermRows);
  const int64_t cols = whole.split_length * gemm.pivot_splits * step_rows(gemm.format);
  Launch launch = with_grid(whole, Kernel::pivot_terms, ceil_div(whole.size.rows, rows),
                            ceil_div(whole.splits, gemm.pivot_splits), 0);
  // A larger block takes longer at worst, so a smaller chunk gets the blocks of the first, whose time was checked.
  const int64_t blocks =
      pass.chunk.batches * ceil_div(pass.chunk.rows, rows) * ceil_div(pass.chunk_splits, gemm.pivot_splits);
  // Where there are plenty of blocks, several share an SM, so that one's arithmetic overlaps another's loads.
  const int fitting = min((device.shared_bytes_per_sm - kReservedSharedBytes) / kWarpBytes, +kMaxWeightWarps);
  const int most = blocks >= 8 * device.num_sms ? min(fitting, +kWarpsInPlenty) : fitting;
  const int64_t wanted = max(cols * rows / (kWarp * kThreadCols), ceil_div(fitting * device.num_sms, blocks));
  const int warps = int(std::clamp<int64_t>(wanted, 2, most)) / 2 * 2;
  launch.threads = warps * kWarp;

  const Rates rates = rates_of(gemm, device), sum_rates(device, Dtype::float64);
  const double pair_ns =
      max(60 * rates.instruction_ns + 4 * sum_rates.instruction_ns, 2 * kSectorBytes * rates.memory_ns);
  // Terms that come out infinite are added a second time.
  const double items = double(rows / kTermRows) * double(gemm.features);
  const double terms_ns = max(items, double(launch.threads)) * kTermRows * kPivots * 9 * rates.instruction_ns;
  // A step of another matrix may start a round of its own.
  const Cost cost{
      {launch.threads * 2 * kPivots * pair_ns + terms_ns, rows * pair_ns},
      {(4 + 20 * std::ceil(items / launch.threads)) * kMemoryLatencyNs, 3 * kMemoryLatencyNs / step_rows(gemm.format)}};
  launch.worst_ms = worst_ms(with_margin(cost), fitting / warps, blocks_of(launch), cols, device);
  return launch;
}

int term_blocks_per_sm(const Device& device) { return resident_blocks(device, kTermSharedBytes, kTermBlocksPerSm); }

// Of a block of recompute_gradient if every pair is flagged, by number of steps. Its warps then share the rows of y.
Cost recompute_gradient_cost(const Gemm& gemm, const Device& device) {
  const Rates rates = rates_of(gemm, device);
  const double term_ns = max(70 * kWarp * rates.instruction_ns, kTermBytes * rates.cache_ns);
  const double terms = step_rows(gemm.format);
  return with_margin({{kTermWarps * 8 * term_ns, kTermWarps * terms * term_ns},
                      {4 * kMemoryLatencyNs, 1.1 * terms / kEdgesInFlight * kMemoryLatencyNs}});
}

int64_t recompute_gradient_blocks(const GradientGemm& gemm, Extent box, int64_t splits) {
  return box.batches * ceil_div(splits, gemm.recompute_splits) * ceil_div(box.rows, kTermWarps) *
         ceil_div(box.cols * real_bytes(gemm.format), kTermBytes);
}

// For each chunk. They are sized for the worst data, which the GEMM's own launch need not be.
int64_t recompute_gradient_launches(const Pass& pass, const GradientGemm& gemm, const Device& device) {
  const int64_t wave = int64_t{device.num_sms} * term_blocks_per_sm(device);
  const double wave_ms = worst_ms(recompute_gradient_cost(gemm, device), term_blocks_per_sm(device), wave,
                                  pass.split_length * gemm.recompute_splits, device);
  const int64_t waves = int64_t(std::clamp(gemm.launch_ms / wave_ms, 1.0, double(kMaxInLaunch / wave)));
  return ceil_div(recompute_gradient_blocks(gemm, pass.chunk, pass.chunk_splits), waves * wave);
}

}  // namespace

double assign_ns(const Gemm& gemm, const Device& device) {
  const double per_entry = 5 * double(gemm.features) * rates_of(gemm, device).instruction_ns +
                           40 * Rates(device, Dtype::float32).instruction_ns +
                           6 * Rates(device, Dtype::float64).instruction_ns;
  return kAssignedRows * kPivots * per_entry;
}

int max_recomputed_pairs(const Gemm& gemm, const Device& device, const Limits& limits) {
  const double pairs = limits.launch_ms * kNsPerMs / 3 / PairCost(gemm, device).in_full_sm();
  return int(min<double>(pairs, kWarpRows * kRecomputeCols));
}

int64_t max_recomputed_steps(const Gemm& gemm, const Device& device, const Limits& limits) {
  const Cost cost = recompute_gradient_cost(gemm, device);
  const double spare = limits.launch_ms * kNsPerMs - term_blocks_per_sm(device) * cost.busy.fixed - cost.waiting.fixed;
  return int64_t(std::clamp(spare / (term_blocks_per_sm(device) * cost.busy.per_k + cost.waiting.per_k), 1.0, 0x1p24));
}

void group_splits(Pass& pass, const Problem& problem, int64_t max_steps, const Device& device) {
  auto& gemm = std::get<GradientGemm>(pass.config);
  const double rows = double(pass.size.batches) * double(pass.size.rows);
  // Each group has fixed costs, so groups are as long as they can be while they give so many rows to each SM.
  const auto splits_for = [&](double rows_per_sm) {
    const double all_steps = rows * double(pass.splits * pass.split_length);
    const auto steps = int64_t(min(double(max_steps), all_steps / (rows_per_sm * device.num_sms)));
    return int(std::clamp<int64_t>(steps / pass.split_length, 1, min<int64_t>(pass.splits, kWarp)));
  };
  gemm.pivot_splits = splits_for(kTermRows);
  gemm.recompute_splits = splits_for(2.0 * kWarp / double(ceil_div(gemm.features * pass.element_bytes, kTermBytes)));
  // A warp reads whole sectors or, down the columns of a matrix with enough rows, whole cache lines.
  gemm.warp_rows = problem.distances.col_stride == 1 ? 4 : rows >= 2 * kWarp * device.num_sms ? kWarp : kTermRows;
}

bool for_each_packing(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                      const VisitLaunch& visit) {
  const Gemm& gemm = *pass.gemm();
  const Rates rates(device, Dtype::float64);
  const double features = double(gemm.features);
  // A block is busy for `busy_ns`, and waits for memory `rounds` times.
  const auto issue = [&](Launch packing, double busy_ns, double rounds) {
    const Cost cost = with_margin({{busy_ns, 0}, {rounds * kMemoryLatencyNs, 0}});
    const int blocks_per_sm = packing.kernel == Kernel::assign_x || packing.kernel == Kernel::assign_y ? 1 : 4;
    packing.worst_ms = worst_ms(cost, blocks_per_sm, blocks_of(packing), 0, device);
    return visit(packing);
  };
  const double element_ns = max(pass.element_bytes * rates.memory_ns, 2 * rates.instruction_ns);
  const auto pack_rows = [&](Kernel assign, Kernel pack, int64_t slots) {
    if (gemm.pivots && !issue(with_grid(launch, assign, ceil_div(slots, kAssignedRows), 1, kFlatThreads),
                              assign_ns(gemm, device), 4 + features * pass.element_bytes / 256))
      return false;
    const double portions = features * pass.element_bytes / (kPackVectors * kVectorBytes);
    const int lanes = portions <= 8 ? 8 : portions <= 16 ? 16 : kWarp, rows = kPackThreads / lanes;
    Launch packing = with_grid(launch, pack, slots / rows, 1, kPackThreads);
    packing.lanes = lanes;
    return issue(packing, 3 * rows * (features + 64) * element_ns, 6 + 4 * portions / lanes);
  };

  const bool is_backward = pass.kernel() == Kernel::gradient_gemm;
  const bool new_batch = !previous || previous->origin.batches != launch.origin.batches;
  const bool packs_x = !is_backward && pass.kernel() != Kernel::pack_y;
  const bool packs_y = !gemm.prepared || pass.kernel() == Kernel::pack_y;
  if (new_batch && packs_y) {
    if (!issue(with_grid(launch, Kernel::find_centres, ceil_div(gemm.features, kFlatWarps), 1, kFlatThreads),
               (gemm.pivots ? 24 : 8) * kFlatThreads * element_ns, 6))
      return false;
    if (gemm.pivots && !issue(with_grid(launch, Kernel::compare_pivots, kPivots / kFlatWarps, kPivots, kFlatThreads),
                              kFlatWarps * (features + 256) * element_ns, 2 + features / (8 * kWarp)))
      return false;
  }
  if (packs_x && (new_batch || previous->origin.rows != launch.origin.rows) &&
      !pack_rows(Kernel::assign_x, Kernel::pack_x, round_up(launch.size.rows, kGemmTile)))
    return false;
  if (!packs_y) return true;
  if (!new_batch && previous->origin.cols == launch.origin.cols && previous->first_split == launch.first_split)
    return true;
  if (!is_backward) return pack_rows(Kernel::assign_y, Kernel::pack_y, round_up(launch.size.cols, kGemmTile));

  const int64_t steps = min(launch.splits * pass.split_length, pass.k_size - launch.first_split * pass.split_length);
  const int across = int(pass.tile.cols), step = step_rows(gemm.format);
  return pack_rows(Kernel::assign_y, Kernel::pack_y, steps * step) &&
         issue(with_grid(launch, Kernel::transpose_y, steps, ceil_div(gemm.features, across), across),
               4 * across * step * element_ns, 5);
}

bool for_each_recompute(const Pass& pass, const Launch& launch, const Device& device, const VisitLaunch& visit) {
  if (const auto* gemm = std::get_if<DistanceGemm>(&pass.config))
    return visit(recompute_distances(*gemm, launch, device));
  if (const auto* gemm = std::get_if<RowSumsGemm>(&pass.config))
    return RowSumLaunches(pass, *gemm, device).for_each(launch, visit);
  const auto* gemm = std::get_if<GradientGemm>(&pass.config);
  if (!gemm) return true;
  if (gemm->pivots && !visit(pivot_terms(pass, *gemm, launch, device))) return false;

  const int64_t launches = recompute_gradient_launches(pass, *gemm, device);
  const int64_t blocks = ceil_div(recompute_gradient_blocks(*gemm, launch.size, launch.splits), launches);
  Launch part = with_grid(launch, Kernel::recompute_gradient, blocks, 1, kTermWarps * kWarp);
  part.grid_z = 1;
  part.items_down = int(ceil_div(launch.size.rows, kTermWarps));
  part.items_across = int(ceil_div(launch.size.cols * pass.element_bytes, kTermBytes));
  part.worst_ms = worst_ms(recompute_gradient_cost(*gemm, device), term_blocks_per_sm(device), blocks,
                           pass.split_length * gemm->recompute_splits, device);
  for (int64_t n = 0; n < launches; ++n) {
    part.first_block = n * blocks;
    part.end_block = part.first_block + blocks;
    if (!visit(part)) return false;
  }
  return true;
}

int64_t count_packing_and_recompute(const Pass& pass, const Device& device) {
  const Extent chunks = chunks_of(pass);
  const int64_t y_rounds = chunks.cols * ceil_div(pass.splits, pass.chunk_splits), gemms = chunks.rows * y_rounds;
  const int64_t y_packings = y_rounds > 1 ? gemms : 1, pivots = pass.gemm()->pivots.has_value();
  if (const auto* gemm = std::get_if<GradientGemm>(&pass.config)) {
    return chunks.batches * (1 + pivots + y_packings * (2 + pivots) +
                             gemms * (pivots + recompute_gradient_launches(pass, *gemm, device)));
  }
  if (pass.kernel() == Kernel::pack_y) return 1 + pivots * (1 + chunks.cols);
  const auto* sums = std::get_if<RowSumsGemm>(&pass.config);
  const int64_t recomputes =
      gemms * (sums ? RowSumLaunches(pass, *sums, device).count() : pass.kernel() == Kernel::distance_gemm);
  return chunks.batches * ((1 + pivots) * (chunks.rows + (pass.gemm()->prepared ? 0 : 1 + y_packings)) + recomputes);
}

}  // namespace cdist::plan
