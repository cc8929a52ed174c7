// The gradient of one side over just the pairs that a search chose.
//
// A thread owns a few features of one row. A row of x walks its own list. A row of y walks its part of the sorted
// slots, if there are such. Or else its warp reads through the indices of all lists, in order, and stops at those that
// name one of its rows. Error: at most 4 roundings of the sum of the terms' sizes.
#include "cuda/arch/memory.cuh"
#include "cuda/backward/cursor.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kSmallFeatures;

template <class T>
struct Pair {
  T grad_output, distance, other[kSmallFeatures];
};

template <class Metric>
__global__ void __launch_bounds__(plan::kFlatThreads, 3)
    gradient_edges(const __grid_constant__ Search search, const Launch launch, const OutputView output,
                   const Metric metric, int row_threads, bool of_y, bool adds) {
  using T = typename Metric::Real;
  constexpr int kInFlight = 4;
  const Problem& problem = search.problem;
  const TilePlace place = TilePlace::of(launch);
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const int lane = threadIdx.x % kWarp, warp_rows = kWarp / row_threads;
  const int64_t top = place.row_tile * (plan::kFlatThreads / row_threads) + threadIdx.x / kWarp * warp_rows;
  if (top >= launch.size.rows) return;
  const int64_t first_row = launch.origin.rows + top, row = first_row + lane / row_threads;
  // A thread's features lie row_threads apart, so that rows are read and written whole at any alignment.
  const int64_t left = place.col_tile * row_threads * kSmallFeatures + lane % row_threads;
  const int64_t feature = launch.origin.cols + left;
  const int reach = row < launch.origin.rows + launch.size.rows
                        ? int(min<int64_t>(launch.size.cols - left, row_threads * kSmallFeatures))
                        : 0;

  const auto load_row = [&](T(&to)[kSmallFeatures], bool is_y, int64_t index) {
    const T* from = is_y ? row_of<T>(problem.y, at.y, index) : row_of<T>(problem.x, at.x, index);
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k)
      to[k] = k * row_threads < reach ? __ldg(from + feature + k * row_threads) : T(0);
  };
  T own[kSmallFeatures] = {}, sums[kSmallFeatures] = {}, totals[kSmallFeatures] = {};
  bool has_own = false;
  const auto fetch = [&](int64_t list, int64_t slot, int64_t other_row) {
    // Most rows of a large y are never chosen, and need not be read.
    if (!has_own) load_row(own, of_y, row);
    has_own = true;
    const auto read = [&](const PairMatrix& matrix, int64_t base) {
      return matrix.data ? __ldg(static_cast<const T*>(matrix.data) + base + list * matrix.row_stride +
                                 slot * matrix.col_stride)
                         : T(1);
    };
    Pair<T> pair{read(problem.grad_output, at.grad_output), read(problem.distances, at.distances)};
    load_row(pair.other, !of_y, other_row);
    return pair;
  };
  const auto fetch_entry = [&](int64_t entry) {
    const int64_t list = entry / search.k;
    return fetch(list, entry - list * search.k, list);
  };
  const auto add = [&](const Pair<T>& pair) {
    const auto weight = metric.grad_coefficient(pair.grad_output, pair.distance);
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) {
      sums[k] = metric.accumulate_gradient(sums[k], own[k], pair.other[k], weight);
      compensated_add(totals[k], sums[k]);
    }
  };

  const int64_t* indices = search.indices + place.batch * problem.rows * search.k + place.split.begin;
  if (!of_y) {
#pragma unroll 1
    for (int n = 0; n < place.split.length && reach > 0; ++n) {
      const int64_t chosen = indices[row * search.k + n];
      if (chosen >= 0 && chosen < problem.cols) add(fetch(row, place.split.begin + n, chosen));
    }
  } else if (search.starts) {
    const int64_t slots = problem.rows * search.k, *start = search.starts + place.batch * (problem.cols + 1) + row;
    const int64_t begin = reach > 0 ? max<int64_t>(start[0], 0) + place.split.begin : 0;
    const int64_t end = reach > 0 ? min(min(start[1], slots), begin + place.split.length) : 0;
    // Thousands of queries may choose one row, so it waits for several at a time.
#pragma unroll 1
    for (int64_t n = begin; n < end; n += kInFlight) {
      uint64_t entries[kInFlight];
      Pair<T> pairs[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) entries[u] = search.sorted_slots[place.batch * slots + min(n + u, end - 1)];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) pairs[u] = fetch_entry(min<uint64_t>(entries[u], slots - 1));
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (n + u < end) add(pairs[u]);
      }
    }
  } else {
#pragma unroll 1
    for (int first = 0; first < place.split.length; first += kInFlight * kWarp) {
      uint64_t named[kInFlight];  // as rows of the warp
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int n = first + u * kWarp + lane;
        named[u] = (n < place.split.length ? __ldg(indices + n) : -1) - first_row;
      }
      // Lanes first collect their entries, so that they then wait for memory together.
      unsigned entries[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        for (unsigned hits = __ballot_sync(kAllLanes, named[u] < warp_rows); hits; hits &= hits - 1) {
          if (__shfl_sync(kAllLanes, int(named[u]), __ffs(hits) - 1) == row - first_row) entries[u] |= hits & -hits;
        }
      }
      uint64_t low = entries[0] | uint64_t{entries[1]} << kWarp, high = entries[2] | uint64_t{entries[3]} << kWarp;
      while ((low | high) && reach > 0) {
        const int64_t entry = place.split.begin + first + (low ? __ffsll(low) - 1 : __ffsll(high) + 63);
        if (!low) high &= high - 1;
        low &= low - 1;
        add(fetch_entry(entry));
      }
    }
  }

  const int64_t first = output.offset(place.split.index, place.batch, row, feature);
#pragma unroll
  for (int k = 0; k < kSmallFeatures; ++k) {
    const int64_t offset = first + k * row_threads;
    if (k * row_threads < reach)
      store(output.matrix, offset, sums[k] + totals[k] + (adds ? load<T>(output.matrix, offset) : T(0)));
  }
}

}  // namespace

void launch_gradient_edges(const Job& job, const OutputView& output) {
  with_gradient_metric(job.task.problem, [&](auto metric) {
    start(gradient_edges<decltype(metric)>, job, 0, *job.search, job.launch, output, metric,
          int(job.pass.tile.cols / kSmallFeatures), job.pass.task == 1, job.pass.adds);
  });
}

}  // namespace cdist::cuda
