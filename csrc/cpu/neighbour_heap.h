// The k nearest candidates of one row so far, as a heap with the farthest on top.
#pragma once

#include "core/search.h"
#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The vector form of sort_key_of.
template <class V>
CDIST_INLINE Bits<V> sort_keys_of(V distances) {
  return Bits<V>(distances == distances ? distances : splat(RealTraits<Lane<V>>::kNan));
}

// The heap is stored in the result's arrays, and sorted in place.
template <class T>
struct NeighbourHeap {
  T* distances;
  int64_t* indices;
  int64_t k;

  CDIST_INLINE NeighbourHeap operator[](int64_t row) const { return {distances + row * k, indices + row * k, k}; }

  CDIST_INLINE Neighbour<T> at(int64_t slot) const {
    Neighbour<T> candidate{0, indices[slot]};
    memcpy(&candidate.key, distances + slot, sizeof(T));
    return candidate;
  }
  CDIST_INLINE Neighbour<T> farthest() const { return at(0); }
  // NaN while a slot is empty.
  CDIST_INLINE T farthest_distance() const { return distances[0]; }

  CDIST_INLINE void clear() const {
    for (int64_t slot = 0; slot < k; ++slot) put(slot, Neighbour<T>::none());
  }

  CDIST_INLINE void offer(Neighbour<T> candidate) const {
    if (candidate.before(farthest())) sift_down(candidate, k);
  }

  // Sorts nearest first, after which the arrays are no longer a heap.
  CDIST_INLINE void sort() const {
    for (int64_t last = k - 1; last >= 0; --last) {
      const Neighbour<T> top = farthest();
      sift_down(at(last), last);
      put(last, top);
      if (top.index < 0) distances[last] = RealTraits<T>::kInfinity;
    }
  }

 private:
  CDIST_INLINE void put(int64_t slot, Neighbour<T> candidate) const {
    memcpy(distances + slot, &candidate.key, sizeof(T));
    indices[slot] = candidate.index;
  }

  // Replaces the top of the heap in the first `size` slots.
  CDIST_INLINE void sift_down(Neighbour<T> candidate, int64_t size) const {
    int64_t slot = 0;
    for (int64_t child = 1; child < size; slot = child, child = 2 * slot + 1) {
      if (child + 1 < size) child += at(child).before(at(child + 1));
      if (!candidate.before(at(child))) break;
      put(slot, at(child));
    }
    put(slot, candidate);
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
