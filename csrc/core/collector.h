// What one query of a traversal does with the candidates that it meets.
#pragma once

#include "core/traversal.h"

namespace cdist {

// One image of one query in a periodic cell.
template <class T>
struct QueryImage {
  const Lattice* lattice;
  Triple<int> image;
  int code;
  T slack;  // see Lattice::slack
};

// Takes the candidates of one query, in any order. A candidate's index is a row of y, or a key in a radius search.
template <class T>
struct Collector {
  Neighbour<T> limit;  // only candidates that sort before it count
  NeighbourHeap<T> heap;
  int64_t count, end;  // when keys are collected, these are positions in the result

  // `storage` has job.heap_slots() slots.
  static CDIST_INLINE Collector start(const Traversal& job, int64_t row, NeighbourHeap<T> storage) {
    const PairList& pairs = job.pairs;
    Collector own{Neighbour<T>::none(), storage, 0, 0};
    if (job.collects != Collect::lists) own.limit = {sort_key_of(T(pairs.radius)), INT64_MAX};
    if (job.collects != Collect::keys) {
      own.heap.fill(own.limit);
      return own;
    }
    if (pairs.cutoffs) own.limit = static_cast<const Neighbour<T>*>(pairs.cutoffs)[row];
    const Range stored = pairs.stored(row);
    own.count = stored.begin;
    own.end = stored.end;
    if (stored.size() == 0) own.limit = {0, 0};
    if (stored.end < pairs.end_of(row)) {
      // The capacity ends within this row, so a heap keeps its lowest keys.
      own.heap = {static_cast<T*>(pairs.distances) + stored.begin, pairs.keys() + stored.begin, stored.size()};
      own.heap.fill({0, INT64_MAX});
    }
    return own;
  }

  CDIST_INLINE void offer(const Traversal& job, Neighbour<T> candidate) {
    if (!candidate.before(limit)) return;
    if (heap.k == 0) return take(job, candidate.index);
    const bool stores_keys = job.collects == Collect::keys;
    heap.offer({stores_keys ? 0 : candidate.key, candidate.index});
    if (!stores_keys) limit = heap.farthest();
    ++count;
  }

  // For a candidate that is known to count, if there is no heap.
  CDIST_INLINE void take(const Traversal& job, int64_t key) {
    if (count < end) job.pairs.keys()[count] = key;
    ++count;
  }

  // The estimate is the distance between the wrapped points. It is enough for a pair that is clearly within the radius,
  // unless pairs must be ranked.
  CDIST_INLINE void offer_image(const Traversal& job, int64_t row, int64_t col, const QueryImage<T>& from, T estimate) {
    const bool may_be_self = job.exclude_self && row == col;
    if (job.k > 0 || may_be_self || !(estimate + from.slack <= T(job.pairs.radius))) {
      const Lattice& lattice = *from.lattice;
      const Vector3 x = PairList::point_of<T>(job.pairs.x, row, job.x.features);
      const Vector3 y = PairList::point_of<T>(job.pairs.y, col, job.x.features);
      const Lattice::Pair pair = lattice.pair_of(lattice.wrap(x), lattice.wrap(y), from.image);
      if (may_be_self && pair.shift.sum_of_sizes() == 0) return;
      estimate = T(pair.length());
    }
    offer(job, {sort_key_of(estimate), col << kImageBits | from.code});
  }

  CDIST_INLINE void store_count(const Traversal& job, int64_t row) const {
    job.pairs.offsets[row] = job.k > 0 ? min(count, job.k) : count;
    if (job.k > 0) static_cast<Neighbour<T>*>(job.pairs.cutoffs)[row] = {limit.key, limit.index + (count >= job.k)};
  }

  // Moves the farthest neighbour that is left to its slot of the result. Slots must be taken from the last down.
  CDIST_INLINE void store_slot(const Traversal& job, int64_t row, int64_t first_index, int64_t slot) const {
    job.store_neighbour(row, slot, heap.pop(slot), first_index);
  }
};

}  // namespace cdist
