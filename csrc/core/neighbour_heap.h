// The k nearest candidates of one row so far, as a heap with the farthest on top.
#pragma once

#include "core/search.h"

namespace cdist {

// The heap can be stored in a result's arrays, and sorted in place.
template <class T>
struct NeighbourHeap {
  T* distances;
  int64_t* indices;
  int64_t k;
  int stride = 1;  // between slots

  CDIST_INLINE NeighbourHeap operator[](int64_t row) const { return {distances + row * k, indices + row * k, k}; }

  CDIST_INLINE Neighbour<T> at(int64_t slot) const {
    return {bits_of(distances[slot * stride]), indices[slot * stride]};
  }
  CDIST_INLINE void put(int64_t slot, Neighbour<T> candidate) const {
    distances[slot * stride] = from_bits(candidate.key);
    indices[slot * stride] = candidate.index;
  }

  CDIST_INLINE Neighbour<T> farthest() const { return at(0); }
  // NaN while a slot is empty.
  CDIST_INLINE T farthest_distance() const { return distances[0]; }

  CDIST_INLINE void fill(Neighbour<T> limit = Neighbour<T>::none()) const {
    for (int64_t slot = 0; slot < k; ++slot) put(slot, limit);
  }

  CDIST_INLINE void offer(Neighbour<T> candidate) const {
    if (candidate.before(farthest())) sift_down(candidate, k);
  }

  // Removes the farthest from the heap in slots 0 to `last`, and leaves slot `last` free.
  CDIST_INLINE Neighbour<T> pop(int64_t last) const {
    const Neighbour<T> top = farthest();
    sift_down(at(last), last);
    return top;
  }

  // Sorts nearest first, after which the arrays are no longer a heap.
  CDIST_INLINE void sort() const {
    for (int64_t last = k - 1; last >= 0; --last) StoredLists<T>{distances, indices}.store(last * stride, pop(last));
  }

 private:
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

}  // namespace cdist
