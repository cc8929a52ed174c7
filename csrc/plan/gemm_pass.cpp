#include "plan/gemm_pass.h"

#include <cmath>

#include "core/switches.h"
#include "plan/gemm_chunks.h"
#include "plan/gemm_launches.h"
#include "plan/selection.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMinFeatures = 17, kMaxFeatures = 32768;
// The fp16 and fp64 formats sum entirely in the MMA accumulators, so their error bounds hold only up to these K.
constexpr int64_t kMaxFp16Features = 2048, kMaxFp64Features = 4096;
constexpr int64_t kMaxShortFeatures = 512;
// The share of pairs that ordinary data leaves to be recomputed even with pivots.
constexpr double kUsualFlaggedShare = 0.004;
constexpr int kPivotPairs = kPivots * (kPivots - 1) / 2;

}  // namespace

bool is_applicable(const Problem& problem, const Device& device, bool is_search) {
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

double assign_rows_ns(const Gemm& gemm, int64_t batches, int64_t rows, const Device& device) {
  const double blocks = double(batches) * double(ceil_div(rows, kAssignedRows));
  return std::ceil(blocks / device.num_sms) * assign_ns(gemm, device);
}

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

int stages_within(const Device& device, int blocks_per_sm, int stage_bytes, int other_bytes) {
  const int room = device.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytes;
  return min((room - other_bytes) / stage_bytes, +kMaxStages);
}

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

Pass tile_gemm_pass(const Config& config, Format format, const Problem& problem, const Device& device) {
  Pass pass = gemm_pass(config, format, problem);
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, kGemmTile, kGemmTile};
  pass.k_size = problem.features;
  const auto* sums = std::get_if<RowSumsGemm>(&config);
  const int staged_bytes = sums ? kGemmTile * sums->staged_values * pass.element_bytes : 0;
  constexpr int kBarrierAndProfileBytes = 384;
  // The padding that aligns the stages follows the static arrays. A search has its columns after the stages instead.
  const int column_bytes = tile_column_bytes(format);
  const int other_bytes =
      pass.kernel() == Kernel::group_min_gemm
          ? kPackedTileAlignment + column_bytes
          : staged_bytes + int(round_up(column_bytes + kBarrierAndProfileBytes, kPackedTileAlignment));
  // A second block hides the first's epilogue. In fp16x3 it slows the mainloop, so it pays only for short rows.
  const bool is_short = (sums || pass.kernel() == Kernel::distance_gemm) && problem.features <= kMaxShortFeatures;
  const bool may_share = format == Format::fp16 || (format == Format::fp16x3 && is_short);
  pass.blocks_per_sm = may_share && stages_within(device, 2, kDistanceStageBytes, other_bytes) >= 3 ? 2 : 1;
  pass.gemm()->stages = stages_within(device, pass.blocks_per_sm, kDistanceStageBytes, other_bytes);
  pass.shared_bytes = pass.gemm()->stages * kDistanceStageBytes + staged_bytes;
  if (pass.kernel() == Kernel::distance_gemm) {
    pass.shared_bytes = max(pass.shared_bytes, result_bytes(format));
    if (stages_within(device, pass.blocks_per_sm, result_bytes(format), other_bytes) == 0) pass.gemm()->stages = 0;
  }
  if (!sums) pass.tile_flags = Slot{};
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

}  // namespace cdist::plan
