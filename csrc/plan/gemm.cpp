#include "plan/gemm.h"

#include <algorithm>
#include <cmath>

#include "core/switches.h"
#include "plan/gemm_chunks.h"
#include "plan/gemm_launches.h"
#include "plan/gemm_shapes.h"
#include "plan/packed_rows.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMinFeatures = 17, kMaxFeatures = 32768;
// The fp16 and fp64 formats sum entirely in the MMA accumulators, so their error bounds hold only up to these K.
constexpr int64_t kMaxFp16Features = 2048, kMaxFp64Features = 4096;
constexpr int64_t kMaxFp16Pairs = 32768, kMaxFp64Pairs = 2048;
constexpr int64_t kMaxShortFeatures = 512;
// The share of pairs that ordinary data leaves to be recomputed even with pivots.
constexpr double kUsualFlaggedShare = 0.004;
constexpr int kPivotPairs = kPivots * (kPivots - 1) / 2;

bool is_applicable(const Problem& problem, const Device& device, bool is_search = false) {
  const int64_t maximum = problem.real == Dtype::float64 ? kMaxFp64Features : kMaxFeatures;
  const MetricTraits& traits = traits_of(problem);
  return problem.allow_mm && (is_search ? traits.has_gemm_bounds : traits.is_euclidean) &&
         problem.features >= kMinFeatures && problem.features <= maximum && arch_of(device).fp16_rate > 0;
}

Guards guards_for(Format format, const Problem& problem, const Device& device) {
  if (switches.unguarded) return {-1, -1, -1, 0};
  if (format == Format::fp16x3) return arch_of(device).fp16x3_guards;
  if (format == Format::fp16) return kHopperGuards;
  const double guard = (1.25 * double(problem.features) + 256) * 0x1p-53 / 1e-12;
  return {guard, guard, guard, 0.3};
}

double pairs_per_sm(const Problem& problem, const Device& device) {
  return double(problem.batch.count) * double(problem.rows) * double(problem.cols) / device.num_sms;
}

// The time of one launch of assign_rows, for so many rows in each batch.
double assign_rows_ns(const Gemm& gemm, int64_t batches, int64_t rows, const Device& device) {
  const double blocks = double(batches) * double(ceil_div(rows, kAssignedRows));
  return std::ceil(blocks / device.num_sms) * assign_ns(gemm, device);
}

// Gives the GEMM pivots, and returns the time that they are expected to add on ordinary data. `pivots_ns` is
// their cost if all batches use them.
double plan_pivots(Gemm& gemm, const Problem& problem, int64_t batches, double pivots_ns, double close_share,
                   const Device& device) {
  const Rates rates(device, problem.real);
  const double features = double(problem.features), pairs = pairs_per_sm(problem, device);
  // Scattered accesses to the matrix cost each recomputed pair as much as 192 features do.
  const double recompute_ns = pairs * (features + 192) * size_of(problem.real) * 1.5 * rates.cache_ns;
  const double compare_ns =
      double(batches) * kPivotPairs * (features + 256) * 8 * rates.instruction_ns / device.num_sms;
  if (switches.pivots == false) return 0;

  // The sample is small, so the threshold stays well below the share at which tiles fall back.
  const double share = min(pivots_ns / recompute_ns + kUsualFlaggedShare, 0.6 / kMaxRecomputedShare);
  gemm.pivots = Pivots{close_share, switches.pivots ? 0 : int(std::ceil(share * kPivotPairs))};
  return compare_ns + 0.7 * (pivots_ns + kUsualFlaggedShare * recompute_ns);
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

Candidate finished(Candidate candidate, int64_t reserved, const Device& device, const Limits& limits) {
  Pass& pass = candidate.pass;
  pass.max_blocks = kMaxGridX * kMaxGridYZ;
  if (std::isinf(candidate.expected_ns) || !choose_gemm_chunks(pass, reserved, device, limits)) return {pass, INFINITY};

  // A small workspace costs time: its chunks may not fill the device, and it repeats operand packing.
  const Extent chunks = chunks_of(pass);
  const double groups = double(ceil_div(pass.splits, pass.chunk_splits)), launches = double(chunks.count()) * groups;
  const double blocks = double(pass.chunk.batches * ceil_div(pass.chunk.rows, pass.tile.rows) *
                               ceil_div(pass.chunk.cols, pass.tile.cols) * pass.chunk_splits);
  const double idle = launches > 1 ? max(1.0, device.num_sms / blocks) : 1;
  const double y_rounds = double(chunks.cols) * groups, y_repeats = y_rounds > 1 ? double(chunks.rows) : 1;
  const double slots = double(is_forward(pass) ? pass.size.rows : 0) +
                       (pass.gemm()->prepared ? 0 : double(pass.gemm()->y.slots) * y_rounds * y_repeats);
  const double bytes = 3 * double(pass.size.batches) * slots * double(pass.gemm()->features) * pass.element_bytes;
  // The launches for pivots and flagged pairs are short, and mostly hidden behind the GEMM.
  const double other_launches = pass.selection ? 4 : 4.5 + launches / 2;
  const double time = candidate.expected_ns * idle + bytes / device.bytes_per_ns + kAllocationNs +
                      (other_launches + launches) * kLaunchNs + (pass.selection ? selection_ns(pass, device) : 0);
  return {pass, switches.prefers_gemm ? 0 : time};
}

// The setup that distance_gemm and group_min_gemm share.
Pass tile_gemm_pass(const Config& config, Format format, const Problem& problem, const Device& device) {
  Pass pass = gemm_pass(config, format, problem);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, kGemmTile, kGemmTile};
  pass.k_size = problem.features;
  constexpr int kBarrierBytes = 256;
  const int other_bytes = kGemmTile * (row_stats_bytes(format) + 4) + kBarrierBytes + kPackedTileAlignment;
  // A second block hides the first's epilogue. In fp16x3 it slows the mainloop, so it pays only for short rows.
  const bool is_short = pass.kernel() == Kernel::distance_gemm && problem.features <= kMaxShortFeatures;
  const bool may_share = format == Format::fp16 || (format == Format::fp16x3 && is_short);
  pass.blocks_per_sm = may_share && stages_within(device, 2, kDistanceStageBytes, other_bytes) >= 3 ? 2 : 1;
  pass.gemm()->stages = stages_within(device, pass.blocks_per_sm, kDistanceStageBytes, other_bytes);
  pass.shared_bytes = pass.gemm()->stages * kDistanceStageBytes + kPackedTileAlignment;
  if (pass.kernel() == Kernel::distance_gemm) {
    pass.shared_bytes = max(pass.shared_bytes, result_bytes(format) + kPackedTileAlignment);
    if (stages_within(device, pass.blocks_per_sm, result_bytes(format), other_bytes) == 0) pass.gemm()->stages = 0;
  }
  pass.tile_flags = Slot{};
  return pass;
}

BlockTime tile_gemm_time(Format format, double read_ns, double epilogue_ns, const Device& device) {
  const double stage = max(stage_ns(format, device), kDistanceStageBytes * read_ns);
  return {epilogue_ns + stage / 2, stage / packed_row_features(format)};
}

Candidate with_flags(const Pass& pass, const Device& device, const Limits& limits) {
  const double bytes = double(pass.size.batches) * double(ceil_div(pass.size.rows, kGemmTile));
  if (bytes > double(limits.workspace_bytes) / 4) return {{}, INFINITY};
  return finished(with_best_splits(pass, device, limits, false), round_up(int64_t(bytes), kWorkspaceAlignment), device,
                  limits);
}

Candidate slowed_by(double extra_ns, Candidate candidate) {
  if (!switches.prefers_gemm) candidate.expected_ns += extra_ns;
  return candidate;
}

Format tile_format(const Problem& problem, bool allows_fp16) {
  if (problem.real == Dtype::float64) return Format::fp64;
  return allows_fp16 && problem.features <= kMaxFp16Features ? Format::fp16 : Format::fp16x3;
}

}  // namespace

bool gemm_may_beat(const Candidate& direct) {
  return switches.prefers_gemm || direct.expected_ns > kAllocationNs + 5 * kLaunchNs;
}

Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits) {
  const Problem& problem = task.problem;
  if (!is_applicable(problem, device)) return {{}, INFINITY};
  const Format format = tile_format(problem, problem.distances.dtype == Dtype::bfloat16 && !problem.metric.squared);
  const Guards guards = guards_for(format, problem, device);
  Pass pass = tile_gemm_pass(DistanceGemm{}, format, problem, device);
  auto& gemm = std::get<DistanceGemm>(pass.config);
  if (gemm.stages < 2) return {{}, INFINITY};
  gemm.guard = guards.centre;
  gemm.guard_with_pivots = problem.metric.squared ? guards.pivots_if_squared : guards.pivots;
  gemm.max_recomputed = max_recomputed_pairs(gemm, device, limits);

  const Rates rates(device, problem.real);
  const double entries = double(pass.tile.count());
  const double epilogue_ns =
      entries * max(size_of(problem.distances.dtype) * rates.memory_ns, 30 * rates.instruction_ns);
  const auto tables_ns = [&](double read_ns) {
    return table_steps(pass.element_bytes) *
           max(kDistanceStageBytes * read_ns,
               8 * entries * Rates(device, Dtype::float32).instruction_ns + 2 * entries * rates.instruction_ns);
  };
  const int64_t batches = problem.batch.count;
  const double pivots_ns = assign_rows_ns(gemm, batches, problem.rows, device) +
                           assign_rows_ns(gemm, batches, problem.cols, device) +
                           pairs_per_sm(problem, device) * tables_ns(rates.cache_ns) / entries;
  const double extra_ns = plan_pivots(gemm, problem, batches, pivots_ns, gemm.guard, device);
  pass.typical = {tile_gemm_time(format, 0.8 * rates.cache_ns, epilogue_ns, device), {2 * kMemoryLatencyNs, 0}};
  if (problem.same_points) pass.typical.busy.per_k *= problem.rows > 16 * kGemmTile ? 0.55 : 1;
  pass.worst = with_margin({tile_gemm_time(format, rates.memory_ns, epilogue_ns + tables_ns(rates.memory_ns), device),
                            {3 * kMemoryLatencyNs, 0}});
  return slowed_by(extra_ns, with_flags(pass, device, limits));
}

// The GEMM only rules columns out, so a search can use the least precise format whatever the result's dtype.
std::optional<Format> search_format(const Problem& problem, const Device& device) {
  if (!is_applicable(problem, device, true)) return std::nullopt;
  return tile_format(problem, true);
}

Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  if (!search_format(problem, device)) return {{}, INFINITY};
  const Format format = *search_format(problem, device);
  GroupMinGemm config{};
  if (search.packed_y) config.prepared = packed_rows_of(problem, device);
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
  pass.selection = selection_for(search, group, BoundSource::gemm, device, limits);
  const double epilogue_ns = double(pass.tile.count()) * (8 * rates.instruction_ns + bound_ns / 2 / group);
  pass.typical = {tile_gemm_time(format, 0.8 * rates.cache_ns, epilogue_ns, device), {2 * kMemoryLatencyNs, 0}};
  pass.worst = with_margin({tile_gemm_time(format, rates.memory_ns, epilogue_ns, device), {3 * kMemoryLatencyNs, 0}});
  return with_flags(pass, device, limits);
}

Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits) {
  const Problem& problem = vjp.problem;
  // The kernel holds the byte offsets within a step in an int.
  const int64_t longest_stride =
      std::max({problem.grad_output.row_stride, problem.grad_output.col_stride, problem.distances.row_stride,
                problem.distances.col_stride, problem.x.row_stride, problem.y.row_stride});
  const bool readable = problem.distances.data && !problem.grad_output.condensed_rows &&
                        vjp.summed * problem.cols > 0 && longest_stride < (int64_t{1} << 24);
  if (!is_applicable(problem, device) || !readable) return {{}, INFINITY};
  const bool uses_fp16 = problem.grad_output.dtype == Dtype::bfloat16;
  const Format format = problem.real == Dtype::float64 ? Format::fp64 : uses_fp16 ? Format::fp16 : Format::fp16x3;
  const int step = step_rows(format);
  const int windows_bytes = kGemmWarps * (window_bytes(step, size_of(problem.grad_output.dtype)) +
                                          window_bytes(step, size_of(problem.distances.dtype)));
  const auto stage_bytes = [&](int subtiles) { return kStepPadding + step_bytes(format, subtiles); };
  const auto stages_for = [&](int subtiles, int window_stages) {
    return stages_within(device, 1, stage_bytes(subtiles), kPackedTileAlignment + window_stages * windows_bytes);
  };
  // Every tile of features computes the weights again, so tiles are as wide as shared memory allows.
  const int widest = stages_for(max_subtiles(format), 2) >= 2 ? max_subtiles(format) : 2;
  const int64_t all_subtiles = ceil_div(problem.features, kSubtileFeatures);
  const int64_t feature_tiles = ceil_div(all_subtiles, widest);
  const int subtiles = int(ceil_div(all_subtiles, feature_tiles));
  if (stages_for(subtiles, 0) < 2) return {{}, INFINITY};

  Pass pass = gemm_pass(GradientGemm{}, format, problem);
  auto& gemm = std::get<GradientGemm>(pass.config);
  gemm.guard = guards_for(format, problem, device).gradient;
  gemm.subtiles = subtiles;
  gemm.window_stages = stages_for(subtiles, 2) >= 2 ? 2 : stages_for(subtiles, 1) >= 2;
  gemm.launch_ms = limits.launch_ms;
  pass.keeps_partials = vjp.gradient.dtype != problem.real;
  pass.size = {vjp.kept, problem.rows, problem.features};
  pass.tile = {1, kGemmTile, subtiles * kSubtileFeatures};
  pass.k_size = vjp.summed * ceil_div(problem.cols, step);

  constexpr int kMaxStagedBytes = 100 * 1024;  // leaves the rest to the L1 cache
  gemm.stages = std::min({stages_for(subtiles, gemm.window_stages), kMaxStagedBytes / stage_bytes(subtiles), 5});
  pass.shared_bytes = gemm.stages * stage_bytes(subtiles) + gemm.window_stages * windows_bytes;
  pass.reduce_worst = reduce_time(device, 4);
  const int64_t bytes_per_step = feature_tiles * step_bytes(format, subtiles) + kGemmTile * sizeof(uint32_t) + 288;
  const int64_t max_steps = max_recomputed_steps(gemm, device, limits);
  pass.max_split_length = std::clamp<int64_t>(limits.workspace_bytes / 3 / bytes_per_step, 1, max_steps);
  if (format != Format::fp16x3)
    pass.max_split_length = min(pass.max_split_length, (format == Format::fp64 ? kMaxFp64Pairs : kMaxFp16Pairs) / step);

  const Rates rates(device, problem.real);
  const double pairs = double(kGemmTile) * step, entries = double(pass.tile.count());
  const double pair_bytes = size_of(problem.grad_output.dtype) + size_of(problem.distances.dtype);
  const double weights_ns = pairs * (format == Format::fp64 ? 30 : 50) * rates.instruction_ns;
  const double mma_ns = stage_ns(format, device) * subtiles / (format == Format::fp16 ? 4 : 2);
  const BlockTime typical{3 * entries * pass.element_bytes * rates.memory_ns,
                          max(mma_ns + weights_ns, 1.2 * pairs * pair_bytes * rates.memory_ns / double(feature_tiles))};
  pass.typical = {typical, {6 * kMemoryLatencyNs, 0}};
  // At worst, each pair's grad_output and distance lie in sectors of their own.
  pass.worst = with_margin({{typical.fixed, typical.per_k + weights_ns + pairs * 2 * kSectorBytes * rates.memory_ns},
                            {20 * kMemoryLatencyNs, 3 * kMemoryLatencyNs}});
  const double entries_per_sm = double(vjp.kept) * double(problem.rows) * double(problem.features) / device.num_sms;
  const double pivots_ns = 0.6 * assign_rows_ns(gemm, vjp.kept, pass.k_size * step, device) +
                           pairs_per_sm(problem, device) * 1.2 * pair_bytes * rates.memory_ns +
                           entries_per_sm * kPivots * 6 * rates.instruction_ns;
  // This guard compares a distance with one row's length, where that of the close pairs takes both.
  const double extra_ns = plan_pivots(gemm, problem, vjp.kept, pivots_ns, gemm.guard / 2, device);
  Candidate candidate = with_best_splits(pass, device, limits);
  group_splits(candidate.pass, problem, max_steps, device);
  return slowed_by(extra_ns, finished(candidate, 0, device, limits));
}

}  // namespace cdist::plan
