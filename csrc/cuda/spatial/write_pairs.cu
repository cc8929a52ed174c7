// Sorts each row's keys of a radius search, and replaces them with its pairs. A thread owns one entry of the result.
//
// The sort is a merge sort between the two halves of edge_index. A row takes part only in the passes that its length
// needs, so that length tells in which half its keys end up.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"
#include "cuda/spatial/pair_distance.cuh"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;
using plan::kRankedKeys;

constexpr int kWarpBits = 5;

__device__ __forceinline__ int64_t next_run_length(int64_t sorted) { return sorted == 1 ? kRankedKeys : 2 * sorted; }

// Where the keys of a row are, once its runs of `length` keys are sorted.
__device__ __forceinline__ int64_t* keys_after(const PairList& pairs, int64_t length) {
  bool have_moved = false;
  for (int64_t sorted = 1; sorted < length; sorted = next_run_length(sorted)) have_moved = !have_moved;
  return have_moved ? pairs.edge_index : pairs.keys();
}

// The row of a position that is below the number of pairs. The whole warp must call this, with adjacent positions. It
// searches for the first one together, which takes a fifth of the dependent loads of a binary search.
__device__ __forceinline__ int64_t row_of_position(const PairList& pairs, int64_t position) {
  const int lane = threadIdx.x % kWarp;
  const auto offset_of = [&](int64_t row) { return row < pairs.rows ? pairs.offsets[row] : INT64_MAX; };
  int64_t row = 0;
  for (int bits = (63 - __clzll(pairs.rows | 1)) / kWarpBits * kWarpBits; bits >= 0; bits -= kWarpBits) {
    const unsigned reached = __ballot_sync(kAllLanes, offset_of(row + (int64_t{lane} << bits)) <= position - lane);
    row += int64_t{31 - __clz(reached | 1)} << bits;
  }
  const int ahead = int(min<int64_t>(offset_of(row + lane + 1) - (position - lane), kWarp));
  int passed = 0;
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2)
    passed += __shfl_sync(kAllLanes, ahead, passed + step - 1) <= lane ? step : 0;
  // Only empty rows can put more rows than that within a warp's positions.
  return passed < kWarp - 1 ? row + passed : last_at_most(pairs.offsets, pairs.rows, position);
}

// Makes longer sorted runs from those of `sorted` keys. The keys of a row are distinct.
__global__ void __launch_bounds__(kFlatThreads) sort_pairs(const PairList pairs, int64_t first, int64_t sorted) {
  const int64_t position = first + int64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  if (sorted >= pairs.totals->longest_row) return;
  const int64_t own_row = row_of_position(pairs, position);
  if (position >= min(pairs.totals->pairs, pairs.capacity)) return;
  const Range row = pairs.stored(own_row);
  if (sorted >= row.size()) return;
  const int64_t length = next_run_length(sorted), begin = position - ((position - row.begin) & (length - 1));
  const Range run{begin, min(begin + length, row.end)};
  const int64_t* const keys = keys_after(pairs, sorted);
  const int64_t key = keys[position];

  int64_t rank = 0;
  if (sorted == 1) {
    const int64_t* const others = keys + run.begin;
    int lower = 0;
#pragma unroll 8
    for (int n = 0; n < int(run.size()); ++n) lower += others[n] < key;
    rank = lower;
  } else {
    const int64_t middle = min(run.begin + sorted, run.end);
    const Range own = position < middle ? Range{run.begin, middle} : Range{middle, run.end};
    const Range other = position < middle ? Range{middle, run.end} : Range{run.begin, middle};
    rank = position - own.begin;
    if (other.size() > 0 && keys[other.begin] < key) rank += last_at_most(keys + other.begin, other.size(), key) + 1;
  }
  keys_after(pairs, length)[run.begin + rank] = key;
}

template <class Metric>
__global__ void __launch_bounds__(kFlatThreads)
    write_pairs(const Metric metric, const PairList pairs, const Clouds clouds, Form form, int64_t features,
                int64_t first) {
  using T = typename Metric::Real;
  const int64_t position = first + int64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  const int64_t row = row_of_position(pairs, position);
  if (position >= pairs.capacity) return;
  if (position >= pairs.totals->pairs) return pairs.write_spare<T>(position, features);
  const int64_t key = keys_after(pairs, pairs.stored(row).size())[position];
  if constexpr (Metric::kIsEuclidean) {
    if (pairs.lattices) {
      const Lattice& lattice = pairs.lattices[clouds.of_row(row)];
      const Lattice::Wrapped point = lattice.wrap(PairList::point_of<T>(pairs.x, row, features));
      return pairs.write_periodic<T>(position, row, point, key, lattice, features);
    }
  }
  const T* const x = static_cast<const T*>(pairs.x.data) + row * pairs.x.row_stride;
  const T* const y = static_cast<const T*>(pairs.y.data) + pairs.valid_col(key) * pairs.y.row_stride;
  pairs.write_in_form(form, position, row, pairs.valid_col(key), pair_distance(metric, x, y, features));
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SortPairs& config) {
  start(sort_pairs, job, 0, std::get<Traversal>(job.plan.job).pairs, job.launch.origin.cols, config.sorted);
}

template <>
void launch_kernel(const Job& job, const plan::WritePairs&) {
  const Traversal& traversal = std::get<Traversal>(job.plan.job);
  with_metric(traversal, [&](auto metric) {
    start(write_pairs<decltype(metric)>, job, 0, metric, traversal.pairs, traversal.x.clouds, traversal.metric.form,
          traversal.x.features, job.launch.origin.cols);
  });
}

}  // namespace cdist::cuda
