// A sorted list of one row's k nearest neighbours so far, which a warp keeps in shared memory.
#pragma once

#include "core/search.h"
#include "cuda/mainloop/sums.cuh"
#include "plan/shapes.h"

namespace cdist::cuda {

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned min_in_warp(unsigned key) { return __reduce_min_sync(kAllLanes, key); }
#endif

template <class R>
__device__ __forceinline__ R min_in_warp(R key) {
#pragma unroll
  for (int distance = plan::kWarp / 2; distance > 0; distance /= 2)
    key = min(key, __shfl_xor_sync(kAllLanes, key, distance));
  return key;
}

// The whole warp must call each member.
template <class T>
class NeighbourList {
 public:
  // If `continues`, starts from list number `list` of `from`. Otherwise it starts empty.
  __device__ __forceinline__ NeighbourList(Neighbour<T>* slots, int k, bool continues, const StoredLists<T>& from,
                                           int64_t list)
      : slots_(slots), k_(k) {
#pragma unroll 1
    for (int slot = lane(); slot < k; slot += plan::kWarp)
      slots[slot] = continues ? from.load(list * k + slot) : Neighbour<T>::none();
    __syncwarp();
    farthest_ = slots[k - 1];
  }

  __device__ __forceinline__ const Neighbour<T>& farthest() const { return farthest_; }

  // Each lane offers one candidate. Returns whether any was inserted. The nearest go first, so at most k are inserted
  // if the indices increase with the lane.
  __device__ __forceinline__ bool offer(Neighbour<T> candidate) {
    for (bool taken = false;; taken = true) {
      const bool nearer = candidate.before(farthest_);
      if (!__any_sync(kAllLanes, nearer)) return taken;
      const SortKey<T> minimum = min_in_warp(nearer ? candidate.key : kEmptyKey<T>);
      const int source = __ffs(__ballot_sync(kAllLanes, nearer && candidate.key == minimum)) - 1;
      insert({minimum, __shfl_sync(kAllLanes, candidate.index, source)});
      if (lane() == source) candidate = Neighbour<T>::none();
    }
  }

  __device__ __forceinline__ void store(const StoredLists<T>& to, int64_t list) const {
#pragma unroll 1
    for (int slot = lane(); slot < k_; slot += plan::kWarp) to.store(list * k_ + slot, slots_[slot]);
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % plan::kWarp; }

  // Shifts from the far end, so that each slot is read before it is overwritten.
  __device__ __forceinline__ void insert(const Neighbour<T>& nearer) {
#pragma unroll 1
    for (int first = (k_ - 1) & -plan::kWarp; first >= 0; first -= plan::kWarp) {
      const int slot = min(first + lane(), k_ - 1);
      const bool changes = first + lane() < k_ && nearer.before(slots_[slot]);
      const Neighbour<T> previous = slots_[max(slot - 1, 0)];
      __syncwarp();
      if (changes) slots_[slot] = slot > 0 && nearer.before(previous) ? previous : nearer;
    }
    __syncwarp();
    farthest_ = slots_[k_ - 1];
  }

  Neighbour<T>* slots_;
  int k_;
  Neighbour<T> farthest_;
};

}  // namespace cdist::cuda
