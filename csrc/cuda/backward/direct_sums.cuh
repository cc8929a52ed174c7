// Computes the gradient terms of the pairs that fail gradient_gemm's guard directly, and sums them in shared memory.
//
// A warp takes a few of its rows at a time, each against its own flagged columns. Lanes run along the features.
#pragma once

#include "cuda/backward/pair_reader.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {

template <class T, int kFeatures>
class DirectSums {
 public:
  __device__ __forceinline__ explicit DirectSums(T* values) : values_(values) {}

  // flagged[h] has a bit for each of this thread's columns that must be recomputed in row g + 8 * h.
  template <class Reader>
  __device__ __forceinline__ void add(unsigned (&flagged)[2], const Reader& grad_output_reader,
                                      const Reader& distance_reader, const Problem& problem, const Window& window,
                                      int64_t first_feature) {
    const int lane = threadIdx.x % plan::kWarp;
    if (!used_) {
#pragma unroll 4
      for (int e = lane; e < plan::kWarpRows * kFeatures; e += plan::kWarp) values_[e] = 0;
      used_ = true;
    }
#pragma unroll
    for (unsigned& columns : flagged) {
      columns |= __shfl_xor_sync(kAllLanes, columns, 1);
      columns |= __shfl_xor_sync(kAllLanes, columns, 2);
    }
    const Euclidean<T> metric(problem.metric);
#pragma unroll 1
    for (int top = 0; top < window.rows; top += kRows) {
      unsigned of_row[kRows], columns = 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        columns |= of_row[r] = __shfl_sync(kAllLanes, top < 8 ? flagged[0] : flagged[1], (top % 8 + r) * 4);
      if (!columns) continue;

      // Here each lane has one column. Pairs that are not flagged get zero weight.
      T grad_output[kRows], distances[kRows];
      const auto needs_recompute = [&](int r) -> bool { return of_row[r] >> lane & 1; };
      grad_output_reader.read_column(grad_output, top, lane, needs_recompute);
      distance_reader.read_column(distances, top, lane, needs_recompute);
      const FastPath<Euclidean<T>> fast{metric};
      bool is_valid = true;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (metric.squared) distances[r] = 1;
        is_valid &= fast.is_valid(fast.grad_coefficient(grad_output[r], distances[r]), grad_output[r], distances[r]);
      }
      if (__all_sync(kAllLanes, is_valid)) {
        add_rows<kInFlight>(fast, grad_output, distances, of_row, problem, window, top, first_feature);
      } else {
        add_rows<1>(metric, grad_output, distances, of_row, problem, window, top, first_feature);
      }
    }
  }

  // Subtracts these sums from the GEMM's accumulators, which hold the negative part of the gradient, and resets them.
  template <int kGroups>
  __device__ __forceinline__ void move_into(T (&sums)[kGroups][kWarpSums]) {
    if (!used_) return;
    __syncwarp();
#pragma unroll
    for (int e = 0; e < kGroups * kWarpSums; ++e) sums[e / kWarpSums][e % kWarpSums] -= at(e);
    __syncwarp();
    used_ = false;
  }

  // Reuses this shared memory to stage the finished accumulators, as [row][feature].
  template <int kGroups>
  __device__ __forceinline__ const T* hold(const T (&sums)[kGroups][kWarpSums]) {
#pragma unroll
    for (int e = 0; e < kGroups * kWarpSums; e += 2) store_vector<2>(&at(e), &sums[e / kWarpSums][e % kWarpSums]);
    __syncwarp();
    return values_;
  }

 private:
  static constexpr int kRows = kFeatures * sizeof(T) <= 512 ? 4 : 2;  // limited by the GEMM's register use
  static constexpr int kOwn = kVectorWidth<T>, kInFlight = 2;

  __device__ __forceinline__ T& at(int e) { return values_[sum_row(e) * kFeatures + sum_col(e)]; }

  static __device__ __forceinline__ bool any_left(const unsigned (&columns)[kRows]) {
    unsigned all = 0;
#pragma unroll
    for (const unsigned of_row : columns) all |= of_row;
    return all;
  }

  template <int kRounds, class Rule>
  __device__ __forceinline__ void add_rows(const Rule& rule, const T (&grad_output)[kRows], const T (&distances)[kRows],
                                           const unsigned (&of_row)[kRows], const Problem& problem,
                                           const Window& window, int top, int64_t first_feature) {
    typename Rule::Coefficient own[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) own[r] = rule.grad_coefficient(grad_output[r], distances[r]);
    const int lane = threadIdx.x % plan::kWarp,
              features = int(min<int64_t>(kFeatures, problem.features - first_feature));
#pragma unroll 1
    for (int left = 0; left < features; left += kOwn * plan::kWarp) {
      const T* own_rows = opaque(row_of<T>(problem.x, window.at.x, window.first_row) + first_feature + left + lane);
      const T* others = opaque(row_of<T>(problem.y, window.at.y, window.first_col) + first_feature + left + lane);
      const auto load_row = [&](T(&to)[kOwn], const T* first, const Points& points, int row) {
        const T* from = opaque(first + row * int(points.row_stride));
#pragma unroll
        for (int k = 0; k < kOwn; ++k) {
          if (left + lane + k * plan::kWarp < features) to[k] = __ldg(from + k * plan::kWarp);
        }
      };
      T x[kRows][kOwn] = {}, y[kRounds][kRows][kOwn] = {}, sums[kRows][kOwn] = {};
      unsigned columns[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        load_row(x[r], own_rows, problem.x, min(top + r, window.rows - 1));
        columns[r] = of_row[r];
      }
#pragma unroll 1
      while (any_left(columns)) {
        // A row with no columns left reads column 0 with zero weight, so that the loads need no branches.
        typename Rule::Coefficient weights[kRounds][kRows];
#pragma unroll
        for (int e = 0; e < kRounds * kRows; ++e) {
          const int n = e / kRows, r = e % kRows, col = 31 - __clz(columns[r] | 1);
          load_row(y[n][r], others, problem.y, col);
#pragma unroll
          for (int part = 0; part < own[r].kSize; ++part)
            weights[n][r].part[part] = __shfl_sync(kAllLanes, columns[r] ? own[r].part[part] : T(0), col);
          columns[r] &= ~(1u << col);
        }
#pragma unroll
        for (int e = 0; e < kRounds * kRows; ++e) {
          const int n = e / kRows, r = e % kRows;
#pragma unroll
          for (int k = 0; k < kOwn; ++k)
            sums[r][k] = rule.accumulate_gradient(sums[r][k], x[r][k], y[n][r][k], weights[n][r]);
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int k = 0; k < kOwn; ++k) values_[(top + r) * kFeatures + left + k * plan::kWarp + lane] += sums[r][k];
      }
    }
  }

  T* values_;
  bool used_ = false;
};

}  // namespace cdist::cuda
