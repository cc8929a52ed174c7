// Updates each row's neighbour list from the group bounds of one chunk.
//
// A warp owns a row, or one split of its columns. It first refines the k most promising groups, that is, it computes
// their distances directly. That limits the distance of the k-th neighbour. It then refines every other group that this
// limit cannot rule out. Neighbours are ordered by direct distance and then by index, so the result does not depend on
// the group bounds or the chunks. In a tight cluster, it refines only the columns that close_columns.cuh lists.
#include "cuda/arch/deadline.cuh"
#include "cuda/search/close_columns.cuh"
#include "cuda/search/group_bounds.cuh"
#include "cuda/search/neighbour_list.cuh"
#include "cuda/search/row_candidates.cuh"

namespace cdist::cuda {
namespace {

using plan::kBuckets;
using plan::kSelectWarps;
// Group g falls into bucket g % kBuckets.
constexpr int kOwnBuckets = kBoundsAtOnce;
// A group has about one close column, and lanes go idle at the end of the queue, so this many are queued at a time.
constexpr int kCloseGroups = 3 * kWarp;

// The state of a lane's buckets that queue_best passes on to queue_others.
template <class T>
struct Picks {
  int groups[kOwnBuckets];  // already in the queue, or -1
  SortKey<T> min_left, last_bound;
};

// Queues the best group from each of the best buckets, up to `wanted` groups. Returns how many it queued.
template <class T>
__device__ __forceinline__ int queue_best(const RowBounds<T>& row, int wanted, SortKey<T> bound, int* queue,
                                          Picks<T>& picks) {
  const int lane = threadIdx.x % kWarp;
  SortKey<T> minimum[kOwnBuckets];
  int best[kOwnBuckets] = {};
  picks.min_left = picks.last_bound = kEmptyKey<T>;
#pragma unroll
  for (int e = 0; e < kOwnBuckets; ++e) {
    minimum[e] = kEmptyKey<T>;
    picks.groups[e] = -1;
  }
#pragma unroll 4
  for (int first = lane * kOwnBuckets; first < row.end; first += kBuckets) {
    SortKey<T> keys[kOwnBuckets];
    row.load(keys, first);
#pragma unroll
    for (int e = 0; e < kOwnBuckets; ++e) {
      picks.min_left = min(picks.min_left, max(minimum[e], keys[e]));
      if (keys[e] < minimum[e]) best[e] = first + e;
      minimum[e] = min(minimum[e], keys[e]);
    }
  }

  const auto own_min = [&] { return min(min(minimum[0], minimum[1]), min(minimum[2], minimum[3])); };
  int count = 0;
#pragma unroll 1
  for (; count < wanted; ++count) {
    const SortKey<T> own = own_min(), next = min_in_warp(own);
    if (next > bound || next == kEmptyKey<T>) break;
    picks.last_bound = next;
    bool takes = lane == __ffs(__ballot_sync(kAllLanes, own == next)) - 1;
#pragma unroll
    for (int e = 0; e < kOwnBuckets; ++e) {
      if (takes && minimum[e] == next) {
        queue[count] = picks.groups[e] = best[e];
        minimum[e] = kEmptyKey<T>;
        takes = false;
      }
    }
  }
  picks.min_left = min(picks.min_left, own_min());
  return count;
}

// Queues further groups, from `next` on, until there are at least `enough`. may_hold(key, group) says whether a
// group with that sort key may still contain a neighbour. Returns how many it queued.
template <class T, class MayHold>
__device__ __forceinline__ int queue_others(const RowBounds<T>& row, const Picks<T>& picks, int& next, int enough,
                                            int* queue, MayHold may_hold) {
  const int lane = threadIdx.x % kWarp;
  const bool looks = may_hold(picks.min_left, next);
  int count = 0;
  if (!__any_sync(kAllLanes, looks)) return count;
  const auto goes_on = [&] { return next < row.end && count < enough; };
#pragma unroll 1
  while (goes_on()) {
    // Most steps have no such group, so a few are tested at a time.
    constexpr int kSteps = 4;
    SortKey<T> keys[kSteps][kOwnBuckets];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      row.load_if_any(keys[step], looks ? next + step * kBuckets + lane * kOwnBuckets : row.end);
    unsigned wanted = 0;
#pragma unroll
    for (int bit = 0; bit < kSteps * kOwnBuckets; ++bit) {
      const int step = bit / kOwnBuckets, e = bit % kOwnBuckets,
                index = next + step * kBuckets + lane * kOwnBuckets + e;
      if (index != picks.groups[e] && may_hold(keys[step][e], index)) wanted |= 1u << bit;
    }
#pragma unroll 1
    for (int step = 0; step < kSteps && goes_on(); ++step, next += kBuckets, wanted >>= kOwnBuckets) {
      if (!__any_sync(kAllLanes, wanted % (1 << kOwnBuckets))) continue;
#pragma unroll
      for (int e = 0; e < kOwnBuckets; ++e) {
        const unsigned lanes = __ballot_sync(kAllLanes, wanted >> e & 1);
        if (wanted >> e & 1) queue[count + __popc(lanes & ((1u << lane) - 1))] = next + lane * kOwnBuckets + e;
        count += __popc(lanes);
      }
    }
  }
  return count;
}

__device__ __forceinline__ RowPlace row_of_warp(const Search& search, const Launch& launch) {
  return {search, launch, uniform(unsigned(launch.first_block) * kSelectWarps + group_index(launch))};
}

// The GEMM pass's selection skips flagged rows. The direct pass that follows it skips all other rows.
__device__ __forceinline__ bool is_skipped(const TileFlags& flags, const RowPlace& place, bool of_gemm) {
  return flags.data && bool(uniform<int>(flags.at(place.batch, place.row, 0))) == of_gemm;
}

template <class T>
struct WarpMemory {
  Neighbour<T> list[plan::kMaxShortList];
  typename Refiner<T>::Stage stage;
  int queue[kBuckets + kCloseGroups];
  typename CloseColumns<T>::Buffer close_columns;
  int64_t start_clock;
};

// With kIsLoose, a group's bound comes from the GEMM, or may belong to a pair that is skipped or is farther.
template <class Metric, class T, bool kIsLoose>
__global__ void __launch_bounds__(kSelectWarps* kWarp, sizeof(T) == 4 ? plan::kSelectBlocksPerSm : 4)
    select_nearest(const __grid_constant__ Search search, const Launch launch,
                   const __grid_constant__ ChunkBounds<T> chunk, const Metric metric, const StoredLists<T> lists,
                   int64_t row_cycles) {
  __shared__ WarpMemory<T> memories[kSelectWarps];
  static_assert(sizeof(memories) <= plan::kSelectSharedBytes);
  WarpMemory<T>& memory = memories[threadIdx.x / kWarp];
  const Problem& problem = search.problem;
  const RowPlace place = row_of_warp(search, launch);
  if (!place.exists || is_skipped(chunk.flags, place, chunk.are_of_gemm)) return;

  const int lane = threadIdx.x % kWarp, k = int(search.k);
  if (kIsLoose && lane == 0) memory.start_clock = clock64();
  const RowCandidates<T> row(search, launch, chunk, place, blockIdx.y);
  const Refiner<T> refine = row.refiner(problem, place, memory.stage);
  const int64_t own_list = launch.splits > 1 ? int64_t{place.item} * launch.splits + blockIdx.y : place.list;
  NeighbourList<T> list(memory.list, k, launch.splits == 1 && row.first_col > 0, lists, own_list);

  Picks<T> picks;
  const bool uses_pivots = kIsLoose && chunk.errors.centres.uses_pivots(place.batch - launch.origin.batches);
  const Closeness<T> closeness = chunk.errors.closeness.of_row(row.x_norm, uses_pivots);
  const auto takes_close = [&](const Neighbour<T>& limit) {
    return kIsLoose && Metric::kIsEuclidean && CloseColumns<T>::apply(limit.key, closeness);
  };
  Neighbour<T> limit = row.limit(list.farthest(), problem);
  int queued = queue_best(row.bounds, min(k + search.exclude_self, +kBuckets), limit.key, memory.queue, picks);
  // Direct bounds prove that k neighbours lie within the last queued bound, which avoids most insertions.
  const bool has_ceiling = !kIsLoose && chunk.are_reached && queued == k + search.exclude_self &&
                           is_reached(metric, from_bits(picks.last_bound));
  const SortKey<T> ceiling = has_ceiling ? picks.last_bound : kEmptyKey<T>;
  for (int next = 0, groups = 0, refined = 0; queued > 0;) {
    // The groups were queued under this limit.
    const bool is_tight = takes_close(limit);
    CloseColumns<T> close(row.bounds.bounds, row.group_bits, limit.key, closeness, memory.close_columns);
    groups += queued;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < queued << row.group_bits || (is_tight && close.has_more());) {
      int col = is_tight ? row.candidate(close.next(memory.queue, queued, first))
                         : row.column(memory.queue, queued, (first += kWarp) - kWarp + lane);
      if (kIsLoose && chunk.are_of_gemm) {
        const int count = __popc(__ballot_sync(kAllLanes, col >= 0));
        refined += count;
        // Past its budget, a row goes on while that is cheaper than the direct pass, and it has time left.
        if (groups > chunk.max_refined && (refined >> row.group_bits > chunk.max_refined + next / plan::kRefinedShare ||
                                           Deadline{memory.start_clock, row_cycles}.has_passed())) {
          chunk.flags.at(place.batch, place.row, 0) = true;
          return;
        }
        if (count == 0) continue;
      }
      if (!kIsLoose && chunk.prefetches) refine.prefetch(col);
      T distance = chunk.refines ? refine.distance(metric, col) : row.bounds.bounds[max(col, 0)];
      if (kIsLoose && search.has_filter() && col >= 0 && sort_key_of(distance) <= list.farthest().key) {
        const CandidateFilter<T> filter(search, place.batch, row.at, place.row);
        distance = filter.distance(row.first_col + col, distance);
        if (filter.skips(row.first_col + col)) col = -1;
      }
      const bool is_candidate = col >= 0 && sort_key_of(distance) <= min(ceiling, list.farthest().key);
      if (__any_sync(kAllLanes, is_candidate))
        list.offer(is_candidate ? Neighbour<T>{sort_key_of(distance), row.first_col + col} : Neighbour<T>::none());
    }
    __syncwarp();
    limit = row.limit(list.farthest(), problem);
    const int enough = takes_close(limit) ? kCloseGroups : max(kWarp >> row.group_bits, 1);
    queued = queue_others(row.bounds, picks, next, enough, memory.queue,
                          [&](SortKey<T> key, int index) { return row.place_of_group(key, index).before(limit); });
  }
  list.store(lists, own_list);
}

// Merges the lists of a row's splits. Each lane takes one list, and all advance until no lane's entry is inserted.
template <class T>
__global__ void __launch_bounds__(kSelectWarps* kWarp)
    merge_lists(const __grid_constant__ Search search, const Launch launch, const TileFlags flags,
                const StoredLists<T> splits, const StoredLists<T> result) {
  __shared__ Neighbour<T> slots[kSelectWarps][plan::kMaxShortList];
  const RowPlace place = row_of_warp(search, launch);
  if (!place.exists || is_skipped(flags, place, false)) return;
  const int lane = threadIdx.x % kWarp, k = int(search.k), count = int(launch.splits);
  NeighbourList<T> list(slots[threadIdx.x / kWarp], k, launch.origin.cols > 0, result, place.list);
  const auto entry = [&](int split, int slot) {
    return split < count && slot < k ? splits.load((int64_t{place.item} * count + split) * k + slot)
                                     : Neighbour<T>::none();
  };
  Neighbour<T> head = entry(lane, 0);
#pragma unroll 1
  for (int split = lane; split - lane < count; split += kWarp) {
    Neighbour<T> candidate = head;
    head = entry(split + kWarp, 0);
    for (int slot = 1; list.offer(candidate); ++slot) candidate = entry(split, slot);
  }
  list.store(result, place.list);
}

}  // namespace

void launch_selection(const Job& job) {
  const plan::Selection& selection = *job.pass.selection;
  with_metric(job.problem(), [&](auto metric) {
    using T = typename decltype(metric)::Real;
    const StoredLists<T> result{static_cast<T*>(job.search().distances), job.search().indices};
    int64_t* indices = selection.lists.in<int64_t>(job.workspace);
    const int64_t entries = job.launch.size.batches * job.launch.size.rows * selection.splits * selection.k;
    const StoredLists<T> splits{reinterpret_cast<T*>(indices + entries), indices};
    if (job.launch.kernel == plan::Kernel::merge_lists)
      return start(merge_lists<T>, job, 0, job.search(), job.launch, job.flags(), splits, result);
    using Metric = decltype(metric);
    const bool is_loose = job.search().has_filter() || job.pass.gemm();
    start(is_loose ? select_nearest<Metric, T, true> : select_nearest<Metric, T, false>, job, 0, job.search(),
          job.launch, ChunkBounds<T>(job), metric, selection.splits > 1 ? splits : result,
          plan::worst_row_cycles(job.launch, job.plan.device));
  });
}

}  // namespace cdist::cuda
