// gradient[i, k] = the sum over columns j and summed batches of pull(x[i, k] - y[j, k], weight[i, j]).
//
// A task owns one block of the gradient and walks the other side, a run of kGradientRun columns at a step (see
// BackwardSchedule). A step weighs its pairs and copies its rows of y into a panel. Then a register tile of kTileRows
// rows by one vector of features walks down the panel. Sums are folded after each step, so their error is at most about
// 66 roundings (4e-6 in float32) of the sum of the terms' sizes beyond that of a term, for any number of columns.
#pragma once

#include "cpu/runs.h"
#include "cpu/storage.h"
#include "cpu/vector_norms.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The pairs of one step. They are weighed in lines, which follow the direction in which the matrices lie in memory.
struct StepPairs {
  PairMatrix upstream, distances;
  BatchOffsets at;
  Range lines, along;
  bool lines_are_rows;

  CDIST_INLINE StepPairs(const Problem& problem, BatchOffsets at, Range rows, Range cols)
      : upstream(problem.upstream), distances(problem.distances), at(at), lines(rows), along(cols) {
    constexpr int64_t kShortLine = 8;
    const int scattered_rows = (upstream.col_stride > 1) + (distances.col_stride > 1);
    const int scattered_cols = (upstream.row_stride > 1) + (distances.row_stride > 1);
    lines_are_rows = upstream.condensed_rows                         ? rows.begin < cols.begin
                     : lesser(rows.size(), cols.size()) < kShortLine ? rows.size() <= cols.size()
                                                                     : scattered_rows <= scattered_cols;
    if (lines_are_rows) return;
    lines = cols;
    along = rows;
    upstream = flipped(upstream);
    distances = flipped(distances);
  }

  static CDIST_INLINE PairMatrix flipped(const PairMatrix& matrix) {
    if (matrix.condensed_rows) return matrix;
    return {matrix.data, matrix.dtype, matrix.col_stride, matrix.row_stride, 0};
  }
};

template <class T>
struct WeightLayout {
  static constexpr int64_t kMostRows = kWeightLineBytes / sizeof(T), kPartStride = kMostRows * kGradientRun;
  static_assert(kMostRows % kLanes<T> == 0 && kGradientRun % kLanes<T> == 0);

  template <bool kLinesAreRows>
  static constexpr int64_t kRowStride = kLinesAreRows ? kGradientRun : 1;
  template <bool kLinesAreRows>
  static constexpr int64_t kColStride = kLinesAreRows ? 1 : kMostRows;
};

template <class Norm>
inline constexpr bool kIsQuick = std::is_same_v<Norm, VectorQuickEuclidean<typename Norm::Real>>;

// Returns whether the norm serves every pair, as all but the quick one do.
template <class Norm, class T>
CDIST_NOINLINE bool weigh_pairs(const Norm norm, const StepPairs pairs, T* weights) {
  using Layout = WeightLayout<T>;
  constexpr int64_t kBufferSize = greater<int64_t>(Layout::kMostRows, kGradientRun) + kLanes<T>;
  T upstream_buffer[kBufferSize], distance_buffer[kBufferSize];
  const int64_t count = pairs.along.size(), line_stride = pairs.lines_are_rows ? kGradientRun : Layout::kMostRows;
  Mask<Vector<T>> unserved{};
  for (int64_t line = pairs.lines.begin; line < pairs.lines.end; ++line, weights += line_stride) {
    const T* upstreams = read(pairs.upstream, pairs.at.upstream, line, pairs.along, upstream_buffer);
    // A norm that is given no distances ignores them.
    const T* distances = pairs.distances.data
                             ? read(pairs.distances, pairs.at.distances, line, pairs.along, distance_buffer)
                             : upstreams;
    for (int64_t n = 0; n < count; n += kLanes<T>) {
      const Vector<T> upstream = load_up_to(upstreams + n, count - n), distance = load_up_to(distances + n, count - n);
      Vector<T> weight[Norm::kWeightParts];
      norm.weigh(upstream, distance, weight);
      if constexpr (kIsQuick<Norm>) unserved |= ~norm.serves(weight[0], upstream, distance);
      CDIST_UNROLL
      for (int part = 0; part < Norm::kWeightParts; ++part)
        store(weights + part * Layout::kPartStride + n, weight[part]);
    }
  }
  return !any(unserved);
}

// panel[vector of features, column, lane], with zeros past the last feature. One spare column keeps the vectors of a
// row of y out of each other's cache sets.
template <class T>
inline constexpr int64_t kPanelStride = (kGradientRun + 1) * kLanes<T>;

template <class T>
CDIST_NOINLINE void copy_to_panel(const Rows<T> y, T* panel) {
  for (int64_t j = 0; j < y.count; ++j) {
    T* to = panel + j * kLanes<T>;
    for (int64_t k = 0; k < y.features; k += kLanes<T>, to += kPanelStride<T>) {
      store(to, load_up_to(y[j] + k, y.features - k));
    }
  }
}

// The state of a block's sums between steps. `stride` is a whole number of vectors.
template <class T>
struct GradientSums {
  T *totals, *runs;
  int64_t stride;
};

template <int kRows, bool kLinesAreRows, class Norm, class T>
CDIST_INLINE void pull_tile(const Norm& norm, const Rows<T>& x, int64_t i, int64_t k, const T* panel, int64_t cols,
                            const T* weights, RunPlace place, const GradientSums<T>& block) {
  using Layout = WeightLayout<T>;
  constexpr int64_t kRowStride = Layout::template kRowStride<kLinesAreRows>;
  constexpr int64_t kColStride = Layout::template kColStride<kLinesAreRows>;
  Vector<T> own[kRows], sums[kRows];
  CDIST_UNROLL
  for (int r = 0; r < kRows; ++r) {
    own[r] = load_up_to(x[i + r] + k, x.features - k);
    sums[r] = resume_run(place, block.runs + (i + r) * block.stride + k);
  }
  weights += i * kRowStride;
  for (int64_t j = 0; j < cols; ++j, weights += kColStride) {
    const Vector<T> other = load(panel + j * kLanes<T>);
    CDIST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Vector<T> weight[Norm::kWeightParts];
      CDIST_UNROLL
      for (int part = 0; part < Norm::kWeightParts; ++part) {
        weight[part] = splat(weights[part * Layout::kPartStride + r * kRowStride]);
      }
      sums[r] = norm.pull(sums[r], own[r] - other, weight);
    }
  }
  CDIST_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const int64_t at = (i + r) * block.stride + k;
    end_run<true>(place, sums[r], block.totals + at, block.runs + at);
  }
}

template <bool kLinesAreRows, class Norm, class T>
CDIST_NOINLINE void pull_block(const Norm norm, const Rows<T> x, const T* panel, int64_t cols, const T* weights,
                               RunPlace place, const GradientSums<T> block) {
  for_each_tile<Norm::kTileRows>(0, x.count, [&](int64_t i, auto rows) CDIST_INLINE_LAMBDA {
    const T* strip = panel;
    for (int64_t k = 0; k < x.features; k += kLanes<T>, strip += kPanelStride<T>) {
      pull_tile<decltype(rows)::value, kLinesAreRows>(norm, x, i, k, strip, cols, weights, place, block);
    }
  });
}

template <class Norm>
CDIST_NOINLINE void sum_gradient(const Norm norm, const BackwardSchedule& schedule, void* workspace, Range tasks) {
  using T = typename Norm::Real;
  const Pull& pull = schedule.pull;
  const Problem& problem = pull.problem;
  alignas(kVectorBytes) T totals[kSumsBytes / sizeof(T)], runs[kSumsBytes / sizeof(T)];
  alignas(kVectorBytes) T panel[kGradientLineBytes / kVectorBytes * kPanelStride<T>];
  alignas(kVectorBytes) T weights[Norm::kWeightParts * WeightLayout<T>::kPartStride];
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t digits = task;
    const Range features = schedule.features.take(digits), rows = schedule.rows.take(digits);
    const int64_t part = schedule.parts.take_index(digits), kept = digits;
    const Range steps = schedule.parts.at(part);
    const GradientSums<T> sums{totals, runs, round_up(features.size(), kLanes<T>)};

    for (int64_t step = steps.begin; step < steps.end; ++step) {
      int64_t summed = step;
      const Range cols = schedule.runs.take(summed);
      const BatchOffsets at = problem.batch.offsets(kept * pull.summed + summed);
      const Rows<T> x(problem.x, at.x, rows, features);
      const StepPairs pairs(problem, at, rows, cols);
      const RunPlace place{step == steps.begin, step + 1 == steps.end};
      copy_to_panel(Rows<T>(problem.y, at.y, cols, features), panel);
      const auto try_with = [&](auto form) CDIST_INLINE_LAMBDA {
        if (!weigh_pairs(form, pairs, weights)) return false;
        if (pairs.lines_are_rows) {
          pull_block<true>(form, x, panel, cols.size(), weights, place, sums);
        } else {
          pull_block<false>(form, x, panel, cols.size(), weights, place, sums);
        }
        return true;
      };
      if constexpr (Norm::kHasQuickPull) {
        if (try_with(norm.quick())) continue;
      }
      try_with(norm);
    }

    const Gradient to = schedule.parts.count == 1 ? pull.gradient : Gradient{workspace, problem.real};
    const int64_t first = part * schedule.elements.length + (kept * problem.rows + rows.begin) * problem.features;
    for (int64_t i = 0; i < rows.size(); ++i) {
      write({to.data, to.dtype, first + i * problem.features + features.begin, 1, features.size()},
            totals + i * sums.stride);
    }
  }
}

template <class T>
CDIST_NOINLINE void merge_parts(const BackwardSchedule& schedule, void* workspace, Range tasks) {
  const Gradient gradient = schedule.pull.gradient;
  T sums[kGradientLineBytes / sizeof(T)];
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    const Range elements = schedule.elements.at(task);
    for (int64_t n = 0; n < elements.size(); n += kLanes<T>) {
      const T* saved = static_cast<const T*>(workspace) + elements.begin + n;
      Vector<T> total{}, run{};
      for (int64_t part = 0; part < schedule.parts.count; ++part) {
        run += load_up_to(saved + part * schedule.elements.length, elements.size() - n);
        fold_lanes(total, run);
      }
      store(sums + n, total + run);
    }
    write({gradient.data, gradient.dtype, elements.begin, 1, elements.size()}, sums);
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
