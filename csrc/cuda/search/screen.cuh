// Rules out columns by their first few features, for a row in a cluster that is too tight for the GEMM's bounds.
//
// Such a row must refine every group that holds a member of its cluster. The other columns of those groups are so far
// away that the first terms of their sum exceed the limit, and finding that takes one sector instead of a whole row.
#pragma once

#include "cuda/search/row_candidates.cuh"

namespace cdist::cuda {

// The whole warp must call each member.
template <class T>
class Screen {
  static constexpr int kFeatures = kVectorWidth<T>, kLoads = plan::kScreenedCols / kWarp;

 public:
  // Slots of the queued groups that have passed and are not yet refined.
  using Kept = uint16_t[kWarp + plan::kScreenedCols];

  __device__ __forceinline__ Screen(const Problem& problem, const RowCandidates<T>& row, const RowPlace& place,
                                    Kept& kept)
      : problem_(problem), row_(row), place_(place), kept_(kept) {}

  // Whether the farthest neighbour so far is much nearer than the point on which the row is centred.
  __device__ __forceinline__ bool applies(T farthest) const {
    return 16 * (problem_.metric.squared ? farthest : farthest * farthest) < row_.x_norm;
  }

  __device__ __forceinline__ bool is_empty() const { return count_ == 0; }

  // Screens the queue's slots from `first` on until a warp's worth has passed. Returns one for each lane, or -1.
  template <class Metric>
  __device__ __forceinline__ int next_slot(const Metric& metric, T farthest, const int* queue, int queued, int& first) {
    const int lane = threadIdx.x % kWarp;
    const T limit = metric.sum_bound(farthest);
    const bool is_half = sizeof(T) == 4 && problem_.y.is_half();
#pragma unroll 1
    for (; count_ < kWarp && first < queued << row_.group_bits; first += plan::kScreenedCols) {
      int cols[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) cols[n] = row_.column(queue, queued, first + n * kWarp + lane);
      T others[kLoads][kFeatures];
      if (is_half) {
        load_columns<HalfBits>(others, cols);
      } else {
        load_columns<T>(others, cols);
      }
      const T* const x = row_of<T>(problem_.x, row_.at.x, place_.row);
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        T sum = 0;
#pragma unroll
        for (int k = 0; k < kFeatures; ++k) sum = metric.accumulate(sum, __ldg(x + k), others[n][k]);
        const unsigned near = __ballot_sync(kAllLanes, cols[n] >= 0 && !(sum > limit));
        if (near >> lane & 1) kept_[count_ + __popc(near & ((1u << lane) - 1))] = first + n * kWarp + lane;
        count_ += __popc(near);
      }
    }
    __syncwarp();
    const int taken = min(count_, +kWarp);
    count_ -= taken;
    const int slot = lane < taken ? kept_[count_ + lane] : -1;
    __syncwarp();
    return slot;
  }

 private:
  // The first features of each column that is not negative.
  template <class Y>
  __device__ __forceinline__ void load_columns(T (&features)[kLoads][kFeatures], const int (&cols)[kLoads]) const {
    const Points& y = problem_.y;
    const Y* const first = row_of<Y>(y, row_.at.y, row_.first_col);
    Y stored[kLoads][kFeatures] = {};
    if ((reinterpret_cast<uintptr_t>(first) / sizeof(Y) | y.row_stride) % kFeatures == 0) {
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        if (cols[n] >= 0) load_vector<kFeatures>(stored[n], first + cols[n] * y.row_stride);
      }
    } else {
#pragma unroll
      for (int e = 0; e < kLoads * kFeatures; ++e) {
        const int n = e / kFeatures, k = e % kFeatures;
        if (cols[n] >= 0) stored[n][k] = first[cols[n] * y.row_stride + k];
      }
    }
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      const RowScaling scaling = scaling_or_identity(problem_.y_scaling(row_.at, row_.first_col + max(cols[n], 0)));
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) {
        const T coordinate = widened(stored[n][k], y.dtype);
        features[n][k] = sizeof(Y) == 2 ? scaling(coordinate) : coordinate;
      }
    }
  }

  const Problem& problem_;
  const RowCandidates<T>& row_;
  const RowPlace& place_;
  Kept& kept_;
  int count_ = 0;
};

}  // namespace cdist::cuda
