// gradient[i, k] = the sum over columns j and summed batches of term(x[i, k], y[j, k], coefficient[i, j]).
//
// A task owns one block of the gradient and loops over the columns, kStepCols per step (see BackwardSchedule). A step
// computes its pairs' coefficients and copies its rows of y into a panel. Then a register tile of a few rows by one or
// two vectors of features iterates over the panel.
//
// Each step is added to a compensated total. Beyond the error of a term, a sum errs by at most about 67 roundings (4e-6
// in float32) of the sum of the terms' sizes, for any number of columns. For p = inf, whose terms are exact, the bound
// is twice that.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/runs.h"
#include "cpu/storage.h"
#include "cpu/workers.h"
#include "metrics/metrics.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The pairs of one step. They are read in lines, which are rows or columns, whichever is contiguous in memory.
struct StepPairs {
  PairMatrix grad_output, distances;
  BatchOffsets at;
  Range lines, along;
  bool lines_are_rows;

  CDIST_INLINE StepPairs(const Problem& problem, BatchOffsets at, Range rows, Range cols)
      : grad_output(problem.grad_output), distances(problem.distances), at(at), lines(rows), along(cols) {
    constexpr int64_t kShortLine = 8;
    const int scattered_rows = (grad_output.col_stride > 1) + (distances.col_stride > 1);
    const int scattered_cols = (grad_output.row_stride > 1) + (distances.row_stride > 1);
    lines_are_rows = grad_output.condensed_rows                   ? rows.begin < cols.begin
                     : min(rows.size(), cols.size()) < kShortLine ? rows.size() <= cols.size()
                                                                  : scattered_rows <= scattered_cols;
    if (lines_are_rows) return;
    lines = cols;
    along = rows;
    grad_output = flipped(grad_output);
    distances = flipped(distances);
  }

  static CDIST_INLINE PairMatrix flipped(const PairMatrix& matrix) {
    if (matrix.condensed_rows) return matrix;
    return {matrix.data, matrix.dtype, matrix.col_stride, matrix.row_stride, 0};
  }
};

// coefficients[part, line, position in the line]
template <class T>
struct Coefficients {
  static constexpr int64_t kMaxRows = kCoefficientLineBytes / sizeof(T), kPartStride = kMaxRows * kStepCols;
  static_assert(kMaxRows % kLanes<T> == 0 && kStepCols % kLanes<T> == 0);

  T* data;
  int64_t row_stride, col_stride;

  CDIST_INLINE Coefficients(T* data, bool lines_are_rows)
      : data(data), row_stride(lines_are_rows ? kStepCols : 1), col_stride(lines_are_rows ? 1 : kMaxRows) {}
  CDIST_INLINE int64_t line_stride() const { return max(row_stride, col_stride); }
};

// Returns whether the form is valid for every pair. Only a fast path can be invalid.
template <class Form, class T>
CDIST_NOINLINE bool compute_coefficients(const Form form, const StepPairs pairs, const Coefficients<T> coefficients) {
  constexpr int64_t kBufferSize = max<int64_t>(Coefficients<T>::kMaxRows, kStepCols) + kLanes<T>;
  T grad_output_buffer[kBufferSize], distance_buffer[kBufferSize];
  const int64_t count = pairs.along.size();
  Mask<Vector<T>> invalid{};
  T* to = coefficients.data;
  for (int64_t line = pairs.lines.begin; line < pairs.lines.end; ++line, to += coefficients.line_stride()) {
    const T* grad_outputs = read(pairs.grad_output, pairs.at.grad_output, line, pairs.along, grad_output_buffer);
    // A metric that is given no distances ignores them.
    const T* distances = pairs.distances.data
                             ? read(pairs.distances, pairs.at.distances, line, pairs.along, distance_buffer)
                             : grad_outputs;
    for (int64_t n = 0; n < count; n += kLanes<T>) {
      const Vector<T> grad_output = load_up_to(grad_outputs + n, count - n),
                      distance = load_up_to(distances + n, count - n);
      Vector<T> coefficient[Form::kCoefficientParts];
      form.grad_coefficient(grad_output, distance, coefficient);
      if constexpr (Form::kIsFastPath) invalid |= ~form.is_valid(coefficient[0], grad_output, distance);
      CDIST_UNROLL
      for (int part = 0; part < Form::kCoefficientParts; ++part)
        store(to + part * Coefficients<T>::kPartStride + n, coefficient[part]);
    }
  }
  return !any(invalid);
}

// panel[vector of features, column, lane], with zeros past the last feature. One spare column keeps the vectors of a
// row of y out of each other's cache sets.
template <class T>
inline constexpr int64_t kPanelStride = (kStepCols + 1) * kLanes<T>;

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

template <int kRows, int kVectors, class Form, class T>
CDIST_INLINE void gradient_tile(const Form& form, const Rows<T>& x, int64_t i, int64_t k, const T* panel, int64_t cols,
                                const Coefficients<T>& coefficients, RunPlace place, const GradientSums<T>& block) {
  constexpr int kWidth = kLanes<T>, kChains = Form::kChains;
  static_assert(kChains <= 2 && kStepCols <= 2 * kGradientRun);
  Vector<T> own[kRows][kVectors], sums[kChains][kRows][kVectors];
  for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA {
    // Adding zero turns -0 into 0, so that no difference is -0.
    own[r][v] = load_up_to(x[i + r] + k + v * kWidth, x.features - k - v * kWidth) + 0;
    sums[kChains - 1][r][v] = Vector<T>{};
    sums[0][r][v] = resume_run(place, block.runs + (i + r) * block.stride + k + v * kWidth);
  });
  const T* column = coefficients.data + i * coefficients.row_stride;
  const auto add_column = [&](int chain) CDIST_INLINE_LAMBDA {
    Vector<T> other[kVectors], coefficient[Form::kCoefficientParts];
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const T* from = panel + v * kPanelStride<T> + chain * kWidth;
      other[v] = Form::kBoundByLoads ? load_once(from) : load(from);
    }
    CDIST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const T* pair = column + chain * coefficients.col_stride + r * coefficients.row_stride;
      CDIST_UNROLL
      for (int part = 0; part < Form::kCoefficientParts; ++part)
        coefficient[part] = splat(pair[part * Coefficients<T>::kPartStride]);
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[chain][r][v] = form.accumulate_gradient(sums[chain][r][v], own[r][v], other[v], coefficient);
    }
  };
  const T* const end = panel + cols / kChains * kChains * kWidth;
  for (; panel != end; panel += kChains * kWidth, column += kChains * coefficients.col_stride) {
    add_column(0);
    if constexpr (kChains == 2) add_column(1);
  }
  if (cols % kChains) add_column(0);
  for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA {
    const int64_t at = (i + r) * block.stride + k + v * kWidth;
    end_run<true>(place, kChains == 2 ? sums[0][r][v] + sums[kChains - 1][r][v] : sums[0][r][v], block.totals + at,
                  block.runs + at);
  });
}

// What the next step will read.
struct NextStep {
  Prefetcher y, grad_output, distances;
};

template <class Metric, class T>
CDIST_INLINE NextStep next_step(const Problem& problem, BatchOffsets at, Range rows, Range cols, Range features) {
  const int64_t tiles = ceil_div(rows.size() * ceil_div(features.size(), kLanes<T>), Metric::kGradientVectors);
  const StepPairs pairs(problem, at, rows, cols);
  return {{Rows<T>(problem.y, at.y, cols, features), tiles},
          {pairs.grad_output, at.grad_output, pairs.lines, pairs.along, tiles},
          {pairs.distances, at.distances, pairs.lines, pairs.along, tiles}};
}

template <class Form, class T>
CDIST_NOINLINE void gradient_block(const Form form, const Rows<T> x, const T* panel, int64_t cols,
                                   const Coefficients<T> coefficients, RunPlace place, const GradientSums<T> block,
                                   NextStep& next) {
  for_each_tile<2>(0, ceil_div(x.features, kLanes<T>), [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    for_each_tile<Form::kGradientVectors / kVectors>(0, x.count, [&](int64_t i, auto rows) CDIST_INLINE_LAMBDA {
      next.y.advance();
      next.grad_output.advance();
      next.distances.advance();
      gradient_tile<decltype(rows)::value, kVectors>(form, x, i, vector * kLanes<T>, panel + vector * kPanelStride<T>,
                                                     cols, coefficients, place, block);
    });
  });
}

template <class Metric>
CDIST_NOINLINE void sum_gradient(const Metric metric, const BackwardSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  const Vjp& vjp = schedule.vjp;
  const Problem& problem = vjp.problem;
  struct Scratch {
    alignas(kVectorBytes) T totals[kSumsBytes / sizeof(T)], runs[kSumsBytes / sizeof(T)];
    alignas(kVectorBytes) T panel[kGradientLineBytes / kVectorBytes * kPanelStride<T>];
    alignas(kVectorBytes) T coefficients[Metric::kCoefficientParts * Coefficients<T>::kPartStride];
  };
  static_assert(sizeof(Scratch) <= kBackwardScratchBytes);
  Scratch& scratch = worker.scratch<Scratch>();
  T *const totals = scratch.totals, *const runs = scratch.runs, *const panel = scratch.panel;
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t digits = task;
    const Range features = schedule.features.take(digits), rows = schedule.rows.take(digits);
    const int64_t split = schedule.splits.take_index(digits), kept = digits;
    const Range steps = schedule.splits.at(split);
    const GradientSums<T> sums{totals, runs, round_up(features.size(), kLanes<T>)};

    for (int64_t step = steps.begin; step < steps.end; ++step) {
      if (worker.is_interrupted()) return;
      int64_t summed = step;
      const Range cols = schedule.runs.take(summed);
      const BatchOffsets at = problem.batch.offsets(kept * vjp.summed + summed);
      const Rows<T> x(problem.x, at.x, rows, features);
      const StepPairs pairs(problem, at, rows, cols);
      const Coefficients<T> coefficients(scratch.coefficients, pairs.lines_are_rows);
      const RunPlace place{step == steps.begin, step + 1 == steps.end};
      copy_to_panel(Rows<T>(problem.y, at.y, cols, features), panel);
      const Range next_cols{cols.end, min(cols.end + kStepCols, problem.cols)};
      NextStep next = next_cols.size() > 0 ? next_step<Metric, T>(problem, at, rows, next_cols, features) : NextStep{};
      const auto try_with = [&](auto form) CDIST_INLINE_LAMBDA {
        if (!compute_coefficients(form, pairs, coefficients)) return false;
        gradient_block(form, x, panel, cols.size(), coefficients, place, sums, next);
        return true;
      };
      if constexpr (Metric::kHasFastPath) {
        if (try_with(metric.fast())) continue;
      }
      try_with(metric);
    }

    const Gradient to = schedule.splits.count == 1 ? vjp.gradient : Gradient{worker.partials, problem.real};
    const int64_t first = split * schedule.elements.length + (kept * problem.rows + rows.begin) * problem.features;
    for (int64_t i = 0; i < rows.size(); ++i) {
      write({to.data, to.dtype, first + i * problem.features + features.begin, 1, features.size()},
            totals + i * sums.stride);
    }
  }
}

template <class T>
CDIST_NOINLINE void reduce_partials(const BackwardSchedule& schedule, Worker& worker, Range tasks) {
  const Gradient gradient = schedule.vjp.gradient;
  T sums[kGradientLineBytes / sizeof(T)];
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    const Range elements = schedule.elements.at(task);
    for (int64_t n = 0; n < elements.size(); n += kLanes<T>) {
      const T* saved = static_cast<const T*>(worker.partials) + elements.begin + n;
      Vector<T> total{}, run{};
      for (int64_t split = 0; split < schedule.splits.count; ++split) {
        run += load_up_to(saved + split * schedule.elements.length, elements.size() - n);
        compensated_add_lanes(total, run);
      }
      store(sums + n, total + run);
    }
    write({gradient.data, gradient.dtype, elements.begin, 1, elements.size()}, sums);
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
