// sums[i, j] = the metric's accumulate(x[i, k], y[j, k]) over every feature k, for one block of pairs.
//
// Column tiles: each lane holds a column. A run of y's features is transposed into a panel, and a register tile of
// kTileRows rows by two vectors of columns iterates over it.
// Skinny: each lane holds a feature, and nothing is copied. This is for blocks too thin to be worth a transposition.
//
// Each run of at most 128 terms is added to a compensated total. So the relative error of a sum is at most about 135
// roundings (8.1e-6 in float32) beyond that of a term, for any number of features. Within a kernel, every pair takes
// the same operations in the same order wherever it lies, which makes cdist(x, x) bitwise symmetric.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/runs.h"
#include "cpu/storage.h"
#include "cpu/workers.h"
#include "metrics/metrics.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct ForwardScratch {
  alignas(kVectorBytes) T sums[kSumsBytes / sizeof(T)], runs[kSumsBytes / sizeof(T)], panel[kPanelBytes / sizeof(T)];
};
static_assert(sizeof(ForwardScratch<float>) <= kForwardScratchBytes);

// panel[vector of columns, feature, lane], with zeros past the last column.
template <class T>
CDIST_NOINLINE void pack_panel(const Rows<T> y, T* panel) {
  constexpr int kWidth = kLanes<T>;
  const int64_t k_size = y.features;
  for (int64_t j = 0; j < y.count; j += kWidth) {
    for (int64_t k = 0; k < k_size; k += kWidth) {
      Vector<T> square[kWidth];
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        square[n] = j + n < y.count ? load_up_to(y[j + n] + k, k_size - k) : Vector<T>{};
      }
      transpose(square);
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        if (k + n < k_size) store(panel + j * k_size + (k + n) * kWidth, square[n]);
      }
    }
  }
}

template <int kRows, int kVectors, class Metric, class T>
CDIST_INLINE void sum_tile(const Metric& metric, const T* x, int64_t x_stride, const T* panel, int64_t k_size,
                           RunPlace place, T* totals, T* runs, int64_t stride) {
  constexpr int kWidth = kLanes<T>;
  Vector<T> sums[kRows][kVectors];
  for_each_cell<kRows, kVectors>(
      [&](int r, int v) CDIST_INLINE_LAMBDA { sums[r][v] = resume_run(place, runs + r * stride + v * kWidth); });
  for (int64_t k = 0; k < k_size; ++k) {
    Vector<T> y[kVectors];
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) y[v] = load(panel + (v * k_size + k) * kWidth);
    CDIST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector<T> coordinate = splat(x[r * x_stride + k]);
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = metric.accumulate(sums[r][v], coordinate, y[v]);
    }
  }
  for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA {
    const int64_t at = r * stride + v * kWidth;
    end_run<Metric::kAdds>(place, sums[r][v], totals + at, runs + at);
  });
}

// `stride` is a whole number of vectors.
template <class Metric, class T>
CDIST_NOINLINE void sum_by_column_tiles(const Metric metric, const Rows<T> x, const Rows<T> y, Worker& worker,
                                        int64_t stride) {
  constexpr int kPanelK = min(Metric::kRun, kMaxPanelK);
  ForwardScratch<T>& scratch = worker.scratch<ForwardScratch<T>>();
  T *const sums = scratch.sums, *const runs = scratch.runs, *const panel = scratch.panel;
  for (int64_t k = 0; k < x.features && !worker.is_interrupted(); k += kPanelK) {
    const int64_t k_size = min<int64_t>(kPanelK, x.features - k);
    const RunPlace place{k == 0, k + k_size == x.features};
    pack_panel(y.sliced({k, k + k_size}), panel);
    Prefetcher next_x, next_y;
    if (!place.last) {
      const Range next{k + k_size, min(k + k_size + kPanelK, x.features)};
      const int64_t tiles = ceil_div(x.count, Metric::kTileRows) * ceil_div(y.count, 2 * kLanes<T>);
      next_x = {x.sliced(next), tiles};
      next_y = {y.sliced(next), tiles};
    }
    for_each_tile<Metric::kTileRows>(0, x.count, [&](int64_t i, auto rows) CDIST_INLINE_LAMBDA {
      for_each_tile<2>(0, ceil_div(y.count, kLanes<T>), [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
        next_x.advance();
        next_y.advance();
        const int64_t j = vector * kLanes<T>, at = i * stride + j;
        sum_tile<decltype(rows)::value, decltype(vectors)::value>(metric, x[i] + k, x.stride, panel + j * k_size,
                                                                  k_size, place, sums + at, runs + at, stride);
      });
    });
  }
}

// Polling would cost a few percent on short rows, and a block of short rows finishes quickly anyway.
template <class T>
CDIST_INLINE bool is_interrupted_in_row(Worker& worker, const Rows<T>& rows) {
  constexpr int64_t kLongRow = 2048;
  return rows.features > kLongRow && worker.is_interrupted();
}

template <int kGroup, class Metric, class V>
CDIST_INLINE Lane<V> reduce_lanes(const Metric& metric, V sums) {
  const V even = interleave<kGroup, false>(sums, sums), odd = interleave<kGroup, true>(sums, sums);
  const V merged = metric.merge(even, odd);
  if constexpr (kGroup > 1) return reduce_lanes<kGroup / 2>(metric, merged);
  return merged[0];
}

// One row of x against kCols rows of y. The lanes past the last feature hold a difference of 0, which adds nothing.
template <int kCols, class Metric, class T>
CDIST_INLINE void mainloop(const Metric& metric, const T* x, const T* y, int64_t y_stride, int64_t features, T* sums) {
  constexpr int64_t kWidth = kLanes<T>, kRunFeatures = Metric::kRun * kWidth;
  Vector<T> totals[kCols] = {}, runs[kCols] = {};
  const auto accumulate = [&](int64_t k, int64_t available) CDIST_INLINE_LAMBDA {
    const Vector<T> coordinates = load_up_to(x + k, available);
    CDIST_UNROLL
    for (int c = 0; c < kCols; ++c)
      runs[c] = metric.accumulate(runs[c], coordinates, load_up_to(y + c * y_stride + k, available));
  };
  for (int64_t k = 0; k < features;) {
    const int64_t end = min(k + kRunFeatures, features);
    for (; k + kWidth <= end; k += kWidth) accumulate(k, kWidth);
    if (k < end) accumulate(k, end - k);
    k = end;
    if (Metric::kAdds && k < features) {
      CDIST_UNROLL
      for (int c = 0; c < kCols; ++c) compensated_add_lanes(totals[c], runs[c]);
    }
  }
  CDIST_UNROLL
  for (int c = 0; c < kCols; ++c) sums[c] = reduce_lanes<kWidth / 2>(metric, totals[c] + runs[c]);
}

template <class Metric, class T>
CDIST_NOINLINE void sum_skinny(const Metric metric, const Rows<T> x, const Rows<T> y, Worker& worker, int64_t stride) {
  T* const sums = worker.scratch<ForwardScratch<T>>().sums;
  for_each_tile<min(Metric::kTileRows, 4)>(0, y.count, [&](int64_t j, auto cols) CDIST_INLINE_LAMBDA {
    for (int64_t i = 0; i < x.count && !is_interrupted_in_row(worker, x); ++i) {
      mainloop<decltype(cols)::value>(metric, x[i], y[j], y.stride, x.features, sums + i * stride + j);
    }
  });
}

// Returns the sums, which are in the worker's scratch. They are garbage if it was interrupted.
template <class Metric, class T>
CDIST_INLINE T* sum_block(const Metric& metric, bool lanes_hold_features, const Rows<T>& x, const Rows<T>& y,
                          Worker& worker, int64_t stride) {
  if (lanes_hold_features) {
    sum_skinny(metric, x, y, worker, stride);
  } else {
    sum_by_column_tiles(metric, x, y, worker, stride);
  }
  return worker.scratch<ForwardScratch<T>>().sums;
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
