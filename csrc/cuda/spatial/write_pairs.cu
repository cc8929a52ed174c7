// Sorts each row's keys of a radius search, and replaces them with its pairs. sorted_segments.cuh says what a block
// owns.
//
// write_pairs does all of that for a row of one segment. Earlier launches of sort_pairs sort the longer rows.
#include "cuda/spatial/pair_distance.cuh"
#include "cuda/spatial/sorted_segments.cuh"

namespace cdist::cuda {
namespace {

constexpr int kBlocksPerSm = 4;

// Merges pairs of a row's runs of `sorted` keys, at the given positions.
__device__ __forceinline__ void merge_runs(const SegmentedPairs& pairs, Range row, Range positions, int64_t sorted) {
  const int64_t* const keys = keys_after(pairs, sorted);
  for (int64_t position = positions.begin + threadIdx.x; position < positions.end; position += kFlatThreads) {
    const int64_t begin = start_of_run(row.begin, position, 2 * sorted), middle = min(begin + sorted, row.end);
    const Range other = position < middle ? Range{middle, min(middle + sorted, row.end)} : Range{begin, middle};
    const int64_t key = keys[position];
    const int64_t lower =
        other.size() > 0 && keys[other.begin] < key ? last_at_most(keys + other.begin, other.size(), key) + 1 : 0;
    keys_after(pairs, 2 * sorted)[position - (position < middle ? 0 : sorted) + lower] = key;
  }
}

// Makes longer sorted runs from those of `sorted` keys, which is 1 at first.
__global__ void __launch_bounds__(kFlatThreads, kBlocksPerSm)
    sort_pairs(const SegmentedPairs pairs, int64_t first, int64_t sorted) {
  __shared__ SortedSegments segments;
  const int64_t shortest = max<int64_t>(sorted, pairs.segment_keys) + 1;
  if (pairs.totals->longest_row < shortest) return;
  const TileEnds& ends = TileEnds::find(pairs, first + int64_t{blockIdx.x} * pairs.segment_keys);
  if (ends.is_empty()) return;
  const Range rows[2] = {pairs.stored(ends.rows[0]), pairs.stored(ends.rows[1])};
  if (sorted > 1) {
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      if (rows[end].size() >= shortest && (end == 0 || ends.rows[0] != ends.rows[1]))
        merge_runs(pairs, rows[end], intersection(rows[end], {ends.positions[0], ends.positions[1]}), sorted);
    }
  } else if (max(rows[0].size(), rows[1].size()) >= shortest) {
    const Range own = segments.sort(pairs, ends, false);
    for (int place = threadIdx.x; place < own.size(); place += kFlatThreads)
      pairs.keys()[own.begin + place] = segments.keys[place];
  }
}

// Y is the type in which the rows of y are stored.
template <class Metric, class Y = typename Metric::Real>
__global__ void __launch_bounds__(kFlatThreads, kBlocksPerSm)
    write_pairs(const Metric metric, const SegmentedPairs pairs, const Clouds clouds, Form form, int64_t features,
                int64_t first) {
  using T = typename Metric::Real;
  __shared__ SortedSegments segments;
  first += int64_t{blockIdx.x} * pairs.segment_keys;
  const int64_t end = min(first + pairs.segment_keys, pairs.capacity);
  for (int64_t position = max(first, pairs.totals->pairs) + threadIdx.x; position < end; position += kFlatThreads)
    pairs.write_spare<T>(position, features);
  const TileEnds& ends = TileEnds::find(pairs, first);
  if (ends.is_empty()) return;

  const Range own = segments.sort(pairs, ends, true);
#pragma unroll 1
  for (int place = threadIdx.x; place < own.size(); place += kFlatThreads) {
    const int64_t position = own.begin + place, row = segments.rows[place], key = segments.keys[place];
    if (Metric::kIsEuclidean && std::is_same_v<Y, T> && pairs.lattices) {
      const Lattice& lattice = pairs.lattices[clouds.of_row(row)];
      const Lattice::Wrapped point = lattice.wrap(PairList::point_of<T>(pairs.x, row, features));
      pairs.write_periodic<T>(position, row, point, key, lattice, features);
      continue;
    }
    const int64_t col = pairs.valid_col(key);
    const T distance = pair_distance(metric, stored_row<T>(pairs.x, row), stored_row<Y>(pairs.y, col), features);
    pairs.write_in_form(form, position, row, col, distance);
  }
}

SegmentedPairs pairs_of(const Job& job) { return {std::get<Traversal>(job.plan.job).pairs, job.pass.tile.cols}; }

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SortPairs& config) {
  start(sort_pairs, job, 0, pairs_of(job), job.launch.origin.cols, config.sorted);
}

template <>
void launch_kernel(const Job& job, const plan::WritePairs&) {
  const Traversal& traversal = std::get<Traversal>(job.plan.job);
  with_metric(traversal, [&](auto metric) {
    using Metric = decltype(metric);
    auto kernel = write_pairs<Metric>;
    if constexpr (!Metric::kIsDouble) {
      if (traversal.pairs.y.is_half()) kernel = write_pairs<Metric, HalfBits>;
    }
    start(kernel, job, 0, metric, pairs_of(job), traversal.x.clouds, traversal.metric.form, traversal.x.features,
          job.launch.origin.cols);
  });
}

}  // namespace cdist::cuda
