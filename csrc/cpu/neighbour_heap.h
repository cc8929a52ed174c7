// The k nearest candidates of one row so far, as a heap with the farthest on top.
#pragma once

#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Distances are never negative, so their bits are in their order, with NaN above inf and an empty slot above NaN.
template <class T>
using SortKey = Lane<Bits<Vector<T>>>;

template <class T>
inline constexpr SortKey<T> kEmptyKey = ~SortKey<T>{};

// Every NaN gets the same rank, so that they tie.
template <class V>
CDIST_INLINE Bits<V> sort_keys_of(V distances) {
  return Bits<V>(distances == distances ? distances : splat(Lane<V>(__builtin_nanf(""))));
}

template <class T>
struct Candidate {
  SortKey<T> key;
  int64_t index;

  CDIST_INLINE bool before(Candidate other) const {
    return (key < other.key) | ((key == other.key) & (index < other.index));
  }
};

// It lives in the arrays that it will be sorted into.
template <class T>
struct NeighbourHeap {
  T* distances;
  int64_t* indices;
  int64_t k;

  CDIST_INLINE NeighbourHeap operator[](int64_t row) const { return {distances + row * k, indices + row * k, k}; }

  CDIST_INLINE Candidate<T> at(int64_t slot) const {
    Candidate<T> candidate{0, indices[slot]};
    __builtin_memcpy(&candidate.key, distances + slot, sizeof(T));
    return candidate;
  }
  CDIST_INLINE Candidate<T> farthest() const { return at(0); }
  // NaN while a slot is empty.
  CDIST_INLINE T farthest_distance() const { return distances[0]; }

  CDIST_INLINE void clear() const {
    for (int64_t slot = 0; slot < k; ++slot) put(slot, {kEmptyKey<T>, -1});
  }

  CDIST_INLINE void offer(Candidate<T> candidate) const {
    if (candidate.before(farthest())) sift_down(candidate, k);
  }

  // Leaves the result, which is a heap no more.
  CDIST_INLINE void sort() const {
    for (int64_t last = k - 1; last >= 0; --last) {
      const Candidate<T> top = farthest();
      sift_down(at(last), last);
      put(last, top);
      if (top.index < 0) distances[last] = RealTraits<T>::kInfinity;
    }
  }

 private:
  CDIST_INLINE void put(int64_t slot, Candidate<T> candidate) const {
    __builtin_memcpy(distances + slot, &candidate.key, sizeof(T));
    indices[slot] = candidate.index;
  }

  // Replaces the top of the heap in the first `size` slots.
  CDIST_INLINE void sift_down(Candidate<T> candidate, int64_t size) const {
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
