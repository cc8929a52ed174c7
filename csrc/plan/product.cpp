#include "plan/product.h"

#include <cmath>
#include <cstdlib>

#include "plan/product_shapes.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kLeastFeatures = 17, kMostFeatures = 32768;
// Formats whose sums stay in the tensor cores keep their bound only so far.
constexpr int64_t kMostSingleFeatures = 2048, kMostWideFeatures = 4096;
constexpr int64_t kLongestSingleWalk = 32768, kLongestWideWalk = 2048;
constexpr double kDoubtLatencyNs = 500;

bool is_forward(const Pass& pass) { return pass.kernel == Kernel::distance_product; }
Format format_of(const Pass& pass) { return Format(pass.variant); }

bool may_serve(const Problem& problem, const Device& device) {
  const int64_t most = problem.real == Dtype::float64 ? kMostWideFeatures : kMostFeatures;
  return problem.allow_mm && problem.metric.kind == NormKind::euclidean && problem.features >= kLeastFeatures &&
         problem.features <= most && lesser(device.capability, device.compiled_capability) >= 80;
}

// The share of |a|^2 + |b|^2 that a squared distance must exceed to be trusted.
double guard_for(Format format, const Problem& problem, const Device& device) {
  if (product_switches().unguarded) return -1;
  if (format == Format::wide) return greater(0.25, double(problem.features + 128) * 0x1p-53 / 1e-12);
  // Tensor cores before Hopper's keep one bit fewer when they add.
  return format == Format::split && device.capability < 90 ? 0.4375 : 0.25;
}

// As many stages as fit beside `other_bytes`, when `resident` blocks share a multiprocessor.
int stages_within(const Device& device, int resident, int stage_bytes, int other_bytes) {
  constexpr int kReservedBytes = 1024, kSignalBytes = 128;
  const int room = device.shared_bytes_per_multiprocessor / resident - kReservedBytes - kSignalBytes - kImageAlignment;
  return lesser((room - other_bytes) / stage_bytes, +kMostStages);
}

// The products of one stage of a block. Only the data-centre cards multiply float16 into float32 at full rate.
double stage_ns(Format format, const Device& device) {
  const bool data_centre = device.float64_slowdown <= 2,
             hopper = device.capability == 90 && device.compiled_capability >= 90;
  const double per_cycle = format == Format::wide
                               ? (data_centre ? (hopper ? 100 : 50) : 128.0 / device.float64_slowdown)
                               : (hopper        ? 3000
                                  : data_centre ? 600
                                                : 220);
  const int depth = format == Format::wide ? 16 : format == Format::split ? 96 : 64;
  return double(kProductTile) * kProductTile * depth / (per_cycle * device.clock_ghz);
}

Pass product_pass(Kernel kernel, Format format, const Problem& problem, const Device& device) {
  Pass pass{};
  pass.kernel = kernel;
  pass.variant = int(format);
  pass.threads = kProductThreads;
  pass.element_bytes = real_bytes(format);
  pass.product.features = problem.features;
  pass.product.guard = guard_for(format, problem, device);
  return pass;
}

// Places the operands of one chunk after `offset`, and sets the pass's workspace.
void lay_out(Pass& pass, int64_t offset) {
  const Format format = format_of(pass);
  ProductPlan& product = pass.product;
  const auto take = [&](int64_t bytes_per_batch) {
    const int64_t start = round_up(offset, kWorkspaceAlignment);
    offset = start + pass.chunk.batches * bytes_per_batch;
    return start;
  };
  product.centres = take(product.features * pass.element_bytes);
  product.x.slots = round_up(pass.chunk.rows, kProductTile);
  const int64_t steps = lesser(pass.chunk_slices * pass.slice_length, pass.depth);
  product.y.slots = is_forward(pass) ? round_up(pass.chunk.cols, kProductTile) : steps * step_rows(format);
  for (OperandPlace* side : {&product.x, &product.y}) {
    side->facts = take(side->slots * row_facts_bytes(format));
    if (is_forward(pass))
      side->images = take(side->slots * ceil_div(product.features, line_features(format)) * kLineBytes);
  }
  if (!is_forward(pass))
    product.y.images = take(steps * ceil_div(product.features, tile_features(format)) * kStepBytes);
  pass.workspace_bytes = offset;
}

// The largest count in [1, most] that fits, or 0. Leaves the pass set for that count.
template <class Fits>
int64_t largest(int64_t most, Fits fits) {
  if (fits(most)) return most;
  int64_t low = 0;
  for (int64_t high = most; high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  if (low > 0) fits(low);
  return low;
}

// Takes as much of y as half the workspace holds, then as many rows, then batches, as the limits allow.
bool choose_chunks(Pass& pass, int64_t reserved, const Device& device, const Limits& limits) {
  const auto fits = [&](int64_t room) {
    // Checked in floating point first, as a hopeless chunk's size might not fit an integer.
    const double slots =
        double(pass.chunk.rows) +
        (is_forward(pass) ? double(pass.chunk.cols) : double(pass.chunk_slices) * double(pass.slice_length));
    if (double(pass.chunk.batches) * slots * double(pass.product.features) > 0x1p40) return false;
    if (pass.slices > 1 && double(pass.chunk.count()) * double(pass.chunk_slices) > 0x1p30) return false;
    place_parts(pass);
    lay_out(pass, reserved + pass.workspace_bytes);
    bool in_time = pass.workspace_bytes <= room;
    if (!in_time) return false;
    for_each_launch(pass, device, [&](const Launch& launch) {
      in_time = launch.worst_ms <= limits.launch_ms && launch.grid_x <= kMaxGridX / kProductTile;
      return in_time && launch.kernel != (pass.slices > 1 ? Kernel::combine_sums : pass.kernel);
    });
    return in_time;
  };
  const auto take_y = [&](int64_t count) {
    pass.chunk.cols = is_forward(pass) ? lesser(count * kProductTile, pass.size.cols) : pass.size.cols;
    pass.chunk_slices = is_forward(pass) ? 1 : count;
  };
  const auto take_rows = [&](int64_t tiles) { pass.chunk.rows = lesser(tiles * kProductTile, pass.size.rows); };
  const int64_t all_y = is_forward(pass) ? ceil_div(pass.size.cols, kProductTile) : pass.slices;
  const int64_t all_rows = ceil_div(pass.size.rows, kProductTile), room = limits.workspace_bytes;

  pass.chunk = {1, 0, 0};
  take_rows(1);
  const int64_t y_room = all_rows > 1 ? (room + reserved) / 2 : room;
  const int64_t y =
      largest(lesser(all_y, kMaxGridYZ), [&](int64_t count) { return take_y(count), fits(count > 1 ? y_room : room); });
  if (y == 0) return false;
  const int64_t rows =
      largest(lesser(all_rows, kMaxGridYZ), [&](int64_t tiles) { return take_rows(tiles), fits(room); });
  if (y == all_y && rows == all_rows && pass.size.batches > 1) {
    largest(lesser(pass.size.batches, kMaxGridYZ),
            [&](int64_t count) { return pass.chunk.batches = count, fits(room); });
  }
  return true;
}

Candidate finished(Candidate candidate, int64_t reserved, const Device& device, const Limits& limits) {
  Pass& pass = candidate.pass;
  pass.most_blocks = kMaxGridX * kMaxGridYZ;
  if (std::isinf(candidate.expected_ns) || !choose_chunks(pass, reserved, device, limits)) return {pass, INFINITY};

  // Chunks that do not fill the device, and operands prepared again for each, make a small workspace dear.
  const Extent chunks = chunks_of(pass);
  const double groups = double(ceil_div(pass.slices, pass.chunk_slices)), launches = double(chunks.count()) * groups;
  const double blocks = double(pass.chunk.batches * ceil_div(pass.chunk.rows, pass.tile.rows) *
                               ceil_div(pass.chunk.cols, pass.tile.cols) * pass.chunk_slices);
  const double idle = launches > 1 ? greater(1.0, device.multiprocessors / blocks) : 1;
  const double y_rounds = double(chunks.cols) * groups, y_repeats = y_rounds > 1 ? double(chunks.rows) : 1;
  const double slots = double(pass.size.rows) + double(pass.product.y.slots) * y_rounds * y_repeats;
  const double bytes = 3 * double(pass.size.batches) * slots * double(pass.product.features) * pass.element_bytes;
  const double time =
      candidate.expected_ns * idle + bytes / device.bytes_per_ns + kAllocationNs + (4 + launches) * kLaunchNs;
  return {pass, product_switches().preferred ? 0 : time};
}

}  // namespace

ProductSwitches& product_switches() {
  static ProductSwitches switches;
  return switches;
}

Candidate distance_product(const Pull& task, const Device& device, const Limits& limits) {
  const Problem& problem = task.problem;
  if (!may_serve(problem, device)) return {{}, INFINITY};
  const bool coarse =
      problem.distances.dtype == Dtype::bfloat16 && !problem.metric.squared && problem.features <= kMostSingleFeatures;
  const Format format = problem.real == Dtype::float64 ? Format::wide : coarse ? Format::single : Format::split;
  Pass pass = product_pass(Kernel::distance_product, format, problem, device);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, kProductTile, kProductTile};
  pass.depth = problem.features;
  const int facts_bytes = kProductTile * row_facts_bytes(format);
  pass.resident = format == Format::single && stages_within(device, 2, kDistanceStageBytes, facts_bytes) >= 3 ? 2 : 1;
  pass.product.stages = stages_within(device, pass.resident, kDistanceStageBytes, facts_bytes);
  pass.shared_bytes = pass.product.stages * kDistanceStageBytes + kImageAlignment;
  const double flag_bytes = double(problem.batch.count) * double(ceil_div(problem.rows, kProductTile)) *
                            double(ceil_div(problem.cols, kProductTile));
  if (pass.product.stages * kDistanceStageBytes < result_bytes(format) ||
      flag_bytes > double(limits.workspace_bytes) / 4)
    return {{}, INFINITY};
  pass.flags_offset = 0;

  const Rates rates(device, problem.real);
  const double entries = double(kProductTile) * kProductTile, line = line_features(format);
  const auto cost = [&](double read_ns, double repairs) {
    const double stage = greater(stage_ns(format, device), kDistanceStageBytes * read_ns);
    const double ending =
        greater(entries * size_of(problem.distances.dtype) * rates.memory_ns, entries * 30 * rates.instruction_ns);
    const double repair = repairs * kProductWarps * 2 * pass.element_bytes * read_ns;
    return Cost{{ending + stage / 2, stage / line + repair},
                {2 * kMemoryLatencyNs + repairs / 4 * kDoubtLatencyNs, repairs / 4 * kDoubtLatencyNs / 64}};
  };
  pass.typical = cost(0.8 * rates.cache_ns, 0);
  if (problem.same_points) pass.typical.busy.per_depth *= problem.rows > 16 * kProductTile ? 0.55 : 1;
  pass.worst = with_margin(cost(rates.memory_ns, kMostRepairs));
  return finished(with_best_slices(pass, device, limits, false), round_up(int64_t(flag_bytes), kWorkspaceAlignment),
                  device, limits);
}

Candidate gradient_product(const Pull& pull, const Device& device, const Limits& limits) {
  const Problem& problem = pull.problem;
  constexpr int kLastPadding = kGradientStageBytes - kStepBytes;  // the last stage does without
  const auto is_near = [](const PairMatrix& matrix) {
    return greater(std::abs(matrix.row_stride), std::abs(matrix.col_stride)) < (int64_t{1} << 31) / 32;
  };
  const bool readable = problem.distances.data && !problem.upstream.condensed_rows && pull.summed * problem.cols > 0 &&
                        is_near(problem.upstream) && is_near(problem.distances);
  if (!may_serve(problem, device) || !readable) return {{}, INFINITY};
  const auto stages_for = [&](Format format) {
    return stages_within(device, 1, kGradientStageBytes, direct_sums_bytes(format) - kLastPadding);
  };
  const bool coarse = problem.upstream.dtype == Dtype::bfloat16 && problem.features > tile_features(Format::split) &&
                      stages_for(Format::single) >= 2;
  const Format format = problem.real == Dtype::float64 ? Format::wide : coarse ? Format::single : Format::split;
  if (stages_for(format) < 2) return {{}, INFINITY};

  Pass pass = product_pass(Kernel::gradient_product, format, problem, device);
  const int step = step_rows(format);
  pass.size = {pull.kept, problem.rows, problem.features};
  pass.tile = {1, kProductTile, tile_features(format)};
  pass.depth = pull.summed * ceil_div(problem.cols, step);
  pass.product.stages = lesser(stages_for(format), 3);  // the rest is better spent on the L1 cache
  pass.shared_bytes =
      pass.product.stages * kGradientStageBytes + direct_sums_bytes(format) - kLastPadding + kImageAlignment;
  pass.combine_worst = combine_time(device, 4);
  const int64_t feature_tiles = ceil_div(problem.features, pass.tile.cols);
  pass.longest_slice = greater<int64_t>(limits.workspace_bytes / 3 / (feature_tiles * (kStepBytes + 256)), 1);
  if (format != Format::split)
    pass.longest_slice =
        lesser(pass.longest_slice, (format == Format::wide ? kLongestWideWalk : kLongestSingleWalk) / step);

  const Rates rates(device, problem.real);
  const double pairs = double(kProductTile) * step, entries = double(pass.tile.count());
  const double pair_bytes = size_of(problem.upstream.dtype) + size_of(problem.distances.dtype);
  const double weighing = pairs * (format == Format::wide ? 30 : 50) * rates.instruction_ns;
  const BlockTime typical{
      3 * entries * pass.element_bytes * rates.memory_ns,
      greater(stage_ns(format, device) + weighing, 1.2 * pairs * pair_bytes * rates.memory_ns / double(feature_tiles))};
  pass.typical = {typical, {6 * kMemoryLatencyNs, 0}};
  // At worst every pair is in doubt.
  const double direct = pairs * double(pass.tile.cols) * 7 * rates.instruction_ns;
  const double loads_in_turn =
      kWarpRows / 4 * step * double(pass.tile.cols) / (kWarp * kVectorBytes / pass.element_bytes);
  pass.worst =
      with_margin({{typical.fixed, typical.per_depth + greater(direct, pairs * 2 * kSectorBytes * rates.memory_ns)},
                   {20 * kMemoryLatencyNs, loads_in_turn * kDoubtLatencyNs / 3}});
  return finished(with_best_slices(pass, device, limits), 0, device, limits);
}

int preparations(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                 Launch (&result)[kMostPreparations]) {
  constexpr int kWarps = kFlatThreads / kWarp;
  const Format format = format_of(pass);
  const Rates rates(device, Dtype::float64);
  const double features = double(pass.product.features);
  int count = 0;
  // A block reads or writes `numbers` numbers, and waits for memory `rounds` times.
  const auto add = [&](Kernel kernel, int64_t grid_x, int64_t grid_y, int threads, double numbers, double rounds) {
    Launch& added = result[count++] = launch;
    added.kernel = kernel;
    added.grid_x = grid_x;
    added.grid_y = grid_y;
    added.end_block = grid_x * grid_y;
    added.threads = threads;
    const double busy = numbers * greater(pass.element_bytes * rates.memory_ns, 2 * rates.instruction_ns);
    added.worst_ms = worst_ms(with_margin({{busy, 0}, {rounds * kMemoryLatencyNs, 0}}), 4,
                              added.end_block * added.grid_z, 0, device);
  };
  const auto add_rows = [&](Kernel kernel, int64_t slots) {
    add(kernel, slots / kWarps, 1, kFlatThreads, 3 * kWarps * (features + 64), 3 + features / 64);
  };

  const bool new_batch = !previous || previous->origin.batches != launch.origin.batches;
  if (new_batch)
    add(Kernel::find_centres, ceil_div(pass.product.features, kWarps), 1, kFlatThreads, 8 * kFlatThreads, 4);
  if (new_batch || previous->origin.rows != launch.origin.rows)
    add_rows(Kernel::prepare_x, round_up(launch.size.rows, kProductTile));
  if (new_batch || previous->origin.cols != launch.origin.cols || previous->first_slice != launch.first_slice) {
    const int64_t steps =
        lesser(launch.slices * pass.slice_length, pass.depth - launch.first_slice * pass.slice_length);
    add_rows(Kernel::prepare_y,
             is_forward(pass) ? round_up(launch.size.cols, kProductTile) : steps * step_rows(format));
    if (!is_forward(pass)) {
      const int across = tile_features(format);
      add(Kernel::transpose_y, steps, ceil_div(pass.product.features, across), across, 3.0 * across * step_rows(format),
          4);
    }
  }
  return count;
}

int64_t count_preparations(const Pass& pass) {
  const Extent chunks = chunks_of(pass);
  const int64_t y_rounds = chunks.cols * ceil_div(pass.slices, pass.chunk_slices);
  return chunks.batches * (1 + chunks.rows + (y_rounds > 1 ? chunks.rows * y_rounds : 1) * (is_forward(pass) ? 1 : 2));
}

}  // namespace cdist::plan
