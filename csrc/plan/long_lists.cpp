#include "plan/long_lists.h"

#include "plan/selection.h"
#include "plan/selection_costs.h"

namespace cdist::plan {
namespace {

constexpr int64_t kMaxSlots = 1 << 24, kSlotsWithoutColumns = 4096;
constexpr int64_t kMaxSplitBuffers = 64;  // the columns of a split, in buffers
constexpr int64_t kMaxSampledSplits = 64;
constexpr int kMergeBlocksPerSm = 4;

int long_blocks_per_sm(const Device& device) {
  return resident_blocks(device, kLongSelectSharedBytes, kLongSelectBlocksPerSm);
}

int buffer_capacity(const Problem& problem) { return long_buffer_capacity(size_of(problem.real)); }

// A block's bitonic sort of a full buffer. Shared memory moves 128 bytes a cycle.
Price buffer_sort(const Problem& problem, const Device& device) {
  const double capacity = buffer_capacity(problem), levels = std::log2(capacity), stages = levels * (levels + 1) / 2;
  const Price stage = instructions(16 * capacity / 2 / kLongSelectThreads, device);
  return Price{max(kSelectWarps * stage.busy, 2.0 * kLongBufferBytes / 128 / device.clock_ghz), stage.waiting} * stages;
}

// A block's merge of the sorted buffer into a list of `slots` entries.
Price list_merge(const Problem& problem, double slots, const Device& device) {
  const Price searches = instructions(120 * (slots + buffer_capacity(problem)) / kLongSelectThreads, device);
  return {kSelectWarps * searches.busy + slots * 2 * kListEntryBytes * Rates(device, problem.real).memory_ns,
          searches.waiting + std::ceil(slots / kListTile + 1) * kMemoryLatencyNs};
}

// The costs of a block of select_long whose list has `slots` entries, which are the nearest of `cols` columns.
void set_costs(Selection& selection, const Problem& problem, int64_t slots, int64_t cols, const Device& device) {
  const double k = double(slots), group = selection.group, capacity = buffer_capacity(problem);
  const auto cost = [](Price fixed, Price per_col) -> Cost {
    return {{fixed.busy, per_col.busy}, {fixed.waiting, per_col.waiting}};
  };
  const auto of_block = [](Price of_warp) -> Price { return {of_warp.busy, of_warp.waiting / kSelectWarps}; };
  const Price sort = buffer_sort(problem, device), flush = sort + list_merge(problem, k, device);
  const Price scan = Price{size_of(problem.real) * Rates(device, problem.real).memory_ns, 0} +
                     (instructions(400, device) + Price{0, kMemoryLatencyNs}) * (1.0 / kLongScanStep);
  const bool has_two = selection.has_two_bounds();
  const Price bound = scan * ((1 + has_two) / group), append = of_block(instructions(60, device) * (1.0 / kWarp));
  const Price start = sort * 0.25 + Price{0, 4 * kMemoryLatencyNs};

  const Price usual = append + (selection.refines() ? of_block(typical_refine(problem, device)) : Price{});
  // With two bounds, the rest of a group is refined only if it holds a second neighbour.
  const double refined = has_two ? min(1 + k * group * group / 2 / double(cols), group) : group;
  const double flushes = std::ceil(1.3 * k * min(refined, 3.0) / capacity) + has_two;
  selection.typical = cost(start + flush * flushes + usual * (1.3 * k * refined), bound * 1.2);

  // In the worst case every column is refined and is nearer than all earlier ones, and the bounds are read three times.
  const Price read = selection.refines() ? worst_refine(problem, device) : Price{0, kMemoryLatencyNs / kWarp};
  const Price col = append + of_block(read) + flush * (1 / (capacity - kLongSelectThreads));
  const Price fixed = start + sort * 2 + flush * 4;
  selection.worst = with_margin(selection.budget ? cost(fixed + col * (double(selection.budget) * group),
                                                        bound * 3 + col * (1.0 / kBudgetShare + 1 / group))
                                                 : cost(fixed, bound * 3 + col));
}

// A thread of merge_runs takes one entry, and searches the other run for it. K is the number of steps in that search.
Cost merge_cost(double read_ns, double latency_ns, const Device& device) {
  const Rates rates(device, Dtype::float32);
  const double step = max(16 * rates.instruction_ns, read_ns);
  return {{kFlatThreads * (100 * rates.instruction_ns + 2 * kListEntryBytes * rates.memory_ns), kFlatThreads * step},
          {2 * kMemoryLatencyNs, latency_ns}};
}

// Adjacent threads search nearly the same path, so only the last steps miss the L1 cache.
Cost typical_merge(const Device& device) { return merge_cost(0, kMemoryLatencyNs / 8, device); }

Cost worst_merge(const Device& device) {
  return with_margin(merge_cost(2 * kSectorBytes * Rates(device, Dtype::float32).cache_ns, kMemoryLatencyNs, device));
}

int64_t search_steps(const Selection& selection) { return int64_t(std::log2(selection.k)) + 1; }

// All the blocks of one kernel for one chunk.
struct Stage {
  Kernel kernel;
  int64_t runs, span;  // the runs that it reads, and the entries from the start of one to the next
  int64_t row_blocks, length, max_blocks;

  bool selects() const { return kernel == Kernel::sample_splits || kernel == Kernel::select_long; }
};

template <class Visit>
bool for_each_stage(const Selection& selection, Visit visit) {
  const int64_t splits = selection.splits, slots = selection.k;
  const auto select = [&](Kernel kernel, int64_t runs) {
    return runs == 0 ||
           visit(Stage{kernel, runs, selection.split_cols, runs, selection.split_cols, selection.max_blocks});
  };
  if (!select(Kernel::sample_splits, selection.sampled_splits) || !select(Kernel::select_long, splits)) return false;
  if (!selection.run_length) return true;
  const auto merge = [&](Kernel kernel, int64_t runs, int64_t span, int64_t entries) {
    const int64_t steps = kernel == Kernel::merge_runs ? search_steps(selection) : 0;
    return visit(Stage{kernel, runs, span, ceil_div(entries, kFlatThreads), steps, selection.max_merge_blocks});
  };
  int64_t runs = splits, span = selection.run_length;
  for (; runs > 1; runs = ceil_div(runs, 2), span *= 2) {
    if (!merge(Kernel::merge_runs, runs, span, runs * min(span, slots))) return false;
  }
  // The last run is merged with a copy of the lists so far.
  return merge(Kernel::copy_lists, 1, span, slots) && merge(Kernel::merge_runs, 1, span, 2 * slots);
}

int blocks_per_sm_of(const Stage& stage, const Device& device) {
  return stage.selects() ? long_blocks_per_sm(device) : kMergeBlocksPerSm;
}

// Sets the costs for rows of `splits` splits. Each would refine k columns, unless a sample tells it how far to look.
// The last split may be short, so it is never sampled.
void plan_splits(Selection& selection, int64_t splits, const Problem& problem, const Device& device) {
  constexpr int64_t kMinSampledSplits = 4;
  const int64_t sampled = min(splits - 1, kMaxSampledSplits);
  const bool samples = selection.refines() && sampled >= kMinSampledSplits && selection.k <= selection.split_cols;
  selection.sampled_splits = samples ? sampled : 0;
  set_costs(selection, problem, selection.run_length, problem.cols, device);
  if (!samples) return;
  Selection limited = selection;
  set_costs(limited, problem, max<int64_t>(2 * ceil_div(selection.k, sampled), kLongSelectThreads), problem.cols,
            device);
  selection.typical = limited.typical;
}

// Short splits fill the device, and long ones leave less to refine and to merge. None if no split is in time.
std::optional<Selection> run_selection(const Search& search, int group, BoundSource source, int64_t room,
                                       const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  const int blocks_per_sm = long_blocks_per_sm(device);
  Selection selection{int(std::min({search.k, kMaxSlots, room / (4 * kListEntryBytes)})), group, source};
  selection.is_long = true;
  selection.rounds = ceil_div(search.k, selection.k);
  const double rows = double(problem.batch.count) * double(problem.rows);
  std::optional<Selection> best;
  double best_ms = INFINITY;
  for (int64_t buffers = 1; buffers <= kMaxSplitBuffers; buffers *= 2) {
    const int64_t cols = selection.split_cols = buffers * buffer_capacity(problem);
    selection.run_length = min<int64_t>(selection.k, cols);
    if (source == BoundSource::gemm) selection.budget = min(gemm_budget(selection.k), cols / group / 4);
    const int64_t splits = ceil_div(problem.cols, cols);
    plan_splits(selection, splits, problem, device);
    if (cols * size_of(problem.real) > room / 4 ||
        longest_in_time(selection.worst, blocks_per_sm, buffers > 1 ? kMaxInLaunch : 1, device, limits) < cols)
      break;
    const auto blocks = int64_t(min(rows * double(splits), double(kMaxInLaunch)));
    const double ms =
        worst_ms(selection.typical, blocks_per_sm, blocks, cols, device) +
        worst_ms(selection.typical, blocks_per_sm, blocks / splits * selection.sampled_splits, cols, device) +
        worst_ms(typical_merge(device), kMergeBlocksPerSm, 2 * blocks * selection.run_length / kFlatThreads,
                 search_steps(selection), device) +
        std::log2(double(splits)) * kLaunchNs / 2 / kNsPerMs;
    // Unless most of the GEMM's groups hold no neighbour, a split would pass its budget on any data.
    const int64_t ranked_cols = selection.sampled_splits > 0 ? problem.cols : cols;
    const bool helps = source != BoundSource::gemm || (splits > 1 && 3 * int64_t{selection.k} * group <= ranked_cols);
    if (helps && ms < best_ms) best = selection, best_ms = ms;
    if (splits == 1) break;
  }
  return best;
}

// The other half of the workspace is for split-K, or for packed rows.
int64_t room_for_runs(const Limits& limits) {
  return min(limits.workspace_bytes / 2, kMaxInLaunch) - 4 * kWorkspaceAlignment;
}

int64_t run_pitch(const Selection& selection, int64_t cols) {
  return max<int64_t>(ceil_div(cols, selection.split_cols) * selection.run_length, selection.k);
}

// The size of the GEMM's groups. About as many columns of a chunk are then refined with the rest of a group as alone.
int long_group_for(int64_t k, int64_t chunk_cols) {
  const double best = std::sqrt(3 * double(chunk_cols) / double(k));
  int group = kMinGemmGroup;
  while (group < kMaxGemmGroup && 2 * group <= best) group *= 2;
  return group;
}

int64_t longest_chunk(const Selection& selection, int64_t rows, const Device& device, const Limits& limits) {
  const int64_t longest = longest_in_time(selection.worst, long_blocks_per_sm(device), rows, device, limits);
  return selection.rounds > 1 ? 0 : longest / kBuckets * kBuckets;
}

}  // namespace

Selection long_selection_for(const Search& search, int group, BoundSource source, const Device& device,
                             const Limits& limits) {
  const Problem& problem = search.problem;
  Selection selection{int(min(search.k, problem.cols > 0 ? kMaxSlots : kSlotsWithoutColumns)), group, source};
  selection.is_long = true;
  selection.rounds = ceil_div(search.k, selection.k);
  set_costs(selection, problem, selection.k, problem.cols, device);
  selection.max_cols = longest_chunk(selection, problem.batch.count * problem.rows, device, limits);
  return selection;
}

Selection gemm_long_selection(const Search& search, int64_t chunk_cols, const Device& device, const Limits& limits) {
  const Problem& problem = search.problem;
  const int64_t rows = problem.batch.count * problem.rows;
  Selection selection =
      long_selection_for(search, long_group_for(search.k, chunk_cols), BoundSource::gemm, device, limits);
  // A row in a tight cluster may refine many more groups than its list needs, and still beat the direct pass. With wide
  // rows that would not fit the time limit. Shuffled rows need under a fifth of the smallest budget.
  constexpr int64_t kClusterGroups = 512, kClusterShare = 12;
  const int64_t smallest = gemm_budget(3 * selection.k / selection.group);
  selection.budget = max(gemm_budget(selection.k), min(kClusterGroups, chunk_cols / selection.group / kClusterShare));
  for (;; selection.budget = max(selection.budget / 2, smallest)) {
    set_costs(selection, problem, selection.k, chunk_cols, device);
    selection.max_cols = longest_chunk(selection, rows, device, limits);
    if (selection.max_cols >= chunk_cols || selection.budget <= smallest) break;
  }
  // If that is not enough, each launch takes less than a full wave of blocks.
  if (selection.max_cols < chunk_cols)
    selection.max_cols = min(round_up(chunk_cols, kBuckets),
                             longest_chunk(selection, min<int64_t>(rows, device.num_sms), device, limits));
  return selection;
}

std::optional<Selection> gemm_run_selection(const Search& search, const Device& device, const Limits& limits) {
  const int group = long_group_for(search.k, search.problem.cols);
  std::optional<Selection> selection =
      run_selection(search, group, BoundSource::gemm, room_for_runs(limits), device, limits);
  if (!selection || selection->rounds > 1) return std::nullopt;
  selection->max_cols = kMaxInLaunch;
  return selection;
}

Candidate merge_sorted_search(const Search& search, Summation summation, BoundSource source, const Device& device,
                              const Limits& limits) {
  constexpr int64_t kWantedRows = 32;
  const Problem& problem = search.problem;
  const int64_t room = room_for_runs(limits);
  const std::optional<Selection> in_time = run_selection(search, 1, source, room, device, limits);
  if (!in_time) return {{}, INFINITY};
  const Selection& selection = *in_time;
  const auto rows_within_room = [&](int64_t cols) {
    if (cols > room) return int64_t{0};
    return room /
           (round_up(cols, kSectorBytes) * size_of(problem.real) + 2 * kListEntryBytes * run_pitch(selection, cols));
  };
  // Each chunk of rows reads all of y, and each chunk of columns rewrites the lists.
  Problem chunk = problem;
  const auto is_too_wide = [&] {
    return rows_within_room(chunk.cols) < (chunk.cols > 16 * selection.k ? min(problem.rows, kWantedRows) : 1);
  };
  while (chunk.cols > selection.split_cols && is_too_wide())
    chunk.cols = round_up(ceil_div(chunk.cols, 2), selection.split_cols);
  const int64_t rows = rows_within_room(chunk.cols);
  chunk.rows = min(rows, problem.rows);
  chunk.batch.count = std::clamp<int64_t>(rows / problem.rows, 1, problem.batch.count);

  Candidate candidate = direct_distances(chunk, summation, device, limits);
  Pass& pass = candidate.pass;
  choose_boxes(pass, device, {limits.launch_ms, limits.workspace_bytes / 2});
  const double chunks = double(problem.batch.count) * double(problem.rows) * double(problem.cols) / pass.size.count();
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.selection = selection;
  plan_splits(*pass.selection, ceil_div(pass.chunk.cols, selection.split_cols), problem, device);
  place_selection(pass, device, limits);
  candidate.expected_ns = (candidate.expected_ns + kLaunchNs) * chunks * double(selection.rounds);
  candidate.expected_ns += selection_ns(pass, device);
  return candidate;
}

void place_long_lists(Pass& pass, const Device& device, const Limits& limits) {
  Selection& selection = *pass.selection;
  if (selection.run_length) {
    selection.splits = ceil_div(pass.chunk.cols, selection.split_cols);
    selection.run_pitch = run_pitch(selection, pass.chunk.cols);
    selection.lists =
        pass.workspace.take(2 * pass.chunk.batches * pass.chunk.rows * selection.run_pitch * kListEntryBytes);
    selection.max_merge_blocks =
        most_in_time(worst_merge(device), kMergeBlocksPerSm, search_steps(selection), device, limits);
  } else {
    selection.split_cols = pass.chunk.cols;
  }
  selection.max_blocks =
      most_in_time(selection.worst, long_blocks_per_sm(device), selection.split_cols, device, limits);
}

double long_selection_ms(const Pass& pass, double share, const Device& device) {
  const Selection& selection = *pass.selection;
  Cost select = selection.typical;
  if (!selection.run_length) select.busy.fixed *= share, select.waiting.fixed *= share;
  double ms = 0;
  for_each_stage(selection, [&](const Stage& stage) {
    const int blocks_per_sm = int(min<int64_t>(blocks_per_sm_of(stage, device), stage.max_blocks / device.num_sms));
    ms += worst_ms(stage.selects() ? select : typical_merge(device), blocks_per_sm,
                   pass.chunk.batches * pass.chunk.rows * stage.row_blocks, stage.length, device);
    return true;
  });
  return ms;
}

bool for_each_long_selection(const Pass& pass, const Launch& finished, const Device& device,
                             const std::function<bool(const Launch&)>& visit) {
  Launch launch = finished;
  launch.first_split = 0;
  launch.items_down = int(launch.size.rows);
  launch.items_across = 1;
  launch.grid_y = launch.grid_z = 1;
  return for_each_stage(*pass.selection, [&](const Stage& stage) {
    const bool selects = stage.selects();
    launch.kernel = stage.kernel;
    launch.splits = stage.runs;
    launch.split_length = stage.span;
    launch.threads = launch.lanes = selects ? kLongSelectThreads : kFlatThreads;
    const int64_t blocks = launch.size.batches * launch.size.rows * stage.row_blocks;
    for (launch.first_block = 0; launch.first_block < blocks; launch.first_block = launch.end_block) {
      launch.grid_x = min(stage.max_blocks, blocks - launch.first_block);
      launch.end_block = launch.first_block + launch.grid_x;
      launch.worst_ms = worst_ms(selects ? pass.selection->worst : worst_merge(device), blocks_per_sm_of(stage, device),
                                 launch.grid_x, stage.length, device);
      if (!visit(launch)) return false;
    }
    return true;
  });
}

int64_t count_long_selections(const Pass& pass, int64_t rows) {
  int64_t count = 0;
  for_each_stage(*pass.selection, [&](const Stage& stage) {
    count += ceil_div(rows * stage.row_blocks, stage.max_blocks);
    return true;
  });
  return count;
}

}  // namespace cdist::plan
