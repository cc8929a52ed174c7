// select_nearest with a block in place of a warp, which suits long lists and few rows.
//
// A block owns a row, or one split of its columns. A sample of the group bounds gives a threshold that a little over k
// groups are under. Refining those limits the distance of the k-th neighbour, which usually rules out all others. If it
// does not, the block goes on with a higher threshold, and then with none. So the thresholds never change the result.
//
// Where groups have two bounds, all that is done for their nearest columns, and one more pass takes their other
// columns.
//
// A row with many splits may first take a launch in which some of them find only a few neighbours each, k in all.
#include "cuda/search/group_scan.cuh"
#include "cuda/search/long_list.cuh"
#include "cuda/search/runs.cuh"

namespace cdist::cuda {
namespace {

constexpr int kThreads = plan::kLongSelectThreads, kSampledPasses = 2;

template <class T>
struct BlockMemory {
  typename LongList<T>::Buffer buffer;
  union {
    typename Refiner<T>::Stage stages[plan::kSelectWarps];
    typename LongList<T>::Tile tile;
  };
  int queue[plan::kQueuedGroups];
};

// No neighbour comes after this. The whole warp must call it.
template <class T>
__device__ __forceinline__ Neighbour<T> farthest_sampled(const Runs<T>& runs, int64_t row) {
  SortKey<T> key = 0;
  for (int split = threadIdx.x % kWarp; split < runs.sampled_splits; split += kWarp)
    key = max(key, runs.at(1, row, int64_t{split + 1} * runs.sample_length - 1).load(0).key);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) key = max(key, __shfl_xor_sync(kAllLanes, key, distance));
  return key == kEmptyKey<T> ? Neighbour<T>::none() : Neighbour<T>{key, INT64_MAX};
}

template <class Metric, class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? plan::kLongSelectBlocksPerSm : 3)
    select_long(const __grid_constant__ Search search, const Launch launch,
                const __grid_constant__ ChunkBounds<T> chunk, const Metric metric, const Runs<T> runs) {
  __shared__ BlockMemory<T> memory;
  static_assert(sizeof(memory) + 64 <= plan::kLongSelectSharedBytes);
  const int64_t block = launch.first_block + blockIdx.x, split = block % launch.splits;
  const RowPlace place(search, launch, unsigned(block / launch.splits));
  // The GEMM pass's selection skips flagged rows, and the direct pass after it skips all others. Another block may set
  // the flag at any time, so the threads must agree on it.
  const TileFlags& flags = chunk.flags;
  if (flags.data && bool(__syncthreads_or(flags.at(place.batch, place.row, 0))) == chunk.are_of_gemm) return;

  const RowCandidates<T> row(search, launch, chunk, place, split);
  const Refiner<T> refine = row.refiner(search.problem, place, memory.stages[threadIdx.x / kWarp]);
  const RoundSlots<T> result(search, launch, place.list, runs.slots);
  const bool samples = launch.kernel == plan::Kernel::sample_splits;
  const int k = samples ? runs.sample_length : runs.length ? runs.length : result.count;
  LongList<T> list(runs.length ? runs.at(samples, place.item, split * k) : result.slots, k,
                   runs.length ? 0 : int(min<int64_t>(row.first_col, k)), row.first_col, memory.buffer, memory.tile);
  // What earlier rounds have found is no candidate for this one.
  const Neighbour<T> taken = launch.round > 0 ? result.slots.load(-1) : Neighbour<T>{0, -1};

  const Neighbour<T> ceiling =
      runs.sampled_splits > 0 && !samples ? farthest_sampled(runs, place.item) : Neighbour<T>::none();
  const auto farthest = [&] { return ceiling.before(list.farthest()) ? ceiling : list.farthest(); };

  Neighbour<T> limit = row.limit(farthest(), search.problem);
  int budget = chunk.max_refined, queued = 0, refined = 0, passes = 0;
  RowBounds<T> scanned = row.bounds;
  int group_bits = chunk.second_offset ? 0 : row.group_bits;  // of the columns that a queued group stands for
  GroupScan<T> scan;
  // The steps share one loop so that the code of each appears once.
  for (SortKey<T> lowest = 0, threshold = 0;;) {
    if (!scan.has_started()) {
      threshold = passes < kSampledPasses ? sample_threshold(scanned, ++passes * (k + search.exclude_self), limit.key)
                                          : kEmptyKey<T>;
    }
    if (refined >= queued << group_bits) {
      refined = 0;
      queued = scan.fill(memory.queue, scanned, {row, lowest, threshold, limit});
      if (group_bits > 0 && (budget -= queued) < 0) {
        if (threadIdx.x == 0) flags.at(place.batch, place.row, 0) = true;
        return;
      }
    }
    if (queued > 0) {
      const int slot = refined + threadIdx.x;
      const int col = chunk.second_offset ? row.column_by_two_bounds(memory.queue, queued, slot, group_bits > 0)
                                          : row.column(memory.queue, queued, slot);
      refined += kThreads;
      if (chunk.prefetches) refine.prefetch(col);
      const T distance = chunk.refines ? refine.distance(metric, col) : row.bounds.bounds[max(col, 0)];
      Neighbour<T> found{sort_key_of(distance), row.first_col + col};
      bool is_candidate = col >= 0 && found.before(farthest());
      if (is_candidate && search.has_filter()) {
        const CandidateFilter<T> filter(search, place.batch, row.at, place.row);
        found.key = sort_key_of(filter.distance(found.index, distance));
        is_candidate = !filter.skips(found.index);
      }
      if (!list.offer(is_candidate && taken.before(found), {found.key, col})) continue;
    }
    list.flush();
    limit = row.limit(farthest(), search.problem);
    if (queued > 0) continue;
    scan = {};
    if (limit.key > threshold) {
      lowest = max(lowest, threshold + 1);
      continue;
    }
    if (group_bits == row.group_bits) return;
    scanned.bounds += chunk.second_offset;
    group_bits = row.group_bits;
    lowest = 0;
    passes = kSampledPasses;
  }
}

}  // namespace

void launch_long_selection(const Job& job) {
  with_metric(job.problem(), [&](auto metric) {
    using T = typename decltype(metric)::Real;
    start(select_long<decltype(metric), T>, job, 0, job.search(), job.launch, ChunkBounds<T>(job), metric,
          Runs<T>(job));
  });
}

}  // namespace cdist::cuda
