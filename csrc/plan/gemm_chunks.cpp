#include "plan/gemm_chunks.h"

#include "plan/selection.h"

namespace cdist::plan {
namespace {

// Places the operands of one chunk at the end of the workspace.
void place_operands(Pass& pass) {
  Gemm& gemm = *pass.gemm();
  const Format format = gemm.format;
  const auto take = [&](int64_t bytes_per_batch) { return pass.workspace.take(pass.chunk.batches * bytes_per_batch); };
  gemm.centres = take((gemm.prepared ? 0 : gemm.pivots ? kPivots : 1) * gemm.features * pass.element_bytes);
  if (gemm.pivots && !gemm.prepared) {
    gemm.pivots->squares = take(kPivots * kPivots * sizeof(double));
    gemm.pivots->close_pairs = take(sizeof(int));
  }
  const auto place_rows = [&](PackedOperand& side, int64_t packed_bytes) {
    side.stats = take(side.slots * row_stats_bytes(format));
    side.cells = take(gemm.pivots ? side.slots : 0);
    side.packed_tiles = take(packed_bytes);
  };
  gemm.x.slots = round_up(pass.chunk.rows, kGemmTile);

  if (auto* backward = std::get_if<GradientGemm>(&pass.config)) {
    const int64_t steps = min(pass.chunk_splits * pass.split_length, pass.k_size);
    const int64_t items = pass.chunk_splits * gemm.x.slots;
    gemm.y.slots = steps * step_rows(format);
    place_rows(gemm.y, steps * ceil_div(gemm.features, pass.tile.cols) * step_bytes(format, backward->subtiles));
    backward->flag_masks = take(items * mask_pitch(pass.split_length) * sizeof(uint32_t));
    backward->first_flagged = take(items * sizeof(int));
    return;
  }
  const int64_t cols = round_up(pass.chunk.cols, kGemmTile);
  gemm.y.slots = gemm.prepared ? 0 : cols;
  gemm.tile_steps = tile_steps(format, gemm.features, gemm.pivots.has_value());
  for (PackedOperand* side : {&gemm.x, &gemm.y}) place_rows(*side, side->slots * gemm.tile_steps * kPackedRowBytes);
  const auto place_flags = [&](GuardedGemm& guarded) {
    guarded.flag_counts = take(gemm.x.slots / kWarpRows * (cols / kGemmTile) * sizeof(uint16_t));
    guarded.flag_masks = take(gemm.x.slots * cols / 8);
  };
  if (auto* distances = std::get_if<DistanceGemm>(&pass.config)) place_flags(*distances);
  if (auto* sums = std::get_if<RowSumsGemm>(&pass.config)) {
    place_flags(*sums);
    sums->tile_sums = take(gemm.x.slots * (gemm.y.slots / kGemmTile) * sums->channels * pass.element_bytes);
  }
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

}  // namespace

bool choose_gemm_chunks(Pass& pass, int64_t reserved, const Device& device, const Limits& limits) {
  // A chunk of row sums holds whole splits.
  const auto* sums = std::get_if<RowSumsGemm>(&pass.config);
  const int64_t col_granule = kGemmTile * (sums ? sums->split_tiles : 1);
  const auto fits = [&](int64_t room) {
    // Check in floating point first, since the size of a far too large chunk could overflow an integer.
    const double slots =
        double(pass.chunk.rows) +
        (is_forward(pass) ? double(pass.chunk.cols) : double(pass.chunk_splits) * double(pass.split_length));
    if (double(pass.chunk.batches) * slots * double(pass.gemm()->features) > 0x1p40) return false;
    if (pass.selection && (pass.chunk.cols > pass.selection->max_cols ||
                           double(pass.chunk.batches * pass.chunk.rows) * double(pass.chunk.cols) > 0x1p34))
      return false;
    if (sums && double(pass.chunk.batches * pass.chunk.rows) * double(pass.chunk.cols) > 0x1p40) return false;
    if (!is_forward(pass) && double(pass.chunk.count()) * double(pass.chunk_splits) > 0x1p30) return false;
    place_partials(pass);
    pass.workspace.bytes += reserved;
    place_operands(pass);
    if (pass.selection) place_selection(pass, device, limits);
    bool in_time = pass.workspace.bytes <= room;
    if (!in_time) return false;
    // No later launch takes longer than those of the first chunk.
    const Kernel last = pass.splits > 1    ? Kernel::reduce_sums
                        : pass.selection   ? pass.kernel()
                        : sums             ? Kernel::recompute_row_sums
                        : is_forward(pass) ? Kernel::recompute_distances
                                           : Kernel::recompute_gradient;
    for_each_launch(pass, device, [&](const Launch& launch) {
      in_time = launch.worst_ms <= limits.launch_ms && launch.grid_x <= kMaxGridX / kGemmTile;
      return in_time && launch.kernel != last;
    });
    return in_time;
  };
  const auto take_y = [&](int64_t count) {
    pass.chunk.cols = is_forward(pass) ? min(count * col_granule, pass.size.cols) : pass.size.cols;
    pass.chunk_splits = is_forward(pass) ? 1 : count;
  };
  const auto take_rows = [&](int64_t tiles) { pass.chunk.rows = min(tiles * kGemmTile, pass.size.rows); };
  const int64_t all_y = is_forward(pass) ? ceil_div(pass.size.cols, col_granule) : pass.splits;
  const int64_t all_rows = ceil_div(pass.size.rows, kGemmTile), room = limits.workspace_bytes;

  pass.chunk = {1, 0, 0};
  // The splits of a gradient were chosen to fill the device in one launch.
  const bool is_one_chunk =
      !is_forward(pass) && max(all_y, all_rows) <= kMaxGridYZ && (take_y(all_y), take_rows(all_rows), fits(room));
  take_rows(1);
  int64_t y_room = all_rows > 1 && !is_one_chunk ? (room + reserved) / 2 : room;
  // The group bounds grow with rows times columns, so if y must be chunked anyway, a search does better with more rows.
  // The pivot tables come on top of its share, since most searches leave them empty. A long list is the exception,
  // since each chunk of columns makes it refine more of them.
  if (pass.selection && !pass.selection->is_long && all_rows > 1 && !(take_y(all_y), fits(y_room))) {
    const Gemm& gemm = *pass.gemm();
    const auto steps = [&](bool has_pivots) { return tile_steps(gemm.format, gemm.features, has_pivots); };
    y_room = min(y_room, reserved + (room - reserved) / 8 / steps(false) * steps(gemm.pivots.has_value()));
  }
  const int64_t y =
      largest(min(all_y, kMaxGridYZ), [&](int64_t count) { return take_y(count), fits(count > 1 ? y_room : room); });
  if (y == 0) return false;
  const int64_t rows = largest(min(all_rows, kMaxGridYZ), [&](int64_t tiles) { return take_rows(tiles), fits(room); });
  // Any room that the rows leave goes to the columns.
  if (pass.selection && y < all_y && rows == all_rows)
    largest(min(all_y, kMaxGridYZ), [&](int64_t count) { return take_y(count), fits(room); });
  if (y == all_y && rows == all_rows && pass.size.batches > 1) {
    largest(min(pass.size.batches, kMaxGridYZ), [&](int64_t count) { return pass.chunk.batches = count, fits(room); });
  }
  return true;
}

}  // namespace cdist::plan
