// The sums from each lane's query to the points of a leaf, and to a box. A pair's sum has the bits that
// search/refine.cuh gives it.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {

// The first few features of a query are in registers, padded with zeros, and the others in shared memory. Rows with
// more features than a tree can have pass through both in steps. The whole warp must call sum_leaf. Y is the type in
// which the tree's rows are stored.
template <class Metric, class Y, class T = typename Metric::Real>
class LeafSums {
  static constexpr int kHeld = plan::kHeldFeatures, kStaged = int(kMaxTreeFeatures), kLanes = plan::kWarp, kAtOnce = 8;

 public:
  __device__ __forceinline__ LeafSums(const Metric& metric, const Tree& tree, char* of_warp)
      : metric_(metric), tree_(tree), rows_(reinterpret_cast<uint32_t*>(of_warp)) {}

  // Takes at most one step of features. Missing ones count as 0.
  __device__ __forceinline__ void load_query(const T* query, int count) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) held_[k] = k < count ? query[k] : T(0);
#pragma unroll 4
    for (int k = kHeld; k < count; ++k) staged_query(k) = query[k];
  }
  __device__ __forceinline__ void hold_query(const Vector3& query) {
    static_assert(kHeld == kLatticeAxes);
#pragma unroll
    for (int k = 0; k < kHeld; ++k) held_[k] = k < tree_.features ? T(query[k]) : T(0);
  }

  struct ToBox {
    T sum, gap;  // the gap is the largest along any axis
  };

  __device__ __forceinline__ ToBox to_box(const T* low) const {
    const int features = int(tree_.features);
    const T* const high = low + features;
    ToBox to{0, 0};
    const auto add = [&](T query, T from, T until) {
      const T nearest = fmin(fmax(query, from), until);
      to = {metric_.accumulate(to.sum, query, nearest), fmax(to.gap, magnitude(query - nearest))};
    };
#pragma unroll
    for (int k = 0; k < kHeld; ++k) add(held_[k], k < features ? low[k] : T(0), k < features ? high[k] : T(0));
#pragma unroll 2
    for (int k = kHeld; k < features; ++k) add(staged_query(k), low[k], high[k]);
    return to;
  }

  // Returns a bit for each point of the leaf whose sum does not exceed the bound.
  __device__ __forceinline__ uint32_t sum_leaf(Range leaf, const T* query, T bound) {
    const int64_t features = tree_.features, own_slot = min(leaf.begin + lane(), leaf.end - 1);
    const auto own_point = stored_row<Y>(tree_.points, own_slot);
    Totals<T, 1, kAtOnce> totals[kLanes / kAtOnce];
    uint32_t candidates = 0;
#pragma unroll 1
    for (int64_t begin = 0; begin == 0 || begin < features; begin += kStaged) {
      const int count = int(min<int64_t>(features - begin, kStaged));
      __syncwarp();
      if (tree_.rows) rows_[lane()] = tree_.rows[own_slot];
#pragma unroll
      for (int k = 0; k < kHeld; ++k) points()[k * kLanes + lane()] = k < count ? own_point[begin + k] : T(0);
#pragma unroll 4
      for (int k = kHeld; k < count; ++k) points()[k * kLanes + lane()] = own_point[begin + k];
      if (features > kStaged) load_query(query + begin, count);
      __syncwarp();
      if (features <= kHeld) {
#pragma unroll
        for (int first = 0; first < kLanes; first += kAtOnce) {
          T sums[1][kAtOnce] = {};
          add_held(sums[0], first);
          candidates |= within(sums[0], bound) << first;
        }
        break;
      }
#pragma unroll 1
      for (int first = 0; first < kLanes; first += kAtOnce) {
        T sums[1][kAtOnce];
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) sums[0][n] = begin > 0 ? stored_sum(first + n) : T(0);
        if (Metric::kAdds && begin > 0 && begin % Metric::kRun == 0)
          totals[first / kAtOnce].absorb(sums, begin == Metric::kRun);
        add_held(sums[0], first);
#pragma unroll 4
        for (int k = kHeld; k < count; ++k) add_feature(sums[0], staged_query(k), k, first);
        if (begin + count == features) {
          if (Metric::kAdds && features > Metric::kRun) totals[first / kAtOnce].add_to(sums);
          candidates |= within(sums[0], bound) << first;
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) stored_sum(first + n) = sums[0][n];
      }
    }
    return candidates & kAllLanes >> (kLanes - leaf.size());
  }

  // For point n of the last leaf. With few features, computing a sum again costs less than storing them all.
  __device__ __forceinline__ T sum_of(int n) const {
    if (tree_.features > kHeld) return stored_sum(n);
    T sum = 0;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) sum = metric_.accumulate(sum, held_[k], points()[k * kLanes + n]);
    return sum;
  }
  // It may be false for equal rows with more features than the registers hold.
  __device__ __forceinline__ bool equals_query(int n) const {
    bool is_equal = tree_.features <= kHeld;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) is_equal &= held_[k] == points()[k * kLanes + n];
    return is_equal;
  }
  __device__ __forceinline__ int64_t row_of(Range leaf, int n) const { return tree_.rows ? rows_[n] : leaf.begin + n; }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }

  // walk_shared_bytes adds up these arrays.
  __device__ __forceinline__ T* points() const { return reinterpret_cast<T*>(rows_ + kLanes); }
  __device__ __forceinline__ T& stored_sum(int n) const { return points()[(kStaged + n) * kLanes + lane()]; }
  __device__ __forceinline__ T& staged_query(int k) const { return stored_sum(kLanes + k - kHeld); }

  __device__ __forceinline__ void add_feature(T (&sums)[kAtOnce], T query, int k, int first) const {
    T others[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; n += kVectorWidth<T>)
      load_vector<kVectorWidth<T>>(others + n, points() + k * kLanes + first + n);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) sums[n] = metric_.accumulate(sums[n], query, others[n]);
  }
  __device__ __forceinline__ void add_held(T (&sums)[kAtOnce], int first) const {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) add_feature(sums, held_[k], k, first);
  }
  static __device__ __forceinline__ uint32_t within(const T (&sums)[kAtOnce], T bound) {
    uint32_t bits = 0;
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (!(sums[n] > bound)) bits |= 1u << n;
    }
    return bits;
  }

  const Metric& metric_;
  const Tree& tree_;
  uint32_t* const rows_;
  T held_[kHeld] = {};
};

}  // namespace cdist::cuda
