// A sorted list of one row's k nearest neighbours so far, which a block keeps in global memory.
//
// Candidates are gathered in a buffer in shared memory. A full buffer is sorted, and merged into the list in place.
#pragma once

#include "core/search.h"
#include "cuda/mainloop/sums.cuh"
#include "plan/shapes.h"

namespace cdist::cuda {

// A neighbour whose column counts from the block's first, so that it takes half the room in float32.
template <class T>
struct alignas(2 * sizeof(T)) Candidate {
  SortKey<T> key;
  int col;

  static __device__ __forceinline__ Candidate none() { return {kEmptyKey<T>, 0}; }
  __device__ __forceinline__ bool before(const Candidate& other) const {
    return (key < other.key) | ((key == other.key) & (col < other.col));
  }
};

// A bitonic sort by the whole block. Every exchange moves the nearer entry down, so none involves the padding up to a
// power of two.
template <class T>
__device__ __forceinline__ void sort_candidates(Candidate<T>* buffer, int count) {
  constexpr int kThreads = plan::kLongSelectThreads, kAtOnce = 2;
#pragma unroll 1
  for (int sorted = 1; sorted < count; sorted *= 2) {
#pragma unroll 1
    for (int distance = sorted; distance > 0; distance /= 2) {
      // Short exchanges stay among the entries of one warp.
      if (distance >= plan::kWarp || sorted == 1) {
        __syncthreads();
      } else {
        __syncwarp();
      }
      const int flipped = distance == sorted ? 2 * distance - 1 : distance;
      const auto low_of = [&](int pair) { return 2 * pair - (pair & (distance - 1)); };
#pragma unroll 1
      for (int first = threadIdx.x; low_of(first) < count; first += kAtOnce * kThreads) {
        Candidate<T> lower[kAtOnce], upper[kAtOnce];
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int low = low_of(first + n * kThreads), high = low ^ flipped;
          lower[n] = upper[n] = Candidate<T>::none();
          if (high < count) lower[n] = buffer[low], upper[n] = buffer[high];
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int low = low_of(first + n * kThreads);
          if (upper[n].before(lower[n])) buffer[low] = upper[n], buffer[low ^ flipped] = lower[n];
        }
      }
    }
  }
  __syncthreads();
}

// The whole block must call each member.
template <class T>
class LongList {
 public:
  static constexpr int kThreads = plan::kLongSelectThreads, kCapacity = plan::long_buffer_capacity(sizeof(T));
  using Buffer = Candidate<T>[kCapacity];
  using Tile = Neighbour<T>[plan::kListTile];  // in use only during flush

  // No slot from `held` on holds a neighbour yet. If that is 0, the list starts empty.
  __device__ __forceinline__ LongList(const StoredLists<T>& slots, int k, int held, int64_t first_col, Buffer& buffer,
                                      Tile& tile)
      : slots_(slots), k_(k), held_(held), first_col_(first_col), buffer_(buffer), tile_(tile) {
#pragma unroll 1
    for (int slot = threadIdx.x; held == 0 && slot < k; slot += kThreads) slots.store(slot, Neighbour<T>::none());
    farthest_ = held < k ? Neighbour<T>::none() : slots.load(k - 1);
  }

  // As of the last flush.
  __device__ __forceinline__ const Neighbour<T>& farthest() const { return farthest_; }

  // Each thread offers one candidate. Returns whether the buffer must be flushed before the next call.
  __device__ __forceinline__ bool offer(bool exists, Candidate<T> candidate) {
    const Scan scan = block_scan<kThreads>(exists);
    if (exists) buffer_[count_ + scan.before] = candidate;
    count_ += scan.total;
    return count_ + kThreads > kCapacity;
  }

  // An entry's new slot is its old one plus the number of candidates before it. Entries only move up, so the tiles of
  // the list are taken from its far end.
  __device__ __forceinline__ void flush() {
    if (count_ == 0) return;
    sort_candidates(buffer_, count_);
    int unplaced = min(count_, k_);
#pragma unroll 1
    for (int low = max(held_ - 1, 0) & -plan::kListTile; unplaced > 0; low -= plan::kListTile) {
      const int entries = min(held_ - low, +plan::kListTile);
      for (int n = threadIdx.x; n < entries; n += kThreads) tile_[n] = slots_.load(low + n);
      __syncthreads();
      const auto candidates_before = [&](const Neighbour<T>& entry) {
        return partition_point(unplaced, [&](int n) { return at(n).before(entry); });
      };
#pragma unroll 1
      for (int n = threadIdx.x; n < entries; n += kThreads) put(low + n + candidates_before(tile_[n]), tile_[n]);
      const int below = low > 0 ? candidates_before(tile_[0]) : 0;
#pragma unroll 1
      for (int n = below + threadIdx.x; n < unplaced; n += kThreads) {
        const Neighbour<T> candidate = at(n);
        put(low + n + partition_point(entries, [&](int e) { return tile_[e].before(candidate); }), candidate);
      }
      unplaced = below;
      __syncthreads();
    }
    held_ = min(held_ + count_, k_);
    count_ = 0;
    farthest_ = slots_.load(k_ - 1);
  }

 private:
  __device__ __forceinline__ Neighbour<T> at(int n) const { return {buffer_[n].key, first_col_ + buffer_[n].col}; }
  __device__ __forceinline__ void put(int slot, const Neighbour<T>& entry) const {
    if (slot < k_) slots_.store(slot, entry);
  }

  StoredLists<T> slots_;
  int k_, held_, count_ = 0;
  int64_t first_col_;
  Buffer& buffer_;
  Tile& tile_;
  Neighbour<T> farthest_;
};

}  // namespace cdist::cuda
