#include "plan/gemm.h"

#include <algorithm>
#include <cmath>

#include "core/switches.h"
#include "plan/gemm_shapes.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMinFeatures = 17, kMaxFeatures = 32768;
// The fp16 and fp64 formats sum entirely in the MMA accumulators, so their error bounds hold only up to these K.
constexpr int64_t kMaxFp16Features = 2048, kMaxFp64Features = 4096;
constexpr int64_t kMaxFp16Pairs = 32768, kMaxFp64Pairs = 2048;
constexpr double kRecomputeLatencyNs = 500;

bool is_forward(const Pass& pass) { return pass.kernel() != Kernel::gradient_gemm; }

bool is_applicable(const Problem& problem, const Device& device) {
  const int64_t maximum = problem.real == Dtype::float64 ? kMaxFp64Features : kMaxFeatures;
  return problem.allow_mm && traits_of(problem).is_euclidean && problem.features >= kMinFeatures &&
         problem.features <= maximum && arch_of(device).fp16_rate > 0;
}

// A pair passes the guard if its squared distance exceeds this fraction of |a|^2 + |b|^2.
double guard_for(Format format, const Problem& problem, const Device& device) {
  if (switches.unguarded) return -1;
  if (format == Format::fp64) return max(0.25, double(problem.features + 128) * 0x1p-53 / 1e-12);
  return format == Format::fp16x3 ? arch_of(device).fp16x3_guard : 0.25;
}

// The number of pipeline stages that fit in shared memory beside `other_bytes`, with this many blocks per SM.
int stages_within(const Device& device, int blocks_per_sm, int stage_bytes, int other_bytes) {
  constexpr int kReservedBytes = 1024;
  const int room = device.shared_bytes_per_sm / blocks_per_sm - kReservedBytes;
  return min((room - other_bytes) / stage_bytes, +kMaxStages);
}

// The time of a block's MMAs for one pipeline stage.
double stage_ns(Format format, const Device& device) {
  const double per_cycle = format == Format::fp64 ? arch_of(device).fp64_rate : arch_of(device).fp16_rate;
  const int k_size = format == Format::fp64 ? 16 : format == Format::fp16x3 ? 96 : 64;
  return double(kGemmTile) * kGemmTile * k_size / (per_cycle * device.clock_ghz);
}

Pass gemm_pass(const Config& config, Format format, const Problem& problem) {
  Pass pass(config);
  pass.threads = kGemmThreads;
  pass.element_bytes = real_bytes(format);
  pass.gemm()->format = format;
  pass.gemm()->features = problem.features;
  return pass;
}

// Places the operands of one chunk at the end of the workspace.
void place_operands(Pass& pass) {
  Gemm& gemm = *pass.gemm();
  const Format format = gemm.format;
  const auto take = [&](int64_t bytes_per_batch) { return pass.workspace.take(pass.chunk.batches * bytes_per_batch); };
  gemm.centres = take(gemm.features * pass.element_bytes);
  gemm.x.slots = round_up(pass.chunk.rows, kGemmTile);
  const int64_t steps = min(pass.chunk_splits * pass.split_length, pass.k_size);
  gemm.y.slots = is_forward(pass) ? round_up(pass.chunk.cols, kGemmTile) : steps * step_rows(format);
  for (PackedOperand* side : {&gemm.x, &gemm.y}) {
    side->stats = take(side->slots * row_stats_bytes(format));
    if (is_forward(pass))
      side->packed_tiles = take(side->slots * ceil_div(gemm.features, packed_row_features(format)) * kPackedRowBytes);
  }
  if (!is_forward(pass))
    gemm.y.packed_tiles = take(steps * ceil_div(gemm.features, tile_features(format)) * kStepBytes);
}

// The largest count in [1, maximum] that fits, or 0. Leaves the pass configured for that count.
template <class Fits>
int64_t largest(int64_t maximum, Fits fits) {
  if (fits(maximum)) return maximum;
  int64_t low = 0;
  for (int64_t high = maximum; high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  if (low > 0) fits(low);
  return low;
}

// Chooses the chunk size: as much of y as fits in half the workspace, and then as many rows of x, and then batches, as
// the limits allow.
bool choose_chunks(Pass& pass, int64_t reserved, const Device& device, const Limits& limits) {
  const auto fits = [&](int64_t room) {
    // Check in floating point first, since the size of a far too large chunk could overflow an integer.
    const double slots =
        double(pass.chunk.rows) +
        (is_forward(pass) ? double(pass.chunk.cols) : double(pass.chunk_splits) * double(pass.split_length));
    if (double(pass.chunk.batches) * slots * double(pass.gemm()->features) > 0x1p40) return false;
    if (pass.selection && (pass.chunk.cols > pass.selection->max_cols ||
                           double(pass.chunk.batches * pass.chunk.rows) * double(pass.chunk.cols) > 0x1p34))
      return false;
    if (pass.splits > 1 && double(pass.chunk.count()) * double(pass.chunk_splits) > 0x1p30) return false;
    place_partials(pass);
    pass.workspace.bytes += reserved;
    place_operands(pass);
    if (pass.selection) place_selection(pass, device, limits);
    bool in_time = pass.workspace.bytes <= room;
    if (!in_time) return false;
    for_each_launch(pass, device, [&](const Launch& launch) {
      in_time = launch.worst_ms <= limits.launch_ms && launch.grid_x <= kMaxGridX / kGemmTile;
      return in_time && launch.kernel != (pass.splits > 1 ? Kernel::reduce_sums : pass.kernel());
    });
    return in_time;
  };
  const auto take_y = [&](int64_t count) {
    pass.chunk.cols = is_forward(pass) ? min(count * kGemmTile, pass.size.cols) : pass.size.cols;
    pass.chunk_splits = is_forward(pass) ? 1 : count;
  };
  const auto take_rows = [&](int64_t tiles) { pass.chunk.rows = min(tiles * kGemmTile, pass.size.rows); };
  const int64_t all_y = is_forward(pass) ? ceil_div(pass.size.cols, kGemmTile) : pass.splits;
  const int64_t all_rows = ceil_div(pass.size.rows, kGemmTile), room = limits.workspace_bytes;

  pass.chunk = {1, 0, 0};
  take_rows(1);
  int64_t y_room = all_rows > 1 ? (room + reserved) / 2 : room;
  // The group bounds grow with rows times columns, so if y must be chunked anyway, a search does better with more rows.
  if (pass.selection && all_rows > 1 && !(take_y(all_y), fits(y_room))) y_room = reserved + (room - reserved) / 8;
  const int64_t y =
      largest(min(all_y, kMaxGridYZ), [&](int64_t count) { return take_y(count), fits(count > 1 ? y_room : room); });
  if (y == 0) return false;
  const int64_t rows = largest(min(all_rows, kMaxGridYZ), [&](int64_t tiles) { return take_rows(tiles), fits(room); });
  if (y == all_y && rows == all_rows && pass.size.batches > 1) {
    largest(min(pass.size.batches, kMaxGridYZ), [&](int64_t count) { return pass.chunk.batches = count, fits(room); });
  }
  return true;
}

Candidate finished(Candidate candidate, int64_t reserved, const Device& device, const Limits& limits) {
  Pass& pass = candidate.pass;
  pass.max_blocks = kMaxGridX * kMaxGridYZ;
  if (std::isinf(candidate.expected_ns) || !choose_chunks(pass, reserved, device, limits)) return {pass, INFINITY};

  // A small workspace costs time: its chunks may not fill the device, and it repeats operand packing.
  const Extent chunks = chunks_of(pass);
  const double groups = double(ceil_div(pass.splits, pass.chunk_splits)), launches = double(chunks.count()) * groups;
  const double blocks = double(pass.chunk.batches * ceil_div(pass.chunk.rows, pass.tile.rows) *
                               ceil_div(pass.chunk.cols, pass.tile.cols) * pass.chunk_splits);
  const double idle = launches > 1 ? max(1.0, device.num_sms / blocks) : 1;
  const double y_rounds = double(chunks.cols) * groups, y_repeats = y_rounds > 1 ? double(chunks.rows) : 1;
  const double slots = double(pass.size.rows) + double(pass.gemm()->y.slots) * y_rounds * y_repeats;
  const double bytes = 3 * double(pass.size.batches) * slots * double(pass.gemm()->features) * pass.element_bytes;
  const double time = candidate.expected_ns * idle + bytes / device.bytes_per_ns + kAllocationNs +
                      (4 + launches) * kLaunchNs + (pass.selection ? selection_ns(pass, device) : 0);
  return {pass, switches.prefers_gemm ? 0 : time};
}

// The setup that distance_gemm and group_min_gemm share.
Pass tile_gemm_pass(const Config& config, Format format, const Problem& problem, const Device& device) {
  Pass pass = gemm_pass(config, format, problem);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, kGemmTile, kGemmTile};
  pass.k_size = problem.features;
  constexpr int kBarrierBytes = 256;
  const int other_bytes = kGemmTile * row_stats_bytes(format) + kBarrierBytes + kPackedTileAlignment;
  pass.blocks_per_sm =
      format == Format::fp16 && stages_within(device, 2, kDistanceStageBytes, other_bytes) >= 3 ? 2 : 1;
  pass.gemm()->stages = stages_within(device, pass.blocks_per_sm, kDistanceStageBytes, other_bytes);
  pass.shared_bytes = pass.gemm()->stages * kDistanceStageBytes + kPackedTileAlignment;
  pass.tile_flags = Slot{};
  return pass;
}

BlockTime tile_gemm_time(Format format, double read_ns, double epilogue_ns, const Device& device) {
  const double stage = max(stage_ns(format, device), kDistanceStageBytes * read_ns);
  return {epilogue_ns + stage / 2, stage / packed_row_features(format)};
}

Candidate with_flags(const Pass& pass, double flags_across, const Device& device, const Limits& limits) {
  const double bytes = double(pass.size.batches) * double(ceil_div(pass.size.rows, kGemmTile)) * flags_across;
  if (bytes > double(limits.workspace_bytes) / 4) return {{}, INFINITY};
  return finished(with_best_splits(pass, device, limits, false), round_up(int64_t(bytes), kWorkspaceAlignment), device,
                  limits);
}

Format tile_format(const Problem& problem, bool allows_fp16) {
  if (problem.real == Dtype::float64) return Format::fp64;
  return allows_fp16 && problem.features <= kMaxFp16Features ? Format::fp16 : Format::fp16x3;
}

}  // namespace

Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits) {
  const Problem& problem = task.problem;
  if (!is_applicable(problem, device)) return {{}, INFINITY};
  const Format format = tile_format(problem, problem.distances.dtype == Dtype::bfloat16 && !problem.metric.squared);
  Pass pass = tile_gemm_pass(DistanceGemm{{}, {}, guard_for(format, problem, device)}, format, problem, device);
  if (pass.gemm()->stages * kDistanceStageBytes < result_bytes(format)) return {{}, INFINITY};

  const Rates rates(device, problem.real);
  const double epilogue_ns =
      double(pass.tile.count()) * max(size_of(problem.distances.dtype) * rates.memory_ns, 30 * rates.instruction_ns);
  const auto cost = [&](double read_ns, double recomputed) {
    BlockTime busy = tile_gemm_time(format, read_ns, epilogue_ns, device);
    busy.per_k += recomputed * kGemmWarps * 2 * pass.element_bytes * read_ns;
    return Cost{
        busy, {2 * kMemoryLatencyNs + recomputed / 4 * kRecomputeLatencyNs, recomputed / 4 * kRecomputeLatencyNs / 64}};
  };
  pass.typical = cost(0.8 * rates.cache_ns, 0);
  if (problem.same_points) pass.typical.busy.per_k *= problem.rows > 16 * kGemmTile ? 0.55 : 1;
  pass.worst = with_margin(cost(rates.memory_ns, kMaxRecomputed));
  return with_flags(pass, double(ceil_div(problem.cols, kGemmTile)), device, limits);
}

Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  if (!is_applicable(problem, device)) return {{}, INFINITY};
  // The GEMM only rules columns out, so a search can use the least precise format whatever the result's dtype.
  const Format format = tile_format(problem, true);
  GroupMinGemm config{};
  if (!switches.unguarded) {
    const double features = double(problem.features);
    config.row_error = format == Format::fp16 ? 0x1.1p-11 : format == Format::fp16x3 ? 0x1p-21 : 0x1p-52;
    config.square_error = format == Format::fp16     ? (features + 32) * 0x1.2p-23
                          : format == Format::fp16x3 ? 0x1p-17
                                                     : (features + 128) * 0x1p-53;
  }
  Pass pass = tile_gemm_pass(config, format, problem, device);
  if (pass.gemm()->stages < 2) return {{}, INFINITY};

  const Rates rates(device, problem.real);
  const double bound_ns = 2.5 * pass.element_bytes * rates.memory_ns;
  const int group = best_group(search, bound_ns, kMinGemmGroup, kMaxGemmGroup, device);
  pass.selection = selection_for(search, group, true, device, limits);
  const double epilogue_ns = double(pass.tile.count()) * (8 * rates.instruction_ns + bound_ns / 2 / group);
  pass.typical = {tile_gemm_time(format, 0.8 * rates.cache_ns, epilogue_ns, device), {2 * kMemoryLatencyNs, 0}};
  pass.worst = with_margin({tile_gemm_time(format, rates.memory_ns, epilogue_ns, device), {3 * kMemoryLatencyNs, 0}});
  return with_flags(pass, 1, device, limits);
}

Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits) {
  const Problem& problem = vjp.problem;
  constexpr int kLastPadding = kGradientStageBytes - kStepBytes;  // the last stage needs no padding
  // The kernel holds the byte offsets within a step in an int.
  const int64_t longest_stride =
      std::max({problem.grad_output.row_stride, problem.grad_output.col_stride, problem.distances.row_stride,
                problem.distances.col_stride, problem.x.row_stride, problem.y.row_stride});
  const bool readable = problem.distances.data && !problem.grad_output.condensed_rows &&
                        vjp.summed * problem.cols > 0 && longest_stride < (int64_t{1} << 24);
  if (!is_applicable(problem, device) || !readable) return {{}, INFINITY};
  const auto other_bytes = [&](Format format, int window_stages) {
    const int windows = window_bytes(step_rows(format), size_of(problem.grad_output.dtype)) +
                        window_bytes(step_rows(format), size_of(problem.distances.dtype));
    return direct_sums_bytes(format) - kLastPadding + window_stages * kGemmWarps * windows;
  };
  const auto stages_for = [&](Format format, int window_stages) {
    return stages_within(device, 1, kGradientStageBytes, other_bytes(format, window_stages));
  };
  const bool uses_fp16 = problem.grad_output.dtype == Dtype::bfloat16 &&
                         problem.features > tile_features(Format::fp16x3) && stages_for(Format::fp16, 1) >= 2;
  const Format format = problem.real == Dtype::float64 ? Format::fp64 : uses_fp16 ? Format::fp16 : Format::fp16x3;
  if (stages_for(format, 0) < 2) return {{}, INFINITY};

  const int window_stages = stages_for(format, 2) >= 2 ? 2 : stages_for(format, 1) >= 2;
  Pass pass = gemm_pass(GradientGemm{{}, {}, guard_for(format, problem, device), window_stages}, format, problem);
  const int step = step_rows(format);
  pass.size = {vjp.kept, problem.rows, problem.features};
  pass.tile = {1, kGemmTile, tile_features(format)};
  pass.k_size = vjp.summed * ceil_div(problem.cols, step);

  pass.gemm()->stages = min(stages_for(format, window_stages), 3);  // leaves the rest to the L1 cache
  pass.shared_bytes = pass.gemm()->stages * kGradientStageBytes + other_bytes(format, window_stages);
  pass.reduce_worst = reduce_time(device, 4);
  const int64_t feature_tiles = ceil_div(problem.features, pass.tile.cols);
  pass.max_split_length = max<int64_t>(limits.workspace_bytes / 3 / (feature_tiles * (kStepBytes + 256)), 1);
  if (format != Format::fp16x3)
    pass.max_split_length = min(pass.max_split_length, (format == Format::fp64 ? kMaxFp64Pairs : kMaxFp16Pairs) / step);

  const Rates rates(device, problem.real);
  const double pairs = double(kGemmTile) * step, entries = double(pass.tile.count());
  const double pair_bytes = size_of(problem.grad_output.dtype) + size_of(problem.distances.dtype);
  const double weights_ns = pairs * (format == Format::fp64 ? 30 : 50) * rates.instruction_ns;
  const BlockTime typical{
      3 * entries * pass.element_bytes * rates.memory_ns,
      max(stage_ns(format, device) + weights_ns, 1.2 * pairs * pair_bytes * rates.memory_ns / double(feature_tiles))};
  pass.typical = {typical, {6 * kMemoryLatencyNs, 0}};
  // In the worst case every pair fails the guard and is recomputed.
  const double direct = pairs * double(pass.tile.cols) * 7 * rates.instruction_ns;
  const double loads_in_turn =
      kWarpRows / 4 * step * double(pass.tile.cols) / (kWarp * kVectorBytes / pass.element_bytes);
  pass.worst = with_margin({{typical.fixed, typical.per_k + max(direct, pairs * 2 * kSectorBytes * rates.memory_ns)},
                            {20 * kMemoryLatencyNs, loads_in_turn * kRecomputeLatencyNs / 3}});
  return finished(with_best_splits(pass, device, limits), 0, device, limits);
}

int packing_launches(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                     Launch (&result)[kMaxPackingLaunches]) {
  constexpr int kWarps = kFlatThreads / kWarp;
  const Format format = pass.gemm()->format;
  const Rates rates(device, Dtype::float64);
  const double features = double(pass.gemm()->features);
  int count = 0;
  // A block reads or writes `numbers` elements, and waits for memory `rounds` times.
  const auto add = [&](Kernel kernel, int64_t grid_x, int64_t grid_y, int threads, double numbers, double rounds) {
    Launch& added = result[count++] = launch;
    added.kernel = kernel;
    added.grid_x = grid_x;
    added.grid_y = grid_y;
    added.end_block = grid_x * grid_y;
    added.threads = threads;
    const double busy = numbers * max(pass.element_bytes * rates.memory_ns, 2 * rates.instruction_ns);
    added.worst_ms = worst_ms(with_margin({{busy, 0}, {rounds * kMemoryLatencyNs, 0}}), 4,
                              added.end_block * added.grid_z, 0, device);
  };
  const auto add_rows = [&](Kernel kernel, int64_t slots) {
    const double portions = features * pass.element_bytes / (kPackVectors * kVectorBytes);
    const int lanes = portions <= 8 ? 8 : portions <= 16 ? 16 : kWarp, rows = kPackThreads / lanes;
    add(kernel, slots / rows, 1, kPackThreads, 3 * rows * (features + 64), 5 + 4 * portions / lanes);
    result[count - 1].lanes = lanes;
  };

  const bool new_batch = !previous || previous->origin.batches != launch.origin.batches;
  if (new_batch)
    add(Kernel::find_centres, ceil_div(pass.gemm()->features, kWarps), 1, kFlatThreads, 8 * kFlatThreads, 4);
  if (new_batch || previous->origin.rows != launch.origin.rows)
    add_rows(Kernel::pack_x, round_up(launch.size.rows, kGemmTile));
  if (new_batch || previous->origin.cols != launch.origin.cols || previous->first_split != launch.first_split) {
    const int64_t steps = min(launch.splits * pass.split_length, pass.k_size - launch.first_split * pass.split_length);
    add_rows(Kernel::pack_y, is_forward(pass) ? round_up(launch.size.cols, kGemmTile) : steps * step_rows(format));
    if (!is_forward(pass)) {
      const int across = tile_features(format);
      add(Kernel::transpose_y, steps, ceil_div(pass.gemm()->features, across), across, 3.0 * across * step_rows(format),
          4);
    }
  }
  return count;
}

int64_t count_packing_launches(const Pass& pass) {
  const Extent chunks = chunks_of(pass);
  const int64_t y_rounds = chunks.cols * ceil_div(pass.splits, pass.chunk_splits);
  return chunks.batches * (1 + chunks.rows + (y_rounds > 1 ? chunks.rows * y_rounds : 1) * (is_forward(pass) ? 1 : 2));
}

}  // namespace cdist::plan
