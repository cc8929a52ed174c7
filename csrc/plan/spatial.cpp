#include "plan/spatial.h"

#include <algorithm>
#include <cmath>

#include "plan/schedule.h"
#include "plan/spatial_shapes.h"

namespace cdist::plan {
namespace {

// The worst-case work for one item of a pass.
struct ItemWork {
  double instructions, real_instructions;  // on integers, and in the type that the pass computes in
  double sectors;                          // read or written
  double dependent_loads;
};

// A pass in which each block takes `tile` items.
Pass pass_over(const Config& config, int64_t items, int64_t tile, ItemWork work, Dtype real, const Device& device,
               int threads = kFlatThreads) {
  const Rates rates(device, real), integer_rates(device, Dtype::float32);
  Pass pass(config);
  pass.size = {1, 1, items};
  pass.tile = {1, 1, tile};
  pass.threads = threads;
  pass.blocks_per_sm = 2;
  const double arithmetic =
      work.instructions * integer_rates.instruction_ns + work.real_instructions * rates.instruction_ns;
  const double item_ns = max(arithmetic, work.sectors * kSectorBytes * rates.memory_ns);
  const double waiting = work.dependent_loads * kMemoryLatencyNs + work.real_instructions * rates.alone_ns;
  pass.worst = with_margin({{double(tile) * item_ns, 0}, {double(ceil_div(tile, threads)) * waiting, 0}});
  return pass;
}

template <class Job>
Plan plan_of(const Job& job, const Device& device) {
  Plan plan(device);
  plan.job = job;
  return plan;
}

// The dependent loads of a binary search.
double search_steps(int64_t count) { return std::log2(double(count + 1)) + 1; }

// About how many candidates a query meets in a tree over uniform points.
double typical_candidates(int64_t k, int64_t features) {
  return double(k + 2 * kWarp) * std::pow(2.3, double(features));
}

// Other heaps are in global memory, which is far slower.
bool heaps_fit_shared_memory(int64_t slots, int64_t features, Dtype real) {
  return slots <= kMaxShortList &&
         kWalkWarps * walk_shared_bytes(int(slots), features, size_of(real)) <= kDefaultSharedBytes;
}

// The time in ns that an SM takes for one group of queries, if nothing is pruned and every candidate enters a heap.
// Idle launches for all pairs of a large tree would take far longer than its search, so their number has a limit.
double worst_group_ns(const Traversal& job, int resident_warps, const Device& device) {
  // The host does not know the cells. These are the images of a cell that is at least as wide as the radius.
  constexpr double kImages = 27, kImageInstructions = 120;
  const Rates rates(device, job.real), integer_rates(device, Dtype::float32), double_rates(device, Dtype::float64);
  const Work& work = traits_of(job).worst;
  const Clouds &x = job.x.clouds, &y = job.y.clouds;
  const double cols = double(x.offsets ? y.rows : y.pitch * min(ceil_div(kWarp, x.pitch) + 1, x.count));
  const double real = double(job.x.features) * work.accumulate + work.finalize;
  const double integer = 20 + 20 * std::log2(double(job.heap_slots() + 1));
  const double exact = job.pairs.lattices ? kImageInstructions : 0;
  const double busy = kWarp * (real * rates.instruction_ns + integer * integer_rates.instruction_ns +
                               exact * double_rates.instruction_ns);
  const double alone = (real + integer + exact) * rates.alone_ns;
  const double all =
      (cols / double(job.pairs.splits) + kWarp * (job.pairs.splits > 1)) * (job.pairs.lattices ? kImages : 1);
  const double planned = job.y.is_sorted() ? max(0x1p18, 64 * typical_candidates(job.k, job.x.features)) : all;
  // Wide rows also wait for their loads at each step, and spare launches cost little beside brute force.
  const double margin = job.y.is_sorted() ? 1 : 2 * kSafetyFactor;
  return margin * min(all, planned) * max(busy, alone / resident_warps);
}

}  // namespace

// Times are in ns, fitted to uniform points. Those are the worst case for a tree.
bool prefers_tree(const SearchShape& shape, const Device& device) {
  const double rows = double(shape.rows), cols = double(shape.cols), batches = double(shape.batches);
  const double candidates = typical_candidates(shape.k, shape.features);
  if (!shape.is_dense) return cols > 2 * candidates && shape.rows > kWarp;
  if (shape.cols <= 2 * kWarp) return false;  // a walk would visit every leaf anyway

  const Rates rates(device, shape.real), integer_rates(device, Dtype::float32);
  const double k = double(shape.k), sms = device.num_sms;
  const double pair_ns = (double(shape.features) * traits_of(shape).typical.accumulate + 3) * rates.instruction_ns;
  const double all_pairs_ns = batches * rows * (cols * pair_ns + k * 37000 * integer_rates.instruction_ns) / sms;

  const auto build_ns = [&](double count) {
    const double levels = max(std::log2(count / kSubtreeSlots), 0.0);
    return 100000 + levels * (kSplitDigits + 1) * kLaunchNs * 0.6 + count * 17000 * integer_rates.instruction_ns / sms;
  };
  // Sparse queries share fewer of their leaves.
  const double visited = min(candidates * max(cols / rows / 4, 1.0), cols);
  const double heap_instructions = heaps_fit_shared_memory(shape.k, shape.features, shape.real) ? 800 : 9600;
  const double query_ns =
      visited * 5 * pair_ns + k * std::log2(k + 1) * heap_instructions * integer_rates.instruction_ns;
  const double walk_ns = max(batches * rows / sms, 16.0 * kWarp) * query_ns;
  return build_ns(batches * cols) + (shape.has_same_points ? 0 : build_ns(batches * rows)) + walk_ns < all_pairs_ns;
}

Plan set_up_lattices(const LatticeSetup& setup, const Device& device, const Limits& limits) {
  Plan plan = plan_of(setup, device);
  schedule(pass_over(SetUpLattices{}, setup.count, kFlatThreads, {200, 1500, 16, 4}, Dtype::float64, device), plan,
           limits);
  return plan;
}

Plan wrap(const Wrapping& wrapping, const Device& device, const Limits& limits) {
  Plan plan = plan_of(wrapping, device);
  const ItemWork work{400, 100, 10, search_steps(wrapping.clouds.count) + 2};
  schedule(pass_over(WrapPoints{}, wrapping.clouds.rows, kFlatThreads, work, Dtype::float64, device), plan, limits);
  return plan;
}

Plan subtract(const PairVectors& job, const Device& device, const Limits& limits) {
  Plan plan = plan_of(job, device);
  const ItemWork work{200, 40, 10, search_steps(job.clouds.count) + 3};
  schedule(pass_over(SubtractPoints{}, job.count, kFlatThreads, work, Dtype::float64, device), plan, limits);
  return plan;
}

Plan build_tree(const TreeBuild& build, const Device& device, const Limits& limits) {
  Plan plan = plan_of(build, device);
  const Tree& tree = build.tree;
  const int64_t rows = tree.clouds.rows;
  const int root = tree.root_level();
  const double features = double(tree.features),
               cut_loads = tree.clouds.offsets ? search_steps(tree.clouds.count) + 2 : 1;

  BuildArrays arrays{};
  WorkspaceLayout workspace;
  for (int level = root; level > kSubtreeLevel; --level) arrays.split_nodes += tree.nodes_at(level);
  if (arrays.split_nodes > 0) {
    arrays.counts = workspace.take(arrays.split_nodes * sizeof(SplitCounts));
    arrays.keys = workspace.take(rows * sizeof(uint32_t));
    arrays.spare_rows = workspace.take(rows * sizeof(uint32_t));
  }
  const auto add = [&](Pass pass) {
    pass.workspace = workspace;
    schedule(pass, plan, limits);
  };

  SplitNodes split{{}, arrays, root, 0, 0};
  const ItemWork split_work{150, 30 + 4 * features, 2, 3 + (cut_loads + features) / 8};
  for (; split.level > kSubtreeLevel; split.first_node += tree.nodes_at(split.level--)) {
    for (split.stage = 0; split.stage <= kSplitDigits; ++split.stage)
      add(pass_over(split, rows, kSubtreeSlots, split_work, build.real, device));
  }
  const ItemWork subtree_work{3000, 150 + 6 * features, 8 + features, 2 * cut_loads + 3 * features + 15};
  add(pass_over(FinishSubtrees{{}, arrays}, rows, kSubtreeSlots, subtree_work, build.real, device, kSubtreeThreads));
  for (int done = kSubtreeLevel; tree.boxes && done < root; done += kFittedLevels) {
    const int top = min(done + kFittedLevels, root);
    const ItemWork work{200, 10 * features, 2 * features, kFittedLevels * (features + 1)};
    add(pass_over(FitBoxes{{}, done + 1, top}, tree.nodes_at(top) * kFlatThreads, kFlatThreads, work, build.real,
                  device));
  }
  return plan;
}

// A walk that prunes nothing takes long, so few queries would leave most of the device idle.
int64_t column_splits(const Traversal& job, const Device& device) {
  constexpr int64_t kMinSplitCols = 256;
  if (job.y.is_sorted() || job.k > 0 || job.x.clouds.rows == 0) return 1;
  const int64_t warps =
      int64_t{device.num_sms} * kWalkWarps * walk_blocks_per_sm(size_of(job.real), job.pairs.lattices);
  const int64_t cols = job.y.clouds.rows / max<int64_t>(job.y.clouds.count, 1);
  return max<int64_t>(min(warps / ceil_div(job.x.clouds.rows, kWarp), cols / kMinSplitCols), 1);
}

// The warps stay resident, and stop when the SM's clock says that the launch has had its time. The host cannot know
// when they are done, so it issues as many launches as the worst data needs. Those that find no work end at once.
Plan traverse(const Traversal& job, const Device& device, const Limits& limits) {
  constexpr int64_t kHeapSlotBytes = 2 * sizeof(int64_t), kMaxHeapSlots = int64_t{1} << 48;
  Plan plan = plan_of(job, device);
  const int64_t slots = min(job.heap_slots(), kMaxHeapSlots),
                groups = ceil_div(job.x.clouds.rows, kWarp) * job.pairs.splits;
  WalkTree config{};
  const bool has_short_indices = !job.pairs.lattices && job.y.clouds.rows <= kMaxTreeRows;
  config.shares_heaps = has_short_indices && heaps_fit_shared_memory(slots, job.x.features, job.real);
  Pass pass;
  pass.threads = kWalkWarps * kWarp;
  pass.shared_bytes =
      kWalkWarps * walk_shared_bytes(config.shares_heaps ? int(slots) : 0, job.x.features, size_of(job.real));
  pass.blocks_per_sm =
      resident_blocks(device, pass.shared_bytes, walk_blocks_per_sm(size_of(job.real), job.pairs.lattices));

  // Long lists are heaps in the result itself. Other heaps are in the workspace, or are saved there between launches.
  const int64_t heap_bytes = config.shares_heaps || job.collects != Collect::lists ? kWarp * slots * kHeapSlotBytes : 0;
  const int64_t warp_bytes = sizeof(WalkProgress) + kWarp * sizeof(Collector<double>) + heap_bytes;
  const int64_t fitting = (limits.workspace_bytes - 4 * kWorkspaceAlignment) / (kWalkWarps * warp_bytes);
  const int64_t blocks =
      std::clamp<int64_t>(min(fitting, ceil_div(groups, kWalkWarps)), 1, int64_t{device.num_sms} * pass.blocks_per_sm);
  const int64_t warps = blocks * kWalkWarps;
  config.next_group = pass.workspace.take(sizeof(uint64_t));
  config.progress = pass.workspace.take(warps * sizeof(WalkProgress));
  config.collectors = pass.workspace.take(warps * kWarp * sizeof(Collector<double>));
  config.heaps = pass.workspace.take(warps * heap_bytes);

  const int resident_warps = int(ceil_div(blocks, device.num_sms)) * kWalkWarps;
  const double worst_ns =
      double(ceil_div(groups, warps)) * resident_warps * worst_group_ns(job, resident_warps, device);
  const double launch_ns = limits.launch_ms * kNsPerMs / kSafetyFactor;
  config.cycles = int64_t(min(launch_ns * device.clock_ghz, 0x1p62));
  pass.config = config;
  pass.tile = {1, 1, 1};
  pass.size = {int64_t(min(worst_ns / launch_ns, 0x1p40)) + 1, 1, blocks};
  pass.chunk = {1, 1, blocks};
  pass.max_blocks = blocks;
  pass.shared_worst_ms = min(kSafetyFactor * worst_ns / kNsPerMs, limits.launch_ms);
  schedule(pass, plan, limits);
  return plan;
}

Plan sum_counts(const PairList& pairs, const Device& device, const Limits& limits) {
  // A block reads its own rows and a sum for each earlier block, so there are about as many of both.
  constexpr int64_t kMinTile = 8 * kFlatThreads;
  Plan plan = plan_of(pairs, device);
  const int64_t rows = max<int64_t>(pairs.rows, 1), tile = round_up(int64_t(std::sqrt(double(rows))), kMinTile);
  WorkspaceLayout workspace;
  const Slot sums = workspace.take(ceil_div(rows, tile) * sizeof(CountSums));
  for (const bool scans : {false, true}) {
    Pass pass = pass_over(SumCounts{{}, scans, sums}, rows, tile, {150, 0, 1, 2}, Dtype::float32, device);
    pass.workspace = workspace;
    schedule(pass, plan, limits);
  }
  return plan;
}

Plan write_pairs(const Traversal& job, int64_t longest_row, const Device& device, const Limits& limits) {
  Plan plan = plan_of(job, device);
  const int64_t capacity = job.pairs.capacity;
  const double row_loads = search_steps(job.pairs.rows), features = double(job.x.features);
  const Work& work = traits_of(job).worst;
  const bool is_periodic = job.pairs.lattices;
  const ItemWork sort_work{10 * row_loads + 10 * kRankedKeys, 0, 4, row_loads + search_steps(longest_row)};
  const ItemWork write_work{sort_work.instructions + 100,
                            is_periodic ? 200 : features * work.accumulate + work.finalize, 8 + features,
                            2 * row_loads + features / 4 + 4};

  // A block has a tile as long as a segment, and may own up to twice as many pairs.
  int64_t segment = kSegmentKeys;
  const auto pass_of = [&](const Config& config, ItemWork each, Dtype real) {
    Pass pass = pass_over(config, capacity, 2 * segment, each, real, device);
    pass.tile.cols = segment;
    pass.blocks_per_sm = resident_blocks(device, kSegmentSharedBytes, pass.blocks_per_sm);
    return pass;
  };
  const auto writing = [&] { return pass_of(WritePairs{}, write_work, is_periodic ? Dtype::float64 : job.real); };
  while (2 * segment > kFlatThreads && worst_ms(writing().worst, 1, 1, 0, device) > limits.launch_ms) segment /= 2;
  for (int64_t sorted = 1; longest_row > max(sorted, segment); sorted = max(2 * sorted, segment))
    schedule(pass_of(SortPairs{{}, sorted}, sort_work, Dtype::float32), plan, limits);
  schedule(writing(), plan, limits);
  return plan;
}

}  // namespace cdist::plan
