// sums[i, j] = the norm's steps over x[i, k] - y[j, k] for every feature k, for one block of pairs.
//
// Column tiles: a lane is a column. A run of y's features is transposed into a panel, and a register tile of
// kTileRows rows by two vectors of columns walks down it.
// Row sweeps: a lane is a feature, and nothing is copied. This is for blocks too thin to repay a transposition.
//
// Sums are folded after each run of at most 128 steps, so their relative error is at most about 135 roundings
// (8.1e-6 in float32) beyond that of a term, for any number of features. Within a kernel, every pair takes the same
// operations in the same order wherever it lies, which makes cdist(x, x) symmetric to the bit.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/runs.h"
#include "cpu/storage.h"
#include "cpu/vector_metrics.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// panel[vector of columns, feature, lane], with zeros past the last column.
template <class T>
CDIST_NOINLINE void pack_panel(const Rows<T> y, T* panel) {
  constexpr int kWidth = kLanes<T>;
  const int64_t depth = y.features;
  for (int64_t j = 0; j < y.count; j += kWidth) {
    for (int64_t k = 0; k < depth; k += kWidth) {
      Vector<T> square[kWidth];
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        square[n] = j + n < y.count ? load_up_to(y[j + n] + k, depth - k) : Vector<T>{};
      }
      transpose(square);
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        if (k + n < depth) store(panel + j * depth + (k + n) * kWidth, square[n]);
      }
    }
  }
}

template <int kRows, int kVectors, class Norm, class T>
CDIST_INLINE void sum_tile(const Norm& norm, const T* x, int64_t x_stride, const T* panel, int64_t depth,
                           RunPlace place, T* totals, T* runs, int64_t stride) {
  constexpr int kWidth = kLanes<T>;
  Vector<T> sums[kRows][kVectors];
  for_each_cell<kRows, kVectors>(
      [&](int r, int v) CDIST_INLINE_LAMBDA { sums[r][v] = resume_run(place, runs + r * stride + v * kWidth); });
  for (int64_t k = 0; k < depth; ++k) {
    Vector<T> y[kVectors];
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) y[v] = load(panel + (v * depth + k) * kWidth);
    CDIST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector<T> coordinate = splat(x[r * x_stride + k]);
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = norm.step(sums[r][v], coordinate - y[v]);
    }
  }
  for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA {
    const int64_t at = r * stride + v * kWidth;
    end_run<Norm::kAdds>(place, sums[r][v], totals + at, runs + at);
  });
}

// `stride` is a whole number of vectors.
template <class Norm, class T>
CDIST_NOINLINE void sum_by_column_tiles(const Norm norm, const Rows<T> x, const Rows<T> y, T* sums, int64_t stride) {
  constexpr int kDepth = lesser(Norm::kRun, kPanelDepth);
  alignas(kVectorBytes) T panel[kPanelBytes / sizeof(T)], runs[kSumsBytes / sizeof(T)];
  for (int64_t k = 0; k < x.features; k += kDepth) {
    const int64_t depth = lesser<int64_t>(kDepth, x.features - k);
    const RunPlace place{k == 0, k + depth == x.features};
    pack_panel(y.sliced({k, k + depth}), panel);
    Prefetcher next_x, next_y;
    if (!place.last) {
      const Range next{k + depth, lesser(k + depth + kDepth, x.features)};
      const int64_t tiles = ceil_div(x.count, Norm::kTileRows) * ceil_div(y.count, 2 * kLanes<T>);
      next_x = {x.sliced(next), tiles};
      next_y = {y.sliced(next), tiles};
    }
    for_each_tile<Norm::kTileRows>(0, x.count, [&](int64_t i, auto rows) CDIST_INLINE_LAMBDA {
      for_each_tile<2>(0, ceil_div(y.count, kLanes<T>), [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
        next_x.advance();
        next_y.advance();
        const int64_t j = vector * kLanes<T>, at = i * stride + j;
        sum_tile<decltype(rows)::value, decltype(vectors)::value>(norm, x[i] + k, x.stride, panel + j * depth, depth,
                                                                  place, sums + at, runs + at, stride);
      });
    });
  }
}

template <int kGroup, class Norm, class V>
CDIST_INLINE Lane<V> join_lanes(const Norm& norm, V sums) {
  const V even = interleave<kGroup, false>(sums, sums), odd = interleave<kGroup, true>(sums, sums);
  const V joined = Norm::kAdds ? even + odd : norm.step(even, odd);
  if constexpr (kGroup > 1) return join_lanes<kGroup / 2>(norm, joined);
  return joined[0];
}

// One row of x against kCols rows of y. The lanes past the last feature hold a difference of 0, which adds nothing.
template <int kCols, class Norm, class T>
CDIST_INLINE void sweep(const Norm& norm, const T* x, const T* y, int64_t y_stride, int64_t features, T* sums) {
  constexpr int64_t kWidth = kLanes<T>, kRunFeatures = Norm::kRun * kWidth;
  Vector<T> totals[kCols] = {}, runs[kCols] = {};
  const auto step = [&](int64_t k, int64_t available) CDIST_INLINE_LAMBDA {
    const Vector<T> coordinates = load_up_to(x + k, available);
    CDIST_UNROLL
    for (int c = 0; c < kCols; ++c)
      runs[c] = norm.step(runs[c], coordinates - load_up_to(y + c * y_stride + k, available));
  };
  for (int64_t k = 0; k < features;) {
    const int64_t end = lesser(k + kRunFeatures, features);
    for (; k + kWidth <= end; k += kWidth) step(k, kWidth);
    if (k < end) step(k, end - k);
    k = end;
    if (Norm::kAdds && k < features) {
      CDIST_UNROLL
      for (int c = 0; c < kCols; ++c) fold_lanes(totals[c], runs[c]);
    }
  }
  CDIST_UNROLL
  for (int c = 0; c < kCols; ++c) sums[c] = join_lanes<kWidth / 2>(norm, totals[c] + runs[c]);
}

template <class Norm, class T>
CDIST_NOINLINE void sum_by_row_sweeps(const Norm norm, const Rows<T> x, const Rows<T> y, T* sums, int64_t stride) {
  for_each_tile<lesser(Norm::kTileRows, 4)>(0, y.count, [&](int64_t j, auto cols) CDIST_INLINE_LAMBDA {
    for (int64_t i = 0; i < x.count; ++i) {
      sweep<decltype(cols)::value>(norm, x[i], y[j], y.stride, x.features, sums + i * stride + j);
    }
  });
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
