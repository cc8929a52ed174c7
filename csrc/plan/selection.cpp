#include "plan/selection.h"

#include <algorithm>
#include <cmath>

#include "plan/long_lists.h"
#include "plan/selection_costs.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMinSplitLength = 4096;  // columns

int select_blocks_per_sm(const Device& device) {
  return resident_blocks(device, kSelectSharedBytes, kSelectBlocksPerSm);
}

Cost block_cost(Price fixed, Price per_col) {
  return {{kSelectWarps * fixed.busy, kSelectWarps * per_col.busy}, {fixed.waiting, per_col.waiting}};
}

Price insertion(int64_t k, const Device& device) { return instructions(24 + 14 * double(ceil_div(k, kWarp)), device); }

Price bound_read(const Problem& problem, const Device& device) {
  return Price{size_of(problem.real) * Rates(device, problem.real).memory_ns, kMemoryLatencyNs / kBuckets};
}

// The cost of merging the lists of the splits, if every entry is inserted.
Cost merge_cost(int64_t k, const Device& device) {
  const Price entry = insertion(k, device) + Price{kSectorBytes * Rates(device, Dtype::float32).memory_ns, 0} +
                      Price{0, kMemoryLatencyNs / kWarp};
  return with_margin(block_cost(Price{0, kMemoryLatencyNs} * double(k + 2), entry * double(k)));
}

int64_t blocks_for(Extent box) { return ceil_div(box.batches * box.rows, kSelectWarps); }

int64_t rows_of(const Search& search) { return search.problem.batch.count * search.problem.rows; }

// The most columns that one launch can select from within the time limit, if each row is cut into `splits` parts.
int64_t max_cols_in_time(const Search& search, const Cost& worst, int64_t splits, const Device& device,
                         const Limits& limits) {
  const int64_t blocks = ceil_div(rows_of(search), kSelectWarps) * splits;
  return longest_in_time(worst, select_blocks_per_sm(device), blocks, device, limits) / kBuckets * kBuckets * splits;
}

// How many warps share a row, when there are too few rows to fill the device.
int64_t best_splits(const Search& search, const Cost& worst, const Device& device, const Limits& limits) {
  const int64_t rows = rows_of(search), cols = search.problem.cols, blocks = ceil_div(rows, kSelectWarps);
  if (2 * rows > rows_in_wave(device)) return 1;
  const int64_t most = std::max<int64_t>(
      std::min({rows_in_wave(device) / (blocks * kSelectWarps),
                limits.workspace_bytes / 8 / (rows * search.k * kListEntryBytes),
                longest_in_time(merge_cost(search.k, device), select_blocks_per_sm(device), blocks, device, limits)}),
      1);
  const int64_t splits = std::clamp<int64_t>(cols / kMinSplitLength, 1, most);
  const int64_t in_time = max_cols_in_time(search, worst, splits, device, limits);
  if (splits == 1 || in_time <= 0 || in_time >= cols) return splits;

  // Wide rows need shorter splits to keep the time limit. Further splits run at once, and further chunks in turn.
  // Twice as many as needed leaves room for the splits to slow each other down.
  const int64_t more = min(2 * ceil_div(cols, in_time / splits), most);
  return max_cols_in_time(search, worst, more, device, limits) > in_time ? more : splits;
}

}  // namespace

int64_t rows_in_wave(const Device& device) {
  return int64_t{device.num_sms} * select_blocks_per_sm(device) * kSelectWarps;
}

int best_group(const Search& search, double bound_ns, int minimum, int maximum, const Device& device) {
  const Price price = typical_refine(search.problem, device);
  const double col_ns = price.busy + price.waiting / (select_blocks_per_sm(device) * kSelectWarps);
  const double best = std::sqrt(double(search.problem.cols) * bound_ns / (double(search.k) * col_ns));
  int group = minimum;
  while (group < maximum && group * 1.4 < best) group *= 2;
  return group;
}

Selection selection_for(const Search& search, int group, BoundSource source, const Device& device,
                        const Limits& limits) {
  if (search.k > kMaxShortList) return long_selection_for(search, group, source, device, limits);
  const Problem& problem = search.problem;
  const double k = double(search.k);
  Selection selection{int(search.k), group, source};
  const bool has_budget = source == BoundSource::gemm;
  const Price bound = bound_read(problem, device) * (1.0 / group), insert = insertion(search.k, device);
  const Price start = instructions(150 + 15 * k, device) + Price{0, 4 * kMemoryLatencyNs};
  const Price usual = selection.refines() ? typical_refine(problem, device) : Price{};
  const double refined = has_budget ? 1.7 : 1.2;  // groups for each neighbour, of which loose bounds leave more
  selection.typical = block_cost(start + insert * (2 * k) + usual * max<double>(refined * k * group, kWarp),
                                 {1.2 * bound.busy, bound.waiting / 2});

  // In the worst case every column is refined, and is nearer than all earlier ones.
  const double inserted = group >= kWarp ? min(k / kWarp, 1.0) : 1;
  const Price col =
      insert * inserted + (selection.refines() ? worst_refine(problem, device) : Price{0, kMemoryLatencyNs / kWarp});
  selection.budget = has_budget ? gemm_budget(search.k) : 0;
  selection.worst = with_margin(
      has_budget ? block_cost(start + col * double(selection.budget * group), bound * 2 + col * (1.0 / kBudgetShare))
                 : block_cost(start, bound * 2 + col));

  // Each split finds its own k neighbours, so splitting pays off only when those take little refining.
  if (group == 1) selection.splits = best_splits(search, selection.worst, device, limits);
  selection.max_cols = min(max_cols_in_time(search, selection.worst, selection.splits, device, limits), kMaxInLaunch);
  return selection;
}

void place_selection(Pass& pass, const Device& device, const Limits& limits) {
  Selection& selection = *pass.selection;
  const int64_t rows = pass.chunk.batches * pass.chunk.rows;
  // The GEMM writes bounds for whole tiles, and rows start on a sector boundary.
  const int64_t cols = pass.gemm() ? round_up(pass.chunk.cols, kGemmTile) : pass.chunk.cols;
  selection.pitch = round_up(ceil_div(cols, selection.group), kSectorBytes / 4) << selection.has_two_bounds();
  selection.bounds = pass.workspace.take(rows * selection.pitch * pass.element_bytes);
  if (selection.is_long) return place_long_lists(pass, device, limits);
  selection.split_cols = round_up(ceil_div(pass.chunk.cols, selection.splits), kBuckets);
  if (selection.splits > 1)
    selection.lists = pass.workspace.take(rows * selection.splits * selection.k * kListEntryBytes);
  selection.max_blocks =
      most_in_time(selection.worst, select_blocks_per_sm(device), selection.split_cols, device, limits);
}

int64_t max_refined(const Selection& selection) {
  return selection.budget ? selection.budget + selection.split_cols / selection.group / kBudgetShare : kMaxInLaunch;
}

int64_t worst_row_cycles(const Launch& launch, const Device& device) {
  const int64_t waves = ceil_div(launch.grid_x * launch.grid_y, int64_t{device.num_sms} * select_blocks_per_sm(device));
  return int64_t(launch.worst_ms / kSafetyFactor / double(waves) * kNsPerMs * device.clock_ghz);
}

double selection_ns(const Pass& pass, const Device& device) {
  const Selection& selection = *pass.selection;
  const Extent chunks = chunks_of(pass);
  // Columns in later chunks must beat the current lists, and few do.
  const double share = (1 + std::log(double(chunks.cols))) / double(chunks.cols);
  Cost cost = selection.typical;
  cost.busy.fixed *= share;
  const double chunk_ms = selection.is_long
                              ? long_selection_ms(pass, share, device)
                              : worst_ms(cost, select_blocks_per_sm(device), blocks_for(pass.chunk) * selection.splits,
                                         selection.split_cols, device);
  const double rows_share =
      double(pass.size.batches) * double(pass.size.rows) / double(pass.chunk.batches * pass.chunk.rows);
  // merge_lists waits for about two loads for each slot.
  const double merge_ns = !selection.is_long && selection.splits > 1 ? 2 * selection.k * kMemoryLatencyNs : 0;
  const double launches_ns = double(count_selections(pass)) * kLaunchNs / 2 + merge_ns;
  return double(selection.rounds) * (rows_share * double(chunks.cols) * chunk_ms * kNsPerMs + launches_ns);
}

double refine_all_ns(const Search& search, const Device& device) {
  const Problem& problem = search.problem;
  const double rows = double(problem.batch.count) * double(problem.rows),
               waves = std::ceil(rows / double(rows_in_wave(device)));
  const Price row = typical_refine(problem, device) * (std::ceil(double(problem.cols) / kWarp) * kWarp);
  return rows * row.busy / device.num_sms + waves * row.waiting;
}

bool for_each_selection(const Pass& pass, const Launch& finished, const Device& device,
                        const std::function<bool(const Launch&)>& visit) {
  const Selection& selection = *pass.selection;
  if (selection.is_long) return for_each_long_selection(pass, finished, device, visit);
  const int64_t blocks = blocks_for(finished.size);
  Launch launch = finished;
  launch.first_split = 0;
  launch.splits = selection.splits;
  launch.split_length = selection.split_cols;
  launch.threads = kSelectWarps * kWarp;
  launch.lanes = kWarp;
  launch.items_down = int(launch.size.rows);
  launch.items_across = 1;
  launch.grid_z = 1;
  const auto issue = [&](Kernel kernel, int64_t first, int64_t end, int64_t splits, const Cost& cost, int64_t length) {
    launch.kernel = kernel;
    launch.first_block = first;
    launch.end_block = end;
    launch.grid_x = end - first;
    launch.grid_y = splits;
    launch.worst_ms = worst_ms(cost, select_blocks_per_sm(device), launch.grid_x * splits, length, device);
    return visit(launch);
  };
  for (int64_t first = 0; first < blocks; first += selection.max_blocks) {
    if (!issue(Kernel::select_nearest, first, min(first + selection.max_blocks, blocks), selection.splits,
               selection.worst, selection.split_cols))
      return false;
  }
  return selection.splits == 1 ||
         issue(Kernel::merge_lists, 0, blocks, 1, merge_cost(selection.k, device), selection.splits);
}

int64_t count_selections(const Pass& pass) {
  const Selection& selection = *pass.selection;
  // Along both the batches and the rows, all chunks are full-sized except possibly the last.
  int64_t count = 0;
  for (const bool last_batches : {false, true}) {
    for (const bool last_rows : {false, true}) {
      const Extent box{last_batches ? pass.size.batches % pass.chunk.batches : pass.chunk.batches,
                       last_rows ? pass.size.rows % pass.chunk.rows : pass.chunk.rows, 0};
      if (box.batches == 0 || box.rows == 0) continue;
      const int64_t launches = selection.is_long
                                   ? count_long_selections(pass, box.batches * box.rows)
                                   : ceil_div(blocks_for(box), selection.max_blocks) + (selection.splits > 1);
      count += (last_batches ? 1 : pass.size.batches / pass.chunk.batches) *
               (last_rows ? 1 : pass.size.rows / pass.chunk.rows) * launches;
    }
  }
  return count * chunks_of(pass).cols;
}

}  // namespace cdist::plan
