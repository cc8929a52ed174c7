// A sorted neighbour list in each lane of a vector, so that one candidate enters all lists at once.
#pragma once

#include "core/neighbour_heap.h"
#include "cpu/spatial.h"
#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The vector form of Neighbour, for indices up to kMaxTreeRows.
template <class T>
struct NeighbourLanes {
  Bits<Vector<T>> keys, indices;

  CDIST_INLINE Mask<Vector<T>> before(const NeighbourLanes& other) const {
    return (keys < other.keys) | ((keys == other.keys) & (indices < other.indices));
  }
  CDIST_INLINE void set(int lane, Neighbour<T> neighbour) {
    keys[lane] = neighbour.key;
    indices[lane] = SortKey<T>(min(neighbour.index, kMaxTreeRows));
  }
  CDIST_INLINE NeighbourLanes where(Mask<Vector<T>> chosen, const NeighbourLanes& other) const {
    return {chosen ? keys : other.keys, chosen ? indices : other.indices};
  }
};

template <class T>
struct VectorLists {
  NeighbourLanes<T> slots[kMaxVectorList];

  CDIST_INLINE void clear(int k) {
    for (int slot = 0; slot < k; ++slot) slots[slot] = {~Bits<Vector<T>>{}, Bits<Vector<T>>{}};
  }

  // An insertion sort from the far end. Returns the lanes whose lists changed.
  CDIST_INLINE uint32_t offer(const NeighbourLanes<T>& candidates, Mask<Vector<T>> wanted, int k) {
    NeighbourLanes<T> moving = candidates.where(wanted, slots[k - 1]);
    const uint32_t changed = lane_flags(moving.before(slots[k - 1]));
    if (!changed) return 0;
    moving = moving.where(moving.before(slots[k - 1]), slots[k - 1]);
    for (int slot = k - 1; slot > 0; --slot) {
      const NeighbourLanes<T> nearer = slots[slot - 1];
      const Mask<Vector<T>> passes = moving.before(nearer);
      slots[slot] = nearer.where(passes, moving);
      if (!any(passes)) return changed;
      moving = moving.where(passes, nearer);
    }
    slots[0] = moving;
    return changed;
  }

  CDIST_INLINE void store(int lane, int k, int64_t first_index, NeighbourHeap<T> result) const {
    for (int slot = 0; slot < k; ++slot) {
      const SortKey<T> key = slots[slot].keys[lane];
      const int64_t index = key == kEmptyKey<T> ? -1 : int64_t(slots[slot].indices[lane]) - first_index;
      StoredLists<T>{result.distances, result.indices}.store(slot, {key, index});
    }
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
