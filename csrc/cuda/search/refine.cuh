// Computes the direct distances from one row of x to any 32 rows of y, one per lane.
//
// A lane sums its features in the same order and the same runs as mainloop/tiles.cuh, so it reproduces bit for bit the
// distance behind a direct group bound.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {

// The whole warp must call each member. A lane with a negative column takes no part, and gets garbage.
template <class T>
class Refiner {
  static constexpr int kWidth = kVectorWidth<T>, kStep = plan::kRefineStepBytes / sizeof(T), kUnstaged = 4;
  static constexpr int kPitchBytes = (kStep + kWidth) * sizeof(T);

 public:
  // A few features of each lane's row, and then of x. The padding spreads the lanes' reads over all banks, and holds
  // the row's scaling, if it has one.
  struct alignas(plan::kVectorBytes) Stage {
    T rows[plan::kWarp + 1][kStep + kWidth];
    const void* sources[plan::kWarp];
  };

  // Column 0 starts `y_offset` elements into y, and its scaling is the first, if there are any.
  __device__ __forceinline__ Refiner(const T* x, const Points& y, int64_t y_offset, const RowScaling* scalings,
                                     int features, Stage& stage)
      : x_(x), scalings_(scalings), y_dtype_(y.dtype), features_(features), stage_(stage) {
    const int element_bytes = is_half() ? sizeof(HalfBits) : sizeof(T);
    y_ = opaque(static_cast<const char*>(y.data) + y_offset * element_bytes);
    y_stride_bytes_ = y.row_stride * element_bytes;
    is_aligned_ =
        (reinterpret_cast<uintptr_t>(y_) | y_stride_bytes_ | int64_t{features} * element_bytes) % plan::kVectorBytes ==
        0;
#pragma unroll
    for (int k = 0; k < kUnstaged; ++k) first_x_[k] = k < features ? __ldg(x + k) : T(0);
  }

  // Without this, a long row waits for DRAM at every step. It pays only if too few warps run to hide that latency.
  __device__ __forceinline__ void prefetch(int col) const {
    constexpr int kMaxBytes = 4096;
    const int bytes = min(features_, +kMaxBytes) * (is_half() ? sizeof(HalfBits) : sizeof(T));
    if (is_aligned_ && col >= 0 && features_ > 4 * kStep)
      prefetch_chunks(y_ + col * y_stride_bytes_, min(bytes, +kMaxBytes));
  }

  template <class Metric>
  __device__ __forceinline__ T distance(const Metric& metric, int col) const {
    // Only the squared distances of unit rows have scalings, and those are never computed again.
    const T sum = mainloop<Metric::kRun, Metric::kIsEuclidean>(
        col, [&](T sum, T a, T b) { return metric.accumulate(sum, a, b); });
    if constexpr (Metric::kRescales) {
      if (!(sum < metric.lowest || sum > metric.highest)) col = -1;
      if (__any_sync(kAllLanes, col >= 0)) {
        const T largest = mainloop<Chebyshev<T>::kRun>(
            col, [](T maximum, T a, T b) { return Chebyshev<T>().accumulate(maximum, a, b); });
        const typename Metric::Scale scale = Metric::scale(largest);
        T scaled = 0;
        if (__any_sync(kAllLanes, col >= 0 && largest != 0))
          scaled =
              mainloop<Metric::kRun>(col, [&](T sum, T a, T b) { return metric.scaled_accumulate(sum, a, b, scale); });
        if (col >= 0) return rescaled_distance(metric, largest, scaled);
      }
    }
    return metric.finalize(sum);
  }

 private:
  __device__ __forceinline__ bool is_half() const { return sizeof(T) == 4 && cdist::is_half(y_dtype_); }
  __device__ __forceinline__ bool is_scaled() const { return sizeof(T) == 4 && scalings_; }

  template <class Row, class Accumulate>
  __device__ __forceinline__ T low_dim_mainloop(Row own, Accumulate accumulate) const {
    T sum = 0;
#pragma unroll
    for (int k = 0; k < kUnstaged; ++k) sum = accumulate(sum, first_x_[k], k < features_ ? T(own[k]) : T(0));
    return sum;
  }

  template <int kRun, bool kMayScale = false, class Accumulate>
  __device__ __forceinline__ T mainloop(int col, Accumulate accumulate) const {
    const void* own = opaque(y_ + max(col, 0) * y_stride_bytes_);
    if (features_ <= kUnstaged) {
      if (!is_half()) return low_dim_mainloop(static_cast<const T*>(own), accumulate);
      const RowScaling scaling = scaling_or_identity(is_scaled() && features_ > 0 ? scalings_ + max(col, 0) : nullptr);
      return low_dim_mainloop(HalfRow{static_cast<const HalfBits*>(own), y_dtype_, scaling}, accumulate);
    }
    T total = 0, run = 0;
    const int lane = threadIdx.x % plan::kWarp;
    const unsigned active = __ballot_sync(kAllLanes, col >= 0);
    if (active == 0) return 0;
    stage_.sources[lane] = own;
    if (kMayScale && is_scaled()) copy_scaling(max(col, 0));
    __syncwarp();
#pragma unroll 1
    for (int begin = 0; begin < features_; begin += kStep) {
      const int count = min(features_ - begin, +kStep);
      copy_rows(active, begin, count);
      if (begin > 0 && begin % kRun == 0) compensated_add(total, run);
      wait_for_copies();
      __syncwarp();
      if (kMayScale && is_scaled()) scale_own_row();
      int k = 0;
#pragma unroll 4
      for (; k + kWidth <= count; k += kWidth) {
        T x[kWidth], y[kWidth];
        load_vector<kWidth>(x, &stage_.rows[plan::kWarp][k]);
        load_vector<kWidth>(y, &stage_.rows[lane][k]);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) run = accumulate(run, x[e], y[e]);
      }
#pragma unroll 1
      for (; k < count; ++k) run = accumulate(run, stage_.rows[plan::kWarp][k], stage_.rows[lane][k]);
      __syncwarp();
    }
    return run + total;
  }

  // Lanes run along the features. `active` has a bit for each lane whose row is wanted.
  __device__ __forceinline__ void copy_rows(unsigned active, int begin, int count) const {
    constexpr int kAtOnce = 8;
    const int lane = threadIdx.x % plan::kWarp, rows = plan::kWarp - __clz(active);
    const uint32_t first = shared_address(&stage_.rows[0][lane]);
    if (lane < count) copy_async(first + plan::kWarp * kPitchBytes, x_ + begin + lane);
    if (is_aligned_ && is_half()) return widen_vectors(active, begin, count);
    if (is_aligned_) return copy_vectors(active, begin, count);
    if (lane >= count) return;
    if (is_half()) return widen_rows(rows, begin + lane);
#pragma unroll 1
    for (int top = 0; top < rows; top += kAtOnce) {
      const void* sources[kAtOnce];
#pragma unroll
      for (int r = 0; r < kAtOnce; r += 2) load_vector<2>(sources + r, stage_.sources + top + r);
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r)
        copy_async(first + (top + r) * kPitchBytes, static_cast<const T*>(sources[r]) + (begin + lane));
    }
  }

  // A few adjacent lanes take a row, one vector each.
  __device__ __forceinline__ void copy_vectors(unsigned active, int begin, int count) const {
    constexpr int kRowLanes = kStep / kWidth, kAtOnce = plan::kWarp / kRowLanes;
    const int lane = threadIdx.x % plan::kWarp, row = lane / kRowLanes, k = lane % kRowLanes * kWidth;
    const uint32_t first = shared_address(&stage_.rows[row][k]);
#pragma unroll
    for (int top = 0; top < plan::kWarp; top += kAtOnce) {
      const T* const source = static_cast<const T*>(stage_.sources[top + row]) + (begin + k);
      if (k < count && (active >> (top + row) & 1))
        copy_async(first + top * kPitchBytes, reinterpret_cast<const Vector<T, kWidth>*>(source));
    }
  }

  __device__ __forceinline__ void widen_vectors(unsigned active, int begin, int count) const {
    constexpr int kHalves = kVectorWidth<HalfBits>, kRowLanes = kStep / kHalves, kAtOnce = plan::kWarp / kRowLanes;
    const int lane = threadIdx.x % plan::kWarp, row = lane / kRowLanes, k = lane % kRowLanes * kHalves;
    if (k >= count) return;
    uint32_t pairs[kRowLanes][kHalves / 2] = {};
#pragma unroll
    for (int n = 0; n < kRowLanes; ++n) {
      const HalfBits* const source = static_cast<const HalfBits*>(stage_.sources[n * kAtOnce + row]) + (begin + k);
      if (active >> (n * kAtOnce + row) & 1) load_vector_once(pairs[n], reinterpret_cast<const uint32_t*>(source));
    }
#pragma unroll
    for (int n = 0; n < kRowLanes; ++n) {
      T values[kHalves];
#pragma unroll
      for (int e = 0; e < kHalves; ++e) values[e] = widened(HalfBits(pairs[n][e / 2] >> (e % 2 * 16)), y_dtype_);
#pragma unroll
      for (int e = 0; e < kHalves; e += kWidth)
        store_vector<kWidth>(&stage_.rows[n * kAtOnce + row][k + e], values + e);
    }
  }

  __device__ __forceinline__ void widen_rows(int rows, int feature) const {
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (int top = 0; top < rows; top += kAtOnce) {
      HalfBits bits[kAtOnce];
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r)
        bits[r] = __ldg(static_cast<const HalfBits*>(stage_.sources[top + r]) + feature);
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r) stage_.rows[top + r][threadIdx.x % plan::kWarp] = widened(bits[r], y_dtype_);
    }
  }

  __device__ __forceinline__ void copy_scaling(int col) const {
    const uint32_t padding = shared_address(&stage_.rows[threadIdx.x % plan::kWarp][kStep]);
#pragma unroll
    for (int n = 0; n < kScalingFloats; ++n)
      copy_async(padding + n * sizeof(float), reinterpret_cast<const float*>(scalings_ + col) + n);
  }

  // This is a step of its own, so that the loop over the features is the same for rows of every type.
  __device__ __forceinline__ void scale_own_row() const {
    static_assert(sizeof(RowScaling) == sizeof(T) * kWidth);
    T* const row = stage_.rows[threadIdx.x % plan::kWarp];
    T values[kWidth];
    load_vector<kWidth>(values, row + kStep);
    RowScaling scaling;
    memcpy(&scaling, values, sizeof scaling);
#pragma unroll 2
    for (int k = 0; k < kStep; k += kWidth) {
      load_vector<kWidth>(values, row + k);
#pragma unroll
      for (T& value : values) value = scaling(value);
      store_vector<kWidth>(row + k, values);
    }
  }

  const T* x_;
  const RowScaling* scalings_;
  const char* y_;
  int64_t y_stride_bytes_;
  Dtype y_dtype_;
  int features_;
  bool is_aligned_;  // whether rows can be loaded as vectors
  Stage& stage_;
  T first_x_[kUnstaged];
};

}  // namespace cdist::cuda
