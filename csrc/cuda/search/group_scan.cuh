// How a block goes through the group bounds of one row: it samples them for a threshold, and queues the groups under
// it.
#pragma once

#include "cuda/search/row_candidates.cuh"

namespace cdist::cuda {

// Estimates the bound that a little over `wanted` groups are within, by a binary search over the bits of a sample's
// keys. It is kEmptyKey if `limit` already rules out nearly all the other groups. The whole block must call this.
template <class T>
__device__ __forceinline__ SortKey<T> sample_threshold(const RowBounds<T>& row, int wanted, SortKey<T> limit) {
  constexpr int kThreads = plan::kLongSelectThreads, kLoads = plan::kSampledBounds / kThreads / kBoundsAtOnce;
  if (row.end <= wanted) return kEmptyKey<T>;
  const int samples = min(row.end, +plan::kSampledBounds), spread = max(row.end, +plan::kSampledBounds) / kBoundsAtOnce;
  SortKey<T> keys[kLoads][kBoundsAtOnce];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int n = (load * kThreads + threadIdx.x) * kBoundsAtOnce;
    row.load_if_any(keys[load], int(int64_t{n} * spread / plan::kSampledBounds) * kBoundsAtOnce);
  }
  const auto count_below = [&](SortKey<T> end) {
    int count = 0;
#pragma unroll
    for (int e = 0; e < kLoads * kBoundsAtOnce; ++e) count += keys[e / kBoundsAtOnce][e % kBoundsAtOnce] < end;
    return block_scan<kThreads>(count).total;
  };
  // The margin is one standard deviation of the sampling error.
  const float expected = float(wanted) * float(samples) / float(row.end);
  const int rank = samples == row.end ? wanted : int(expected + sqrtf(expected)) + 1;
  if (count_below(limit) <= rank + rank / 4) return kEmptyKey<T>;

  // Fewer than `rank` keys are below `low`.
  SortKey<T> low = 0;
#pragma unroll 1
  for (SortKey<T> bit = kEmptyKey<T> / 4 + 1; bit > 0; bit /= 2) {
    const int count = count_below(low + bit);
    if (count < rank) {
      low += bit;
    } else if (count <= rank + rank / 64) {
      return low + bit - 1;
    }
  }
  return low;
}

// The keys from `lowest` up to `end`, which is left out. The groups before `tied_groups` may also have that key.
template <class T>
struct WantedBounds {
  SortKey<T> lowest, end;
  int tied_groups;

  // For the groups that are within the threshold, and come before the limit.
  __device__ __forceinline__ WantedBounds(const RowCandidates<T>& row, SortKey<T> lowest, SortKey<T> threshold,
                                          const Neighbour<T>& limit)
      : lowest(lowest), end(limit.key), tied_groups(0) {
    if (threshold < limit.key) {
      end = threshold + 1;
    } else if (limit.index > row.first_col) {
      tied_groups = int(min<int64_t>(((limit.index - row.first_col - 1) >> row.group_bits) + 1, row.bounds.end));
    }
  }
};

// One pass over a row's bounds. The whole block must call each member.
template <class T>
class GroupScan {
  static constexpr int kThreads = plan::kLongSelectThreads, kLoads = plan::kLongScanStep / kThreads / kBoundsAtOnce;
  static_assert(kLoads * kBoundsAtOnce <= 32);

 public:
  __device__ __forceinline__ bool has_started() const { return first_ >= 0; }

  // Fills the queue with the next wanted groups, as far as there are any, and returns their number.
  __device__ __forceinline__ int fill(int (&queue)[plan::kQueuedGroups], const RowBounds<T>& row,
                                      const WantedBounds<T>& wanted) {
    int queued = 0;
#pragma unroll 1
    while (queued < plan::kQueuedGroups && (has_more_ || first_ + plan::kLongScanStep < row.end)) {
      if (!has_more_) test_next_step(row, wanted);
      const Scan scan = block_scan<kThreads>(__popc(found_));
      for (int place = queued + scan.before; found_ && place < plan::kQueuedGroups; found_ &= found_ - 1)
        queue[place++] = group_of(__ffs(found_) - 1);
      queued += scan.total;
      has_more_ = queued > plan::kQueuedGroups;
    }
    __syncthreads();
    return min(queued, +plan::kQueuedGroups);
  }

 private:
  __device__ __forceinline__ int group_of(int bit) const {
    return first_ + (bit / kBoundsAtOnce * kThreads + int(threadIdx.x)) * kBoundsAtOnce + bit % kBoundsAtOnce;
  }

  __device__ __forceinline__ void test_next_step(const RowBounds<T>& row, const WantedBounds<T>& wanted) {
    first_ += plan::kLongScanStep;
    SortKey<T> keys[kLoads][kBoundsAtOnce];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) row.load_if_any(keys[load], group_of(load * kBoundsAtOnce));
#pragma unroll
    for (int bit = 0; bit < kLoads * kBoundsAtOnce; ++bit) {
      // Adjacent groups share the test for a tie, which at worst lets a few more through.
      const SortKey<T> key = keys[bit / kBoundsAtOnce][bit % kBoundsAtOnce];
      const SortKey<T> end = wanted.end + (group_of(bit / kBoundsAtOnce * kBoundsAtOnce) < wanted.tied_groups);
      if (key >= wanted.lowest && key < end) found_ |= 1u << bit;
    }
  }

  int first_ = -plan::kLongScanStep;  // of the current step
  unsigned found_ = 0;                // a bit for each of the thread's groups in it that is wanted, and not yet queued
  bool has_more_ = false;             // whether any thread has such a bit
};

}  // namespace cdist::cuda
