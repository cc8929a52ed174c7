#include "plan/schedule.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "plan/gemm.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int kCarryBytes = 8;
constexpr double kNsPerMs = 1e6;

int64_t floor_within(double value, int64_t most) {
  return value >= double(most) ? most : value > 0 ? int64_t(value) : 0;
}

bool is_flat(const Pass& pass) { return pass.lanes > 0; }
int64_t tiles_per_block(const Pass& pass) { return is_flat(pass) ? pass.threads / pass.lanes : 1; }

// A window shifted to the left may need one more tile to reach the last column.
int64_t shift_margin(const Pass& pass) { return pass.row_phases > 1 ? kSectorBytes / pass.element_bytes - 1 : 0; }

Extent tiles_in(const Pass& pass, Extent box) {
  return {box.batches, ceil_div(box.rows, pass.tile.rows * pass.row_phases) * pass.row_phases,
          ceil_div(box.cols + shift_margin(pass), pass.tile.cols)};
}

int64_t blocks_in(const Pass& pass, Extent box) { return ceil_div(tiles_in(pass, box).count(), tiles_per_block(pass)); }

// The longest slice with which `each` blocks on every multiprocessor end in time.
int64_t longest_slice(const Pass& pass, int each, const Limits& limits) {
  const Cost& cost = pass.worst;
  const double spare = limits.launch_ms * kNsPerMs - each * cost.busy.fixed - cost.waiting.fixed;
  return floor_within(spare / (each * cost.busy.per_depth + cost.waiting.per_depth), pass.longest_slice);
}

int64_t most_blocks(const Pass& pass, const Device& device, const Limits& limits) {
  const double budget = limits.launch_ms * kNsPerMs;
  const double busy = pass.worst.busy.at(pass.slice_length), waiting = pass.worst.waiting.at(pass.slice_length);
  const int64_t waves = floor_within(budget / (pass.resident * busy + waiting), kMostInLaunch);
  const int64_t each = waves > 0 ? waves * pass.resident : floor_within((budget - waiting) / busy, pass.resident);
  return lesser(greater<int64_t>(each, 1) * device.multiprocessors, kMostInLaunch / tiles_per_block(pass));
}

// Few entries with many parts each need several lanes an entry to fill the device.
int combine_lanes(int64_t entries, int64_t parts, const Device& device) {
  const int64_t threads = int64_t{device.multiprocessors} * device.threads_per_multiprocessor;
  int lanes = 1;
  while (lanes < kFlatThreads / 4 && lanes * 8 <= parts && (entries * lanes < threads || parts > lanes * 256))
    lanes *= 2;
  return lanes;
}

Cost combine_cost(BlockTime per_entry, int lanes) {
  constexpr int kLoadsInFlight = 2;
  return with_margin(
      {scaled(per_entry, kFlatThreads / lanes), {4 * kMemoryLatencyNs, kMemoryLatencyNs / kLoadsInFlight / lanes}});
}

constexpr int kCombineResident = 4;

Launch combining(const Pass& pass, Launch launch, const Device& device) {
  launch.kernel = pass.kernel == Kernel::distance_tiles || pass.kernel == Kernel::distance_strips
                      ? Kernel::combine_distances
                      : Kernel::combine_sums;
  launch.threads = kFlatThreads;
  launch.lanes = combine_lanes(launch.size.count(), launch.slices, device);
  launch.grid_x = launch.end_block = ceil_div(launch.size.count(), kFlatThreads / launch.lanes);
  launch.items_down = int(launch.size.rows);
  launch.items_across = int(launch.size.cols);
  launch.grid_y = launch.grid_z = 1;
  launch.first_block = 0;
  const Cost cost = combine_cost(pass.combine_worst, launch.lanes);
  launch.worst_ms = worst_ms(cost, kCombineResident, launch.grid_x, launch.slices, device);
  return launch;
}

// The largest box of at most `tiles` tiles that a grid can hold. It takes whole rows, then whole batches, if it can.
Extent box_of(const Pass& pass, int64_t tiles, int64_t slices) {
  const Extent all = tiles_in(pass, pass.size);
  const int64_t axis = is_flat(pass) ? kMostInLaunch : kMaxGridYZ;
  const int64_t phases = pass.row_phases, row_group = pass.tile.rows * phases;
  const int64_t col_tiles = lesser(greater<int64_t>(tiles / phases, 1), kMaxGridX / slices);
  if (col_tiles < all.cols) {
    // Chunks start on a sector, so that each shifts its rows alike.
    const int64_t cols = col_tiles * pass.tile.cols - (phases > 1 ? shift_margin(pass) + 1 : 0);
    return {1, lesser(row_group, pass.size.rows), lesser(cols, pass.size.cols)};
  }
  const int64_t row_groups = lesser(tiles / all.cols, axis) / phases;
  if (row_groups * phases < all.rows) return {1, greater<int64_t>(row_groups, 1) * row_group, pass.size.cols};
  return {lesser(lesser(tiles / (all.rows * all.cols), axis), all.batches), pass.size.rows, pass.size.cols};
}

bool may_be_ragged(const Pass& pass) {
  return !is_flat(pass) && pass.slices == 1 && pass.row_phases == 1 && !pass.selection.k;
}

// Whether a chunk is a run of tile rows that launches share out block by block.
bool is_ragged(const Pass& pass) { return may_be_ragged(pass) && blocks_in(pass, pass.chunk) > pass.most_blocks; }

void make_ragged(Pass& pass) {
  if (may_be_ragged(pass) && pass.chunk.cols == pass.size.cols && pass.chunk.rows < pass.size.rows) {
    pass.chunk.rows = lesser(pass.size.rows, kMaxGridYZ * pass.tile.rows);
  }
}

// A multiprocessor is part idle while its last block ends, which costs a long job a few percent. So the next launch may
// move in. Not on a card that can drive a display, which must get its turn between the two.
void overlap_launches(Pass& pass, const Device& device) {
  const int64_t wave = int64_t{device.multiprocessors} * pass.resident;
  const bool can = device.compiled_capability >= 90 && device.float64_slowdown <= 2 &&
                   (pass.kernel == Kernel::distance_tiles || pass.kernel == Kernel::gradient_tiles);
  pass.overlaps = can && is_ragged(pass) && pass.flags_offset < 0 && pass.most_blocks >= 2 * wave;
  if (pass.overlaps) pass.most_blocks -= wave;
}

void choose_sliced_chunks(Pass& pass, const Device& device, const Limits& limits) {
  const int64_t room = lesser(limits.workspace_bytes, kMostInLaunch * pass.element_bytes) - 2 * kWorkspaceAlignment;
  const int64_t tile_entries = box_of(pass, 1, 1).count();
  int64_t slices = lesser(lesser(pass.slices, pass.most_blocks), kMaxGridYZ);
  slices = lesser(slices, (room / tile_entries - kCarryBytes) / pass.element_bytes);
  const auto entry_bytes = [&] { return slices * pass.element_bytes + (slices < pass.slices ? kCarryBytes : 0); };
  int64_t tiles = lesser(pass.most_blocks / slices * tiles_per_block(pass), room / entry_bytes() / tile_entries);
  for (;;) {
    pass.chunk = box_of(pass, tiles, slices);
    Launch launch{};
    launch.size = pass.chunk;
    launch.slices = slices;
    if (combining(pass, launch, device).worst_ms <= limits.launch_ms || (tiles == 1 && slices == 1)) break;
    (tiles > 1 ? tiles : slices) /= 2;
  }
  pass.chunk_slices = slices;
  place_parts(pass);
}

double expected_ns(const Pass& pass, double blocks, int64_t slices, int64_t length, const Device& device) {
  const double each = std::ceil(blocks * double(slices) / device.multiprocessors);
  const double busy = pass.typical.busy.at(length);
  const double stalled = pass.typical.waiting.at(length);
  const auto wave = [&](double count) {
    // Too few blocks cannot keep the arithmetic busy. Those that share a multiprocessor hide part of each other's
    // stalls.
    const double working = greater(count, 0.62 * pass.resident) * busy;
    return greater(working, stalled) + lesser(working, stalled) / count;
  };
  const double whole_waves = std::floor(each / pass.resident), rest = each - whole_waves * pass.resident;
  // Blocks do not end together, so the device is half idle for a part of the last one's time.
  const double time = whole_waves * wave(pass.resident) + (rest > 0 ? wave(rest) : 0) + 0.1 * busy;
  if (slices == 1) return time;
  const double bytes = double(pass.size.count()) * double(2 * slices + 1) * pass.element_bytes;
  return time + kLaunchNs + kAllocationNs + bytes / device.bytes_per_ns;
}

}  // namespace

const char* name_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::distance_tiles: return "distance_tiles";
    case Kernel::distance_strips: return "distance_strips";
    case Kernel::combine_distances: return "combine_distances";
    case Kernel::gradient_tiles: return "gradient_tiles";
    case Kernel::gradient_small: return "gradient_small";
    case Kernel::gradient_narrow: return "gradient_narrow";
    case Kernel::combine_sums: return "combine_sums";
    case Kernel::find_centres: return "find_centres";
    case Kernel::prepare_x: return "prepare_x";
    case Kernel::prepare_y: return "prepare_y";
    case Kernel::transpose_y: return "transpose_y";
    case Kernel::distance_product: return "distance_product";
    case Kernel::gradient_product: return "gradient_product";
    case Kernel::minima_tiles: return "minima_tiles";
    case Kernel::minima_product: return "minima_product";
    case Kernel::select_nearest: return "select_nearest";
    case Kernel::merge_lists: return "merge_lists";
    case Kernel::gradient_chosen: return "gradient_chosen";
  }
  return "";
}

double worst_ms(const Cost& cost, int resident, int64_t blocks, int64_t length, const Device& device) {
  const int64_t each = ceil_div(blocks, device.multiprocessors);
  return (double(each) * cost.busy.at(length) + double(ceil_div(each, resident)) * cost.waiting.at(length)) / kNsPerMs;
}

void place_parts(Pass& pass) {
  const int64_t entries = pass.slices > 1 ? pass.chunk.count() : 0;
  pass.workspace_bytes = round_up(entries * pass.chunk_slices * pass.element_bytes, kWorkspaceAlignment);
  if (pass.chunk_slices < pass.slices) {
    pass.parts.carry_offset = pass.workspace_bytes;
    pass.workspace_bytes += entries * kCarryBytes;
  }
}

Extent chunks_of(const Pass& pass) {
  return {ceil_div(pass.size.batches, pass.chunk.batches), ceil_div(pass.size.rows, pass.chunk.rows),
          ceil_div(pass.size.cols, pass.chunk.cols)};
}

Candidate with_best_slices(Pass pass, const Device& device, const Limits& limits, bool may_split) {
  const int64_t granule = pass.depth_granule;
  int64_t longest = longest_slice(pass, pass.resident, limits);
  if (longest < (may_split ? lesser(pass.depth, granule) : pass.depth)) longest = longest_slice(pass, 1, limits);
  const bool in_time = longest >= (may_split ? 1 : greater<int64_t>(pass.depth, 1));
  if (longest < pass.depth && longest > granule) longest -= longest % granule;
  longest = greater<int64_t>(longest, 1);

  const double blocks = double(blocks_in(pass, pass.size));
  const double wave = double(device.multiprocessors) * pass.resident;
  double best = INFINITY;
  pass.slice_length = pass.depth;
  for (const double waves : {0.0, 1.0 / pass.resident, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0}) {
    const int64_t wanted = floor_within(waves * wave / blocks, kMostInLaunch);
    if (waves > 0 && (wanted < 2 || !may_split || pass.depth <= granule)) continue;
    const int64_t least = greater(greater<int64_t>(wanted, 1), may_split ? ceil_div(pass.depth, longest) : 1);
    const int64_t length = least == 1 ? pass.depth : lesser(round_up(ceil_div(pass.depth, least), granule), longest);
    const int64_t slices = least == 1 ? 1 : ceil_div(pass.depth, length);
    const double time = expected_ns(pass, blocks, slices, length, device);
    if (time < best) {
      best = time;
      pass.slices = slices;
      pass.slice_length = length;
    }
  }
  return {pass, in_time ? best : INFINITY};
}

Candidate no_candidate() { return {Pass{}, NAN}; }

void keep_faster(Candidate& best, const Candidate& other) {
  if (!(best.expected_ns <= other.expected_ns)) best = other;
}

void choose_boxes(Pass& pass, const Device& device, const Limits& limits) {
  pass.most_blocks = most_blocks(pass, device, limits);
  if (pass.slices > 1) return choose_sliced_chunks(pass, device, limits);
  pass.chunk = box_of(pass, pass.most_blocks * tiles_per_block(pass), 1);
}

void schedule(Pass pass, Plan& plan, const Limits& limits) {
  if (pass.chunk.batches == 0) {
    choose_boxes(pass, plan.device, limits);
    make_ragged(pass);
    overlap_launches(pass, plan.device);
  }
  plan.workspace_bytes = greater(plan.workspace_bytes, pass.workspace_bytes);
  plan.passes.push_back(pass);
}

BlockTime combine_time(const Device& device, double instructions) {
  const Rates rates(device, Dtype::float64);
  const double per_part = greater(instructions * rates.instruction_ns, 2 * kCarryBytes * rates.memory_ns);
  return {4 * per_part, per_part};
}

Pass sum_of_parts(Extent size, int64_t parts, const Device& device, Dtype real) {
  Pass pass{};
  pass.kernel = Kernel::combine_sums;
  pass.size = size;
  pass.tile = {1, 1, 1};
  pass.depth = pass.slice_length = parts;
  pass.threads = kFlatThreads;
  pass.lanes = combine_lanes(size.count(), parts, device);
  pass.resident = kCombineResident;
  pass.element_bytes = size_of(real);
  pass.typical = pass.worst = combine_cost(combine_time(device, 4), pass.lanes);
  return pass;
}

void for_each_launch(const Pass& pass, const Device& device, const std::function<bool(const Launch&)>& visit) {
  std::optional<Launch> previous;
  const auto prepare = [&](const Launch& launch) {
    Launch needed[kMostPreparations];
    const int count = preparations(pass, launch, previous ? &*previous : nullptr, device, needed);
    previous = launch;
    return std::all_of(needed, needed + count, visit);
  };

  const auto issue = [&](Launch launch) {
    if (pass.kernel == Kernel::select_nearest) return true;
    const Extent tiles = tiles_in(pass, launch.size);
    launch.grid_x = is_flat(pass) ? blocks_in(pass, launch.size) : tiles.cols * launch.slices;
    launch.grid_y = is_flat(pass) ? launch.slices : tiles.rows;
    launch.grid_z = is_flat(pass) ? 1 : tiles.batches;
    launch.items_down = int(tiles.rows);
    launch.items_across = int(tiles.cols);
    if (launch.end_block == 0) launch.end_block = launch.grid_x * launch.grid_y;
    const int64_t shared_wave = launch.overlaps ? int64_t{device.multiprocessors} * pass.resident : 0;
    const int64_t blocks = (launch.end_block - launch.first_block) * launch.grid_z + shared_wave;
    launch.worst_ms = worst_ms(pass.worst, pass.resident, blocks, pass.slice_length, device) + pass.set_aside_ms;
    if (pass.product.features && !prepare(launch)) return false;
    return visit(launch) && (pass.slices == 1 || visit(combining(pass, launch, device)));
  };

  const auto issue_ragged = [&](const Launch& whole) {
    const int64_t across = tiles_in(pass, whole.size).cols, blocks = blocks_in(pass, whole.size);
    for (int64_t first = 0; first < blocks; first += pass.most_blocks) {
      const int64_t end = lesser(first + pass.most_blocks, blocks), top = first / across;
      Launch launch = whole;
      launch.origin.rows += top * pass.tile.rows;
      launch.size.rows = lesser(ceil_div(end, across) * pass.tile.rows, whole.size.rows) - top * pass.tile.rows;
      launch.first_block = first - top * across;
      launch.end_block = end - top * across;
      launch.overlaps = pass.overlaps && first > 0;
      launch.is_overlapped = pass.overlaps && end < blocks;
      if (!issue(launch)) return false;
    }
    return true;
  };

  Launch launch{};
  launch.kernel = pass.kernel;
  launch.slice_length = pass.slice_length;
  launch.depth = pass.depth;
  launch.threads = pass.threads;
  launch.lanes = pass.lanes;
  const bool ragged = is_ragged(pass);
  Extent& at = launch.origin;
  for (at.batches = 0; at.batches < pass.size.batches; at.batches += pass.chunk.batches) {
    for (at.rows = 0; at.rows < pass.size.rows; at.rows += pass.chunk.rows) {
      for (at.cols = 0; at.cols < pass.size.cols; at.cols += pass.chunk.cols) {
        launch.size = {lesser(pass.chunk.batches, pass.size.batches - at.batches),
                       lesser(pass.chunk.rows, pass.size.rows - at.rows),
                       lesser(pass.chunk.cols, pass.size.cols - at.cols)};
        for (launch.first_slice = 0; launch.first_slice < pass.slices; launch.first_slice += pass.chunk_slices) {
          launch.slices = lesser(pass.chunk_slices, pass.slices - launch.first_slice);
          if (!(ragged ? issue_ragged(launch) : issue(launch))) return;
        }
        if (pass.selection.k && !for_each_selection(pass, launch, device, visit)) return;
      }
    }
  }
}

int64_t count_launches(const Pass& pass) {
  const int64_t selections = pass.selection.k ? count_selections(pass) : 0;
  if (pass.kernel == Kernel::select_nearest) return selections;
  const int64_t whole_rows = pass.size.rows / pass.chunk.rows, last_rows = pass.size.rows % pass.chunk.rows;
  const auto launches_for = [&](int64_t rows) -> int64_t {
    return is_ragged(pass) ? ceil_div(blocks_in(pass, {1, rows, pass.size.cols}), pass.most_blocks) : rows > 0;
  };
  const Extent chunks = chunks_of(pass);
  return selections + (pass.product.features ? count_preparations(pass) : 0) +
         chunks.batches * chunks.cols * (whole_rows * launches_for(pass.chunk.rows) + launches_for(last_rows)) *
             (pass.slices == 1 ? 1 : 2 * ceil_div(pass.slices, pass.chunk_slices));
}

}  // namespace cdist::plan
