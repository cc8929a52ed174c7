// Rules out columns by their first few features, for a row in a cluster that is too tight for the GEMM's bounds.
//
// Such a row must refine every group that holds a member of its cluster. The other columns of those groups are so far
// away that a single term of their sum exceeds the limit, and finding that takes one sector instead of a whole row.
#pragma once

#include "cuda/search/row_candidates.cuh"

namespace cdist::cuda {

// The whole warp must call each member.
template <class T>
class Screen {
  static constexpr int kFeatures = 4, kColsInLoad = kWarp / kFeatures, kLoads = plan::kScreenedCols / kColsInLoad;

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
    const T own = row_of<T>(problem_.x, row_.at.x, place_.row)[lane % kFeatures], limit = metric.sum_bound(farthest);
    const int64_t y_offset = row_.at.y + row_.first_col * problem_.y.row_stride + lane % kFeatures;
#pragma unroll 1
    for (; count_ < kWarp && first < queued << row_.group_bits; first += plan::kScreenedCols) {
      int cols[kLoads];
      T others[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        cols[n] = row_.column(queue, queued, first + n * kColsInLoad + lane / kFeatures);
        others[n] = coordinate_of<T>(problem_.y, y_offset + max(cols[n], 0) * problem_.y.row_stride);
      }
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        unsigned near = __ballot_sync(kAllLanes, cols[n] >= 0 && !(metric.accumulate(0, own, others[n]) > limit));
        near &= near >> 1;
        near &= near >> 2 & 0x11111111;  // the first lane of each column whose features are all near
        if (near >> lane & 1)
          kept_[count_ + __popc(near & ((1u << lane) - 1))] = first + n * kColsInLoad + lane / kFeatures;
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
  const Problem& problem_;
  const RowCandidates<T>& row_;
  const RowPlace& place_;
  Kept& kept_;
  int count_ = 0;
};

}  // namespace cdist::cuda
