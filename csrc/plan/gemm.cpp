#include "plan/gemm.h"

#include <algorithm>
#include <cmath>

#include "core/switches.h"
#include "plan/gemm_launches.h"
#include "plan/gemm_pass.h"
#include "plan/packed_rows.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMaxFp16Pairs = 32768, kMaxFp64Pairs = 2048;

// Sets the guards, pivots and costs of a pass of guarded_tile.cuh, and returns the time that pivots are expected to
// add.
double plan_guarded_tiles(Pass& pass, GuardedGemm& gemm, const Problem& problem, double epilogue_ns,
                          double worst_epilogue_ns, const Device& device) {
  const Format format = gemm.format;
  const Guards guards = guards_for(format, problem, device);
  gemm.guard = guards.centre;
  gemm.guard_with_pivots = problem.metric.squared ? guards.pivots_if_squared : guards.pivots;

  const Rates rates(device, problem.real);
  const double entries = double(pass.tile.count());
  const auto tables_ns = [&](double read_ns) {
    return table_steps(pass.element_bytes) *
           max(kDistanceStageBytes * read_ns,
               8 * entries * Rates(device, Dtype::float32).instruction_ns + 2 * entries * rates.instruction_ns);
  };
  const int64_t batches = problem.batch.count;
  const double pivots_ns = assign_rows_ns(gemm, batches, problem.rows, device) +
                           (gemm.prepared ? 0 : assign_rows_ns(gemm, batches, problem.cols, device)) +
                           pairs_per_sm(problem, device) * tables_ns(rates.cache_ns) / entries;
  const double extra_ns = plan_pivots(gemm, problem, batches, pivots_ns, gemm.guard, device);
  if (gemm.prepared) gemm.pivots = gemm.prepared->pivots;
  pass.typical = {tile_gemm_time(format, 0.8 * rates.cache_ns, epilogue_ns, device), {2 * kMemoryLatencyNs, 0}};
  if (problem.same_points) pass.typical.busy.per_k *= problem.rows > 16 * kGemmTile ? 0.55 : 1;
  pass.worst =
      with_margin({tile_gemm_time(format, rates.memory_ns, worst_epilogue_ns + tables_ns(rates.memory_ns), device),
                   {3 * kMemoryLatencyNs, 0}});
  return extra_ns;
}

}  // namespace

bool gemm_may_beat(const Candidate& direct) {
  return switches.prefers_gemm || direct.expected_ns > kAllocationNs + 5 * kLaunchNs;
}

Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits) {
  const Problem& problem = task.problem;
  if (!is_applicable(problem, device)) return {{}, INFINITY};
  const Format format = tile_format(problem, problem.distances.dtype == Dtype::bfloat16 && !problem.metric.squared);
  Pass pass = tile_gemm_pass(DistanceGemm{}, format, problem, device);
  auto& gemm = std::get<DistanceGemm>(pass.config);
  if (gemm.stages < 2) return {{}, INFINITY};
  if (problem.packed_y && problem.batch.count == 1 && format != Format::fp16)
    gemm.prepared = packed_rows_of(problem, PackedFor::distances, device);
  gemm.max_recomputed = max_recomputed_pairs(gemm, device, limits);

  const Rates rates(device, problem.real);
  const double entries = double(pass.tile.count());
  const double epilogue_ns =
      entries * max(size_of(problem.distances.dtype) * rates.memory_ns, 30 * rates.instruction_ns);
  const double extra_ns = plan_guarded_tiles(pass, gemm, problem, epilogue_ns, epilogue_ns, device);
  return slowed_by(extra_ns, with_flags(pass, device, limits));
}

Candidate row_sums_gemm(const RowSumsGemm& config, double term_instructions, const Problem& problem,
                        const Device& device, const Limits& limits) {
  if (!is_applicable(problem, device)) return {{}, INFINITY};
  Pass pass = tile_gemm_pass(config, tile_format(problem, false), problem, device);
  auto& gemm = std::get<RowSumsGemm>(pass.config);
  if (gemm.stages < 2) return {{}, INFINITY};

  const Rates rates(device, problem.real);
  const double entries = double(pass.tile.count());
  const double sums_bytes = 2.0 * kGemmTile * gemm.channels * pass.element_bytes;
  const auto epilogue_ns = [&](double instructions, double bytes) {
    return (entries * (12 + instructions) + kGemmThreads * gemm.setup_instructions) * rates.instruction_ns +
           bytes * rates.memory_ns;
  };
  const double extra_ns = plan_guarded_tiles(
      pass, gemm, problem, epilogue_ns(term_instructions, sums_bytes),
      epilogue_ns(gemm.term_instructions, 2 * sums_bytes + kGemmTile * kSectorBytes + entries / 8), device);
  pass.worst.waiting.fixed += kSafetyFactor * (2 + gemm.staged_values / 4) * kMemoryLatencyNs;
  return slowed_by(extra_ns, finished(with_best_splits(pass, device, limits, false), 0, device, limits));
}

Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits, bool computes_grad_output) {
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
  const int windows_bytes =
      kGemmWarps *
      ((computes_grad_output ? kComputedWindowBytes : window_bytes(step, size_of(problem.grad_output.dtype))) +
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
  if (stages_for(subtiles, computes_grad_output ? 2 : 0) < 2) return {{}, INFINITY};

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
  // With one matrix to read, memory no longer hides the latency of a step, but a second block on the SM does.
  constexpr int kSharingStages = 3;
  if (computes_grad_output && subtiles == 1 &&
      stages_within(device, 2, stage_bytes(1), kPackedTileAlignment + 2 * windows_bytes) >= kSharingStages) {
    pass.blocks_per_sm = 2;
    gemm.stages = kSharingStages;
  }
  pass.shared_bytes = gemm.stages * stage_bytes(subtiles) + gemm.window_stages * windows_bytes;
  pass.reduce_worst = reduce_time(device, 4);
  const int64_t bytes_per_step = feature_tiles * step_bytes(format, subtiles) + kGemmTile * sizeof(uint32_t) + 288;
  const int64_t max_steps = max_recomputed_steps(gemm, device, limits);
  pass.max_split_length = std::clamp<int64_t>(limits.workspace_bytes / 3 / bytes_per_step, 1, max_steps);
  if (format != Format::fp16x3)
    pass.max_split_length = min(pass.max_split_length, (format == Format::fp64 ? kMaxFp64Pairs : kMaxFp16Pairs) / step);

  const Rates rates(device, problem.real);
  const double pairs = double(kGemmTile) * step, entries = double(pass.tile.count());
  const double pair_bytes =
      (computes_grad_output ? 0 : size_of(problem.grad_output.dtype)) + size_of(problem.distances.dtype);
  const double weights_ns = pairs *
                            (format == Format::fp64 ? 30
                             : computes_grad_output ? 60
                                                    : 50) *
                            rates.instruction_ns;
  const double mma_ns = stage_ns(format, device) * subtiles / (format == Format::fp16 ? 4 : 2);
  // A block has too few reads in flight to gain from faster memory than an H100's.
  constexpr double kMaxBytesPerCycle = 13;
  const double read_ns = 1.2 * max(rates.memory_ns, 1 / (kMaxBytesPerCycle * device.clock_ghz));
  const BlockTime typical{3 * entries * pass.element_bytes * rates.memory_ns,
                          max(mma_ns + weights_ns, pairs * pair_bytes * read_ns / double(feature_tiles))};
  pass.typical = {typical, {6 * kMemoryLatencyNs, 0}};
  // At worst, each pair's grad_output and distance lie in sectors of their own.
  pass.worst = with_margin({{typical.fixed, typical.per_k + weights_ns + pairs * 2 * kSectorBytes * rates.memory_ns},
                            {20 * kMemoryLatencyNs, 3 * kMemoryLatencyNs}});
  const double entries_per_sm = double(vjp.kept) * double(problem.rows) * double(problem.features) / device.num_sms;
  const double pivots_ns = 0.6 * assign_rows_ns(gemm, vjp.kept, pass.k_size * step, device) +
                           pairs_per_sm(problem, device) * pair_bytes * read_ns +
                           entries_per_sm * kPivots * 6 * rates.instruction_ns;
  // This guard compares a distance with one row's length, where that of the close pairs takes both.
  const double extra_ns = plan_pivots(gemm, problem, vjp.kept, pivots_ns, gemm.guard / 2, device);
  // A computed grad_output has no other kernel, so its splits shrink until they keep the limits.
  for (;;) {
    Candidate candidate = with_best_splits(pass, device, limits);
    group_splits(candidate.pass, problem, max_steps, device);
    candidate = finished(candidate, 0, device, limits);
    pass.max_split_length = candidate.pass.split_length / 2;
    if (!computes_grad_output || !std::isinf(candidate.expected_ns) || pass.max_split_length == 0)
      return slowed_by(extra_ns, candidate);
  }
}

}  // namespace cdist::plan
