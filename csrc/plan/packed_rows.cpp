#include "plan/packed_rows.h"

#include "core/switches.h"
#include "plan/gemm_pass.h"

namespace cdist::plan {

std::optional<PackedRows> packed_rows_of(const Problem& problem, PackedFor use, const Device& device) {
  // Fewer rows are packed in no more time than the launch takes.
  constexpr int64_t kMinRows = 1024;
  const bool is_search = use == PackedFor::search;
  if (!is_applicable(problem, device, is_search) || problem.y.is_half() || problem.cols < kMinRows) return std::nullopt;
  PackedRows rows{};
  rows.format = tile_format(problem, is_search);
  // An Index lives long, so it keeps only packed rows that are smaller than their source.
  if (is_search && rows.format != Format::fp16) return std::nullopt;

  const int element_bytes = real_bytes(rows.format);
  const int64_t slots = round_up(problem.cols, kGemmTile);
  WorkspaceLayout layout;
  if (!is_search) {
    // The rows are assigned only once, so fewer close pairs repay the pivots than in a single call.
    constexpr int kMinClosePairs = 16;
    const int min_close_pairs = !switches.pivots ? kMinClosePairs : *switches.pivots ? 0 : kPivots * kPivots;
    rows.pivots = Pivots{guards_for(rows.format, problem, device).centre, min_close_pairs,
                         layout.take(kPivots * kPivots * sizeof(double)), layout.take(sizeof(int))};
    rows.cells = layout.take(slots);
  }
  rows.centres = layout.take((rows.pivots ? kPivots : 1) * problem.features * element_bytes);
  rows.stats = layout.take(slots * row_stats_bytes(rows.format));
  rows.packed_tiles = layout.take(slots * tile_steps(rows.format, problem.features, !is_search) * kPackedRowBytes);
  rows.bytes = layout.bytes;
  return rows;
}

Plan pack_rows(const Problem& problem, PackedFor use, const Device& device, const Limits& limits) {
  constexpr int64_t kMaxChunkCols = 1 << 24;
  Plan plan(device);
  plan.tasks.push_back({problem, 1, 1, {}});
  if (use == PackedFor::search) plan.job = Search{problem, 0, false, nullptr, nullptr};
  const PackedRows rows = packed_rows_of(problem, use, device).value();
  Pass pass = gemm_pass(PackRows{}, rows.format, problem);
  pass.gemm()->prepared = rows;
  pass.gemm()->pivots = rows.pivots;
  pass.gemm()->tile_steps = tile_steps(rows.format, problem.features, rows.pivots.has_value());
  pass.size = {1, 1, problem.cols};
  pass.tile = {1, 1, kGemmTile};
  pass.max_blocks = kMaxInLaunch;
  pass.chunk = {1, 1, min(problem.cols, kMaxChunkCols)};
  const auto is_in_time = [&] {
    bool in_time = true;
    for_each_launch(pass, device, [&](const Launch& launch) {
      in_time = launch.worst_ms <= limits.launch_ms;
      return launch.kernel != Kernel::pack_y;
    });
    return in_time;
  };
  while (pass.chunk.cols > kGemmTile && !is_in_time()) pass.chunk.cols = round_up(pass.chunk.cols / 2, kGemmTile);
  schedule(pass, plan, limits);
  return plan;
}

}  // namespace cdist::plan
