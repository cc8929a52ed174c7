// Sorts the keys of a radius search in shared memory.
//
// A row's positions are cut into segments of at most kSegmentKeys. A block has a tile of as many positions, and owns
// the segments that start in it. So it owns whole rows, unless they are long.
#pragma once

#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {

using plan::kFlatThreads;

struct SegmentedPairs : PairList {
  int64_t segment_keys;  // a power of two
};

// The run of `length` positions of a row that holds this one. The length is a power of two.
template <class Integer>
__device__ __forceinline__ Integer start_of_run(Integer row_start, Integer position, Integer length) {
  return position - ((position - row_start) & (length - 1));
}

// The segments of a long row are merged between the two halves of edge_index. This is where its keys are, once its runs
// of `length` keys are sorted.
__device__ __forceinline__ int64_t* keys_after(const SegmentedPairs& pairs, int64_t length) {
  bool have_moved = false;
  for (int64_t sorted = pairs.segment_keys; sorted < length; sorted *= 2) have_moved = !have_moved;
  return have_moved ? pairs.edge_index : pairs.keys();
}

// The rows at the first position of a block's tile, and at the first after it. A long row that reaches into the tile is
// one of the two.
struct TileEnds {
  int64_t rows[2], positions[2];  // the positions stop at the last pair

  // The whole block must call this. A warp searches together, which takes a fifth of the loads of a binary search.
  static __device__ __forceinline__ const TileEnds& find(const SegmentedPairs& pairs, int64_t first) {
    constexpr int kWarpBits = 5;
    __shared__ TileEnds ends;
    if (const int end = threadIdx.x / kWarp, lane = threadIdx.x % kWarp; end < 2) {
      const int64_t position = min(first + end * pairs.segment_keys, min(pairs.totals->pairs, pairs.capacity));
      int64_t row = 0;
      for (int bits = (63 - __clzll(pairs.rows | 1)) / kWarpBits * kWarpBits; bits >= 0; bits -= kWarpBits) {
        const int64_t probed = row + (int64_t{lane} << bits);
        const unsigned reached = __ballot_sync(kAllLanes, probed < pairs.rows && pairs.offsets[probed] <= position);
        row += int64_t{31 - __clz(reached | 1)} << bits;
      }
      if (lane == 0) ends.rows[end] = row, ends.positions[end] = position;
    }
    __syncthreads();
    return ends;
  }

  __device__ __forceinline__ bool is_empty() const { return positions[0] == positions[1]; }

  // The start of the first segment at or after one of the ends.
  __device__ __forceinline__ int64_t next_segment(const SegmentedPairs& pairs, int end) const {
    const Range row = pairs.stored(rows[end]);
    const int64_t start = start_of_run<int64_t>(row.begin, positions[end], pairs.segment_keys);
    return start == positions[end] ? start : min(start + pairs.segment_keys, row.end);
  }
};

// The whole block must call sort.
struct SortedSegments {
  static constexpr int kMaxKeys = 2 * plan::kSegmentKeys, kOwnKeys = kMaxKeys / kFlatThreads;

  int64_t keys[kMaxKeys], rows[kMaxKeys];

  // Returns the positions that it now holds. With `are_merged`, the keys of long rows are in order already.
  __device__ __forceinline__ Range sort(const SegmentedPairs& pairs, const TileEnds& ends, bool are_merged) {
    const Range own{ends.next_segment(pairs, 0), ends.next_segment(pairs, 1)};
    const int count = int(own.size());
    Segment segments[kOwnKeys] = {};
    int longest = 0;
    for_each_key(count, [&](int n, int place) {
      const int64_t position = own.begin + place;
      const int64_t row = rows[place] =
          ends.rows[0] + last_at_most(pairs.offsets + ends.rows[0], ends.rows[1] - ends.rows[0] + 1, position);
      const Range stored = pairs.stored(row);
      keys[place] = keys_after(pairs, are_merged ? stored.size() : 0)[position];
      if (are_merged && stored.size() > pairs.segment_keys) return;
      const int64_t start = start_of_run<int64_t>(stored.begin, position, pairs.segment_keys);
      segments[n] = {int16_t(start - own.begin), int16_t(min<int64_t>(stored.end - start, pairs.segment_keys))};
      longest = max(longest, int(segments[n].length));
    });

#pragma unroll 1
    for (int sorted = 1; __syncthreads_or(longest > sorted); sorted = next_run_length(sorted)) {
      int64_t moved[kOwnKeys];
      int16_t places[kOwnKeys];
      for_each_key(count, [&](int n, int place) {
        moved[n] = keys[place];
        places[n] = int16_t(segments[n].length > sorted ? next_place(segments[n], place, sorted) : place);
      });
      __syncthreads();
      for_each_key(count, [&](int n, int) { keys[places[n]] = moved[n]; });
    }
    return own;
  }

 private:
  struct Segment {
    int16_t start, length;
  };

  template <class Visit>
  static __device__ __forceinline__ void for_each_key(int count, Visit visit) {
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n) {
      if (const int place = n * kFlatThreads + threadIdx.x; place < count) visit(n, place);
    }
  }

  static __device__ __forceinline__ int next_run_length(int sorted) {
    return sorted == 1 ? plan::kRankedKeys : 2 * sorted;
  }

  // Where a key goes when longer runs are made from those of `sorted` keys. The keys of a row are distinct.
  __device__ __forceinline__ int next_place(Segment segment, int place, int sorted) const {
    const int length = next_run_length(sorted), begin = start_of_run<int>(segment.start, place, length);
    const int end = min(begin + length, segment.start + segment.length);
    const int64_t key = keys[place];
    if (sorted == 1) {
      int lower = 0;
#pragma unroll 4
      for (int other = begin; other < end; ++other) lower += keys[other] < key;
      return begin + lower;
    }
    const int middle = min(begin + sorted, end), other = place < middle ? middle : begin;
    const int lower =
        partition_point(place < middle ? end - middle : sorted, [&](int n) { return keys[other + n] < key; });
    return place - (place < middle ? 0 : sorted) + lower;
  }
};
static_assert(sizeof(SortedSegments) <= plan::kSegmentSharedBytes);

}  // namespace cdist::cuda
