// The constants and layouts that the planner and the kernels of the trees must agree on.
#pragma once

#include "core/collector.h"
#include "core/walk.h"
#include "plan/shapes.h"

namespace cdist::plan {

// A leaf has a point for each lane of a warp.
inline constexpr int kLeafBits = 5;

// A block of the build owns the slots of one node of this level.
inline constexpr int kSubtreeLevel = 6, kSubtreeSlots = kWarp << kSubtreeLevel;
inline constexpr int kSubtreeThreads = 512;
// fit_boxes: the levels that one launch fits.
inline constexpr int kFittedLevels = 8;

// split_nodes finds a median by this many digits of 8 bits, one launch each, and then partitions in one more.
inline constexpr int kSplitDigits = 3;

struct SplitCounts {
  int digits[kSplitDigits][kFlatThreads];
  int placed[3];  // the rows below, at and above the median that blocks have reserved slots for
};

inline constexpr int kWalkWarps = 2;
inline constexpr int kHeldFeatures = 3;  // of a query, in registers

CDIST_INLINE constexpr int walk_blocks_per_sm(int element_bytes, bool is_periodic) {
  return element_bytes == 4 && !is_periodic ? 12 : 8;
}

// Where a warp of walk_tree is in its work.
struct WalkProgress {
  int64_t first_slot;  // of its queries
  int split;
  uint32_t waiting;  // the lanes whose clouds are not finished
  int image;         // the number of the current one
  bool has_queries, is_walking;
  Walk walk;
};

CDIST_INLINE int shared_heap_bytes(int slots, int element_bytes) {
  return slots > 0 ? (slots / 2 + 1) * 4 * element_bytes * kWarp : 0;
}

// A warp's shared memory holds its heaps and a leaf's rows and points. With more features than the registers hold, it
// also has each lane's sums and the rest of its query.
CDIST_INLINE int walk_shared_bytes(int heap_slots, int64_t features, int element_bytes) {
  const int staged = int(min(features, +kMaxTreeFeatures));
  const int elements = staged <= kHeldFeatures ? kHeldFeatures : int(kMaxTreeFeatures) + kWarp + staged - kHeldFeatures;
  return shared_heap_bytes(heap_slots, element_bytes) + kWarp * (int(sizeof(uint32_t)) + elements * element_bytes);
}

// sum_counts: what one block finds in its rows.
struct CountSums {
  int64_t total, longest;
};

// A block sorts segments of up to kSegmentKeys keys of a row. It first ranks runs of kRankedKeys, and then merges them.
inline constexpr int kSegmentKeys = 1024, kRankedKeys = 64, kSegmentSharedBytes = 32 * 1024;

}  // namespace cdist::plan
