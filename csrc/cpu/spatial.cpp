#include "cpu/spatial.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "metrics/metrics.h"

namespace cdist::cpu {

RowSchedule<Traversal> schedule_traversal(const Traversal& job) {
  constexpr double kThreadWork = 1 << 17;
  const Cut slots{job.x.clouds.rows, kLeafSlots};
  const double work = double(slots.length) * double(job.y.clouds.rows + 256) * double(job.x.features + 4);
  int64_t heap_bytes = job.collects == Collect::counts ? job.k : 0;
  if (!multiply_checked(heap_bytes, kLeafSlots * 2 * sizeof(int64_t))) heap_bytes = INT64_MAX / 2;
  const int64_t row_bytes = widened_pitch(job.y.points, job.y.features) * sizeof(float);
  return {{work > kThreadWork, slots.count, 0, 0, kGroupScratchBytes + row_bytes + heap_bytes}, job, slots};
}

RowSchedule<Traversal> schedule_writing(const Traversal& job) {
  constexpr int64_t kThreadWork = 1 << 14;
  const PairList& pairs = job.pairs;
  const Cut rows{pairs.rows, 16};
  const int64_t spare_tasks = ceil_div(max<int64_t>(pairs.capacity - pairs.totals->pairs, 0), kSpareEntriesPerTask);
  const int64_t scratch_bytes = pairs_at_once(job) * widened_pitch(pairs.y, job.y.features) * sizeof(float);
  return {
      {pairs.capacity > kThreadWork / (job.x.features + 1), rows.count + spare_tasks, 0, 0, scratch_bytes}, job, rows};
}

// Times are in nanoseconds for one thread, fitted to uniform points. Those are the worst case for a tree.
bool prefers_tree(const SearchShape& shape) {
  const double rows = double(shape.rows), cols = double(shape.cols), features = double(shape.features);
  const double lanes = max(rows, 8.0);
  const double pair_ns = (0.3 + 0.15 * features * traits_of(shape).cpu_cost) * size_of(shape.real) / 4;
  const double walk_pair_ns = 1.5 * pair_ns;
  const auto build_ns = [&](double count) {
    return 1700 + count * (10 + (10 + 4 * features) * std::log2(1 + count / kLeafSlots));
  };
  // Sparse queries share fewer of their leaves. A radius search is taken to find 32 pairs in each row.
  const double neighbours = min(shape.k > 0 ? double(shape.k) : 32, cols);
  const double visited = min(0.6 * (neighbours + 8 + 8 * min(cols / rows, 16.0)) * std::pow(2.3, features), cols);
  const double tree_ns = build_ns(cols) + (shape.has_same_points ? 0 : build_ns(rows)) + lanes * visited * walk_pair_ns;
  // Without a tree, a radius search passes over all pairs twice.
  if (!shape.is_dense) return tree_ns < 2 * lanes * cols * walk_pair_ns;

  const auto insertions = [&](double among) {
    return rows * neighbours * (1 + std::log(max(among / neighbours, 1.0)));
  };
  const double heap_ns = 10 + 16 * std::log2(neighbours + 1);
  const double list_ns = shape.k <= kMaxVectorList ? 8 + 0.6 * double(shape.k) : heap_ns;
  const double allocations_ns = 2000 / double(shape.batches);
  return allocations_ns + tree_ns + insertions(visited) * list_ns <
         cols * (rows * pair_ns + 2 * features) + insertions(cols) * heap_ns;
}

void set_up_lattices(const LatticeSetup& setup) {
  for (int64_t cloud = 0; cloud < setup.count; ++cloud) setup.run(cloud);
}

void sum_counts(const PairList& pairs) {
  PairTotals totals{0, 0, -1};
  for (int64_t row = 0; row < pairs.rows; ++row) {
    const int64_t count = std::exchange(pairs.offsets[row], totals.pairs);
    totals.pairs += count;
    totals.longest_row = max(totals.longest_row, count);
  }
  for (int64_t cloud = pairs.lattices ? pairs.clouds : 0; cloud-- > 0;) {
    if (pairs.lattices[cloud].fault != CellFault::none) totals.refused_cloud = cloud;
  }
  pairs.set_totals(totals);
}

void sort_keys(int64_t* keys, int64_t count) { std::sort(keys, keys + count); }

}  // namespace cdist::cpu
