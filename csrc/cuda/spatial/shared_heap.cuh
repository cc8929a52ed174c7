// One lane's nearest candidates so far, as a heap in shared memory with the farthest on top. Indices have 32 bits.
#pragma once

#include "core/search.h"
#include "cuda/mainloop/sums.cuh"
#include "plan/shapes.h"

namespace cdist::cuda {

// Slots count from 1, so that a slot's two children are adjacent and take one load. The lanes' pairs of slots are
// interleaved, so that they fall into different banks.
template <class T>
class SharedHeap {
 public:
  // The whole warp must construct it. Without the shuffle, ptxas would read the lane's number again at each level.
  __device__ __forceinline__ explicit SharedHeap(char* of_warp)
      : pairs_(reinterpret_cast<Pair*>(of_warp) + __shfl_sync(kAllLanes, threadIdx.x % plan::kWarp, threadIdx.x)) {}

  __device__ __forceinline__ Neighbour<T> at(int slot) const { return {entry(slot).key, entry(slot).index}; }
  __device__ __forceinline__ void put(int slot, Neighbour<T> neighbour) const {
    entry(slot) = {uint32_t(neighbour.index), neighbour.key};
  }

  // An only child gets a sibling that is never the farther one.
  __device__ __forceinline__ void end_at(int size) const {
    if (size % 2 == 0) put(size + 1, {0, 0});
  }

  __device__ __forceinline__ void replace_top(Neighbour<T> nearer, int size) const {
    const Entry own{uint32_t(nearer.index), nearer.key};
    Entry* hole = &entry(1);
#pragma unroll 1
    for (int slot = 1; slot <= size / 2;) {
      Pair& stored = pairs_[slot * plan::kWarp];
      const Pair children = stored;
      const bool takes_second = children.of[0].before(children.of[1]);
      const Entry child = takes_second ? children.of[1] : children.of[0];
      if (!own.before(child)) break;
      *hole = child;
      hole = stored.of + takes_second;
      slot = 2 * slot + takes_second;
    }
    *hole = own;
  }

  // Removes the farthest from a heap of this size.
  __device__ __forceinline__ Neighbour<T> pop(int size) const {
    const Neighbour<T> top = at(1), last = at(size);
    end_at(size - 1);
    replace_top(last, size - 1);
    return top.key == kEmptyKey<T> ? Neighbour<T>::none() : top;
  }

 private:
  struct alignas(2 * sizeof(T)) Entry {
    uint32_t index;
    SortKey<T> key;

    __device__ __forceinline__ bool before(const Entry& other) const {
      if constexpr (sizeof(T) == 4) {
        return (uint64_t{key} << 32 | index) < (uint64_t{other.key} << 32 | other.index);
      } else {
        return (key < other.key) | ((key == other.key) & (index < other.index));
      }
    }
  };
  struct alignas(plan::kVectorBytes) Pair {
    Entry of[2];
  };

  __device__ __forceinline__ Entry& entry(int slot) const {
    return pairs_[unsigned(slot) / 2 * plan::kWarp].of[unsigned(slot) % 2];
  }

  Pair* pairs_;
};

}  // namespace cdist::cuda
