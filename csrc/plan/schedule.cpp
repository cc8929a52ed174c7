#include "plan/schedule.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "plan/gemm_launches.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int kCarryBytes = 8;

int64_t floor_within(double value, int64_t maximum) {
  return value >= double(maximum) ? maximum : value > 0 ? int64_t(value) : 0;
}

int64_t rounds_of(const Pass& pass) { return pass.selection ? pass.selection->rounds : 1; }

bool is_flat(const Pass& pass) { return pass.lanes > 0; }
int64_t tiles_per_block(const Pass& pass) { return is_flat(pass) ? pass.threads / pass.lanes : 1; }

// Columns that are shifted to the left may need one more tile to reach the last column.
int64_t shift_margin(const Pass& pass) { return pass.row_phases > 1 ? kSectorBytes / pass.element_bytes - 1 : 0; }

Extent tiles_in(const Pass& pass, Extent box) {
  return {box.batches, ceil_div(box.rows, pass.tile.rows * pass.row_phases) * pass.row_phases,
          ceil_div(box.cols + shift_margin(pass), pass.tile.cols)};
}

int64_t blocks_in(const Pass& pass, Extent box) { return ceil_div(tiles_in(pass, box).count(), tiles_per_block(pass)); }

// The longest split of K with which `each` blocks per SM finish within the time limit.
int64_t max_split_length(const Pass& pass, int each, const Limits& limits) {
  const Cost& cost = pass.worst;
  const double spare = limits.launch_ms * kNsPerMs - each * cost.busy.fixed - cost.waiting.fixed;
  return floor_within(spare / (each * cost.busy.per_k + cost.waiting.per_k), pass.max_split_length);
}

int64_t max_blocks(const Pass& pass, const Device& device, const Limits& limits) {
  const double budget = limits.launch_ms * kNsPerMs;
  const double busy = pass.worst.busy.at(pass.split_length), waiting = pass.worst.waiting.at(pass.split_length);
  const int64_t waves = floor_within(budget / (pass.blocks_per_sm * busy + waiting), kMaxInLaunch);
  const int64_t each =
      waves > 0 ? waves * pass.blocks_per_sm : floor_within((budget - waiting) / busy, pass.blocks_per_sm);
  return min(max<int64_t>(each, 1) * device.num_sms, kMaxInLaunch / tiles_per_block(pass));
}

// With few entries and many partials, it takes several lanes per entry to fill the device.
int reduce_lanes(int64_t entries, int64_t partials, const Device& device) {
  const int64_t threads = int64_t{device.num_sms} * device.threads_per_sm;
  int lanes = 1;
  while (lanes < kFlatThreads / 4 && lanes * 8 <= partials && (entries * lanes < threads || partials > lanes * 256))
    lanes *= 2;
  return lanes;
}

Cost reduce_cost(BlockTime per_entry, int lanes) {
  constexpr int kLoadsInFlight = 2;
  return with_margin(
      {scaled(per_entry, kFlatThreads / lanes), {4 * kMemoryLatencyNs, kMemoryLatencyNs / kLoadsInFlight / lanes}});
}

constexpr int kReduceBlocksPerSm = 4;

Launch reducing(const Pass& pass, Launch launch, const Device& device) {
  launch.kernel = pass.kernel() == Kernel::distance_tiles || pass.kernel() == Kernel::distance_skinny
                      ? Kernel::reduce_distances
                      : Kernel::reduce_sums;
  launch.threads = kFlatThreads;
  launch.lanes = reduce_lanes(launch.size.count(), launch.splits, device);
  launch.grid_x = launch.end_block = ceil_div(launch.size.count(), kFlatThreads / launch.lanes);
  launch.items_down = int(launch.size.rows);
  launch.items_across = int(launch.size.cols);
  launch.grid_y = launch.grid_z = 1;
  launch.first_block = 0;
  const Cost cost = reduce_cost(pass.reduce_worst, launch.lanes);
  launch.worst_ms = worst_ms(cost, kReduceBlocksPerSm, launch.grid_x, launch.splits, device);
  return launch;
}

// The largest box of at most `tiles` tiles that fits in a grid. It takes whole rows, and then whole batches, if it can.
Extent box_of(const Pass& pass, int64_t tiles, int64_t splits) {
  const Extent all = tiles_in(pass, pass.size);
  const int64_t axis = is_flat(pass) ? kMaxInLaunch : kMaxGridYZ;
  const int64_t phases = pass.row_phases, row_group = pass.tile.rows * phases;
  const int64_t col_tiles = min(max<int64_t>(tiles / phases, 1), kMaxGridX / splits);
  if (col_tiles < all.cols) {
    // Chunks are a whole number of sectors wide, so that a row has the same shift in each.
    const int64_t cols = col_tiles * pass.tile.cols - (phases > 1 ? shift_margin(pass) + 1 : 0);
    return {1, min(row_group, pass.size.rows), min(cols, pass.size.cols)};
  }
  const int64_t row_groups = min(tiles / all.cols, axis) / phases;
  if (row_groups * phases < all.rows) return {1, max<int64_t>(row_groups, 1) * row_group, pass.size.cols};
  return {min(min(tiles / (all.rows * all.cols), axis), all.batches), pass.size.rows, pass.size.cols};
}

bool may_align_to_waves(const Pass& pass) {
  return !is_flat(pass) && pass.splits == 1 && pass.row_phases == 1 && !pass.selection;
}

// Whether a chunk takes several launches, each of which runs a range of its blocks.
bool is_wave_aligned(const Pass& pass) {
  return may_align_to_waves(pass) && blocks_in(pass, pass.chunk) > pass.max_blocks;
}

void align_to_waves(Pass& pass) {
  if (may_align_to_waves(pass) && pass.chunk.cols == pass.size.cols && pass.chunk.rows < pass.size.rows) {
    pass.chunk.rows = min(pass.size.rows, kMaxGridYZ * pass.tile.rows);
  }
}

// An SM is partly idle during the tail of each launch, which costs a long job a few percent. Overlapping launches fill
// that gap.
void overlap_launches(Pass& pass, const Device& device) {
  const int64_t wave = int64_t{device.num_sms} * pass.blocks_per_sm;
  const bool can = arch_of(device).overlaps_launches &&
                   (pass.kernel() == Kernel::distance_tiles || pass.kernel() == Kernel::gradient_tiles);
  pass.overlaps = can && is_wave_aligned(pass) && !pass.tile_flags && pass.max_blocks >= 2 * wave;
  if (pass.overlaps) pass.max_blocks -= wave;
}

void choose_split_k_chunks(Pass& pass, const Device& device, const Limits& limits) {
  const int64_t room = min(limits.workspace_bytes, kMaxInLaunch * pass.element_bytes) - 2 * kWorkspaceAlignment;
  const int64_t tile_entries = box_of(pass, 1, 1).count();
  int64_t splits = min(min(pass.splits, pass.max_blocks), kMaxGridYZ);
  splits = min(splits, (room / tile_entries - kCarryBytes) / pass.element_bytes);
  const auto entry_bytes = [&] { return splits * pass.element_bytes + (splits < pass.splits ? kCarryBytes : 0); };
  int64_t tiles = min(pass.max_blocks / splits * tiles_per_block(pass), room / entry_bytes() / tile_entries);
  for (;;) {
    pass.chunk = box_of(pass, tiles, splits);
    Launch launch{};
    launch.size = pass.chunk;
    launch.splits = splits;
    if (reducing(pass, launch, device).worst_ms <= limits.launch_ms || (tiles == 1 && splits == 1)) break;
    (tiles > 1 ? tiles : splits) /= 2;
  }
  pass.chunk_splits = splits;
  place_partials(pass);
}

double expected_ns(const Pass& pass, double blocks, int64_t splits, int64_t length, const Device& device) {
  const double each = std::ceil(blocks * double(splits) / device.num_sms);
  const double busy = pass.typical.busy.at(length);
  const double stalled = pass.typical.waiting.at(length);
  const auto wave = [&](double count) {
    // Too few blocks cannot saturate the arithmetic units. Blocks on the same SM hide part of each other's stalls.
    const double working = max(count, 0.62 * pass.blocks_per_sm) * busy;
    return max(working, stalled) + min(working, stalled) / count;
  };
  const double whole_waves = std::floor(each / pass.blocks_per_sm), rest = each - whole_waves * pass.blocks_per_sm;
  // The tail effect: blocks do not finish together, so the device is partly idle while the last ones run.
  const double time = whole_waves * wave(pass.blocks_per_sm) + (rest > 0 ? wave(rest) : 0) + 0.1 * busy;
  if (splits == 1) return time;
  const double bytes = double(pass.size.count()) * double(2 * splits + 1) * pass.element_bytes;
  return time + kLaunchNs + kAllocationNs + bytes / device.bytes_per_ns;
}

}  // namespace

double worst_ms(const Cost& cost, int blocks_per_sm, int64_t blocks, int64_t length, const Device& device) {
  const int64_t each = ceil_div(blocks, device.num_sms);
  return (double(each) * cost.busy.at(length) + double(ceil_div(each, blocks_per_sm)) * cost.waiting.at(length)) /
         kNsPerMs;
}

void place_partials(Pass& pass) {
  const int64_t entries = pass.has_partials() ? pass.chunk.count() : 0;
  pass.workspace = {};
  pass.workspace.take(round_up(entries * pass.chunk_splits * pass.element_bytes, kWorkspaceAlignment));
  if (pass.chunk_splits < pass.splits) pass.carry = pass.workspace.take(entries * kCarryBytes);
}

Extent chunks_of(const Pass& pass) {
  return {ceil_div(pass.size.batches, pass.chunk.batches), ceil_div(pass.size.rows, pass.chunk.rows),
          ceil_div(pass.size.cols, pass.chunk.cols)};
}

Candidate with_best_splits(Pass pass, const Device& device, const Limits& limits, bool may_split) {
  const int64_t granule = pass.k_granule;
  int64_t longest = max_split_length(pass, pass.blocks_per_sm, limits);
  if (longest < (may_split ? min(pass.k_size, granule) : pass.k_size)) longest = max_split_length(pass, 1, limits);
  const bool in_time = longest >= (may_split ? 1 : max<int64_t>(pass.k_size, 1));
  if (longest < pass.k_size && longest > granule) longest -= longest % granule;
  longest = max<int64_t>(longest, 1);

  const double blocks = double(blocks_in(pass, pass.size));
  const double wave = double(device.num_sms) * pass.blocks_per_sm;
  double best = INFINITY;
  pass.split_length = pass.k_size;
  for (const double waves : {0.0, 1.0 / pass.blocks_per_sm, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0}) {
    const int64_t wanted = floor_within(waves * wave / blocks, kMaxInLaunch);
    if (waves > 0 && (wanted < 2 || !may_split || pass.k_size <= granule)) continue;
    const int64_t minimum = max(max<int64_t>(wanted, 1), may_split ? ceil_div(pass.k_size, longest) : 1);
    const int64_t length = minimum == 1 ? pass.k_size : min(round_up(ceil_div(pass.k_size, minimum), granule), longest);
    const int64_t splits = minimum == 1 ? 1 : ceil_div(pass.k_size, length);
    const double time = expected_ns(pass, blocks, splits, length, device);
    if (time < best) {
      best = time;
      pass.splits = splits;
      pass.split_length = length;
    }
  }
  return {pass, in_time ? best : INFINITY};
}

Candidate no_candidate() { return {Pass{}, NAN}; }

void keep_faster(Candidate& best, const Candidate& other) {
  if (!(best.expected_ns <= other.expected_ns)) best = other;
}

void choose_boxes(Pass& pass, const Device& device, const Limits& limits) {
  pass.max_blocks = max_blocks(pass, device, limits);
  if (pass.splits > 1) return choose_split_k_chunks(pass, device, limits);
  pass.chunk = box_of(pass, pass.max_blocks * tiles_per_block(pass), 1);
}

void schedule(Pass pass, Plan& plan, const Limits& limits) {
  if (pass.chunk.batches == 0) {
    choose_boxes(pass, plan.device, limits);
    align_to_waves(pass);
    overlap_launches(pass, plan.device);
  }
  plan.workspace_bytes = max(plan.workspace_bytes, pass.workspace.bytes);
  plan.passes.push_back(pass);
}

BlockTime reduce_time(const Device& device, double instructions) {
  const Rates rates(device, Dtype::float64);
  const double per_partial = max(instructions * rates.instruction_ns, 2 * kCarryBytes * rates.memory_ns);
  return {4 * per_partial, per_partial};
}

Pass sum_of_partials(Extent size, int64_t partials, Slot where, const Device& device, Dtype real) {
  Pass pass(ReduceSums{{}, where});
  pass.size = size;
  pass.tile = {1, 1, 1};
  pass.k_size = pass.split_length = partials;
  pass.threads = kFlatThreads;
  pass.lanes = reduce_lanes(size.count(), partials, device);
  pass.blocks_per_sm = kReduceBlocksPerSm;
  pass.element_bytes = size_of(real);
  pass.typical = pass.worst = reduce_cost(reduce_time(device, 4), pass.lanes);
  return pass;
}

void for_each_launch(const Pass& pass, const Device& device, const std::function<bool(const Launch&)>& visit) {
  std::optional<Launch> previous;
  const auto issue_gemm = [&](const Launch& launch) {
    const bool packed = for_each_packing(pass, launch, previous ? &*previous : nullptr, device, visit);
    previous = launch;
    if (pass.kernel() == Kernel::pack_y) return packed;
    return packed && visit(launch) && for_each_recompute(pass, launch, device, visit);
  };

  const auto issue = [&](Launch launch) {
    if (std::holds_alternative<RefineAll>(pass.config)) return true;
    const Extent tiles = tiles_in(pass, launch.size);
    launch.grid_x = is_flat(pass) ? blocks_in(pass, launch.size) : tiles.cols * launch.splits;
    launch.grid_y = is_flat(pass) ? launch.splits : tiles.rows;
    launch.grid_z = is_flat(pass) ? 1 : tiles.batches;
    launch.items_down = int(tiles.rows);
    launch.items_across = int(tiles.cols);
    if (launch.end_block == 0) launch.end_block = launch.grid_x * launch.grid_y;
    const int64_t shared_wave = launch.overlaps ? int64_t{device.num_sms} * pass.blocks_per_sm : 0;
    const int64_t blocks = (launch.end_block - launch.first_block) * launch.grid_z + shared_wave;
    launch.worst_ms =
        worst_ms(pass.worst, pass.blocks_per_sm, blocks, pass.split_length, device) + pass.shared_worst_ms;
    if (!(pass.gemm() ? issue_gemm(launch) : visit(launch))) return false;
    return pass.splits == 1 || visit(reducing(pass, launch, device));
  };

  const auto issue_wave_aligned = [&](const Launch& whole) {
    const int64_t across = tiles_in(pass, whole.size).cols, blocks = blocks_in(pass, whole.size);
    for (int64_t first = 0; first < blocks; first += pass.max_blocks) {
      const int64_t end = min(first + pass.max_blocks, blocks), top = first / across;
      Launch launch = whole;
      launch.origin.rows += top * pass.tile.rows;
      launch.size.rows = min(ceil_div(end, across) * pass.tile.rows, whole.size.rows) - top * pass.tile.rows;
      launch.first_block = first - top * across;
      launch.end_block = end - top * across;
      launch.overlaps = pass.overlaps && first > 0;
      launch.is_overlapped = pass.overlaps && end < blocks;
      if (!issue(launch)) return false;
    }
    return true;
  };

  Launch launch{};
  launch.kernel = pass.kernel();
  launch.split_length = pass.split_length;
  launch.k_size = pass.k_size;
  launch.threads = pass.threads;
  launch.lanes = pass.lanes;
  const bool wave_aligned = is_wave_aligned(pass);
  Extent& at = launch.origin;
  const auto issue_round = [&] {
    for (at.batches = 0; at.batches < pass.size.batches; at.batches += pass.chunk.batches) {
      for (at.rows = 0; at.rows < pass.size.rows; at.rows += pass.chunk.rows) {
        for (at.cols = 0; at.cols < pass.size.cols; at.cols += pass.chunk.cols) {
          launch.size = {min(pass.chunk.batches, pass.size.batches - at.batches),
                         min(pass.chunk.rows, pass.size.rows - at.rows),
                         min(pass.chunk.cols, pass.size.cols - at.cols)};
          for (launch.first_split = 0; launch.first_split < pass.splits; launch.first_split += pass.chunk_splits) {
            launch.splits = min(pass.chunk_splits, pass.splits - launch.first_split);
            if (!(wave_aligned ? issue_wave_aligned(launch) : issue(launch))) return false;
          }
          if (pass.selection && !for_each_selection(pass, launch, device, visit)) return false;
        }
      }
    }
    return true;
  };
  while (issue_round() && ++launch.round < rounds_of(pass)) continue;
}

int64_t count_launches(const Pass& pass, const Device& device) {
  const int64_t selections = pass.selection ? count_selections(pass) : 0;
  if (std::holds_alternative<RefineAll>(pass.config)) return rounds_of(pass) * selections;
  const int64_t whole_rows = pass.size.rows / pass.chunk.rows, last_rows = pass.size.rows % pass.chunk.rows;
  const auto launches_for = [&](int64_t rows) -> int64_t {
    return is_wave_aligned(pass) ? ceil_div(blocks_in(pass, {1, rows, pass.size.cols}), pass.max_blocks) : rows > 0;
  };
  const Extent chunks = chunks_of(pass);
  const int64_t others = (pass.gemm() ? count_packing_and_recompute(pass, device) : 0) +
                         chunks.batches * chunks.cols *
                             (whole_rows * launches_for(pass.chunk.rows) + launches_for(last_rows)) *
                             (pass.splits > 1 ? 2 * ceil_div(pass.splits, pass.chunk_splits) : 1);
  return rounds_of(pass) * (selections + others);
}

}  // namespace cdist::plan
