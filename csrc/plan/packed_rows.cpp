#include "plan/packed_rows.h"

#include "plan/gemm.h"

namespace cdist::plan {

std::optional<PackedRows> packed_rows_of(const Problem& problem, const Device& device) {
  // Fewer rows are packed in no more time than the launch takes.
  constexpr int64_t kMinRows = 1024;
  // Only a packed row that is smaller than its source is worth keeping.
  if (search_format(problem, device) != Format::fp16 || problem.y.is_half() || problem.cols < kMinRows)
    return std::nullopt;
  const int64_t slots = round_up(problem.cols, kGemmTile);
  WorkspaceLayout layout;
  PackedRows rows{};
  rows.centre = layout.take(problem.features * sizeof(float));
  rows.stats = layout.take(slots * row_stats_bytes(Format::fp16));
  rows.packed_tiles =
      layout.take(slots * ceil_div(problem.features, packed_row_features(Format::fp16)) * kPackedRowBytes);
  rows.bytes = layout.bytes;
  return rows;
}

Plan pack_rows(const Search& search, const Device& device, const Limits& limits) {
  constexpr int64_t kMaxChunkCols = 1 << 24;
  const Problem& problem = search.problem;
  Plan plan(device);
  plan.tasks.push_back({problem, 1, 1, {}});
  plan.job = search;
  PackRows config{};
  config.format = Format::fp16;
  config.features = problem.features;
  config.tile_steps = int(ceil_div(problem.features, packed_row_features(Format::fp16)));
  config.prepared = packed_rows_of(problem, device).value();
  Pass pass(config);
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
