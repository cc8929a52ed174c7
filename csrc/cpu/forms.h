// The stages of core/forms.h. A task owns a piece of the rows.
#pragma once

#include "core/forms.h"
#include "cpu/storage.h"
#include "cpu/workers.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The coordinates from k on, in float64, with zeros past the end of the row.
template <class T>
CDIST_INLINE Doubles load_doubles(const T* row, int64_t k, int64_t features) {
  typedef T Narrow __attribute__((vector_size(kLanes<double> * sizeof(T))));
  Narrow values{};
  if (CDIST_LIKELY(k + kLanes<double> <= features)) {
    memcpy(&values, row + k, sizeof values);
  } else {
    for (int lane = 0; k + lane < features; ++lane) values[lane] = row[k + lane];
  }
  return CDIST_CONVERT_LANES(values, Doubles);
}

// The compensated sum of term(k) over a row. The lanes past its end are left out.
template <class Term>
CDIST_INLINE double sum_over_row(int64_t features, const Term& term) {
  constexpr int kWidth = kLanes<double>, kRun = 4 * kWidth;
  Doubles total{}, run{};
  int64_t k = 0;
  for (; k + kRun <= features; k += kRun) {
    run += (term(k) + term(k + kWidth)) + (term(k + 2 * kWidth) + term(k + 3 * kWidth));
    compensated_add_lanes(total, run);
  }
  for (; k < features; k += kWidth) run += first_lanes<Doubles>(int(features - k)) ? term(k) : Doubles{};
  double sum = 0;
  for (int lane = 0; lane < kWidth; ++lane) sum += total[lane] + run[lane];
  return sum;
}

template <class T>
CDIST_NOINLINE void normalize_rows(const Normalization& job, Range rows) {
  typedef T Narrow __attribute__((vector_size(kLanes<double> * sizeof(T))));
  const int64_t features = job.features;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* const from = static_cast<const T*>(job.source) + row * features;
    T* const to = static_cast<T*>(job.unit_rows) + row * features;
    Doubles largest{};
    for (int64_t k = 0; sizeof(T) == 8 && k < features; k += kLanes<double>)
      largest = max(largest, absolute(load_doubles(from, k, features)));
    const double scale = Normalization::scale_for(-min_of_lanes(-largest));

    // The second mean is the rounding error of the first.
    double means[2] = {};
    const auto centred = [&](int64_t k) CDIST_INLINE_LAMBDA {
      return load_doubles(from, k, features) * scale - means[0] - means[1];
    };
    for (int pass = 0; job.centres && pass < 2; ++pass)
      means[pass] = sum_over_row(features, centred) / double(features);
    const double squares =
        sum_over_row(features, [&](int64_t k) CDIST_INLINE_LAMBDA { return centred(k) * centred(k); });
    const double factor = job.factor_for<T>(row, squares, scale, true);
    for (int64_t k = 0; k < features; k += kLanes<double>) {
      const Narrow values = CDIST_CONVERT_LANES(centred(k) * factor, Narrow);
      if (k + kLanes<double> <= features) {
        memcpy(to + k, &values, sizeof values);
      } else {
        for (int lane = 0; k + lane < features; ++lane) to[k + lane] = values[lane];
      }
    }
    to[0] = Normalization::first_coordinate(to[0], factor);
  }
}

template <class T>
CDIST_NOINLINE void finish_block(const Problem& problem, int64_t batch, Range rows, Range cols) {
  using V = Vector<T>;
  const BatchOffsets at = problem.batch.offsets(batch);
  const auto is_zero = [](const Points& side, int64_t offset, int64_t row) CDIST_INLINE_LAMBDA {
    return side.data && is_zero_row(static_cast<const T*>(side.data) + offset + row * side.row_stride);
  };
  T zero_cols[kFinishedCols + kLanes<T>] = {}, values[kFinishedCols + kLanes<T>];
  for (int64_t col = cols.begin; col < cols.end; ++col) zero_cols[col - cols.begin] = is_zero(problem.y, at.y, col);

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range own{problem.distances.condensed_rows ? max(cols.begin, row + 1) : cols.begin, cols.end};
    if (own.size() <= 0) return;
    const Line line = line_of(problem.distances, at.distances, row, own);
    const T* const from = read(problem.distances, at.distances, row, own, values);
    T* const to = line.is_array_of<T>() ? line.start<T>() : values;
    if (problem.metric.form == Form::cosine) {
      const T zero_row = is_zero(problem.x, at.x, row);
      for (int64_t n = 0; n < line.count; n += kLanes<T>) {
        const V squared = load_up_to(from + n, line.count - n), zeros = load(zero_cols + own.begin - cols.begin + n);
        const V halved = zeros + zero_row > 0 ? splat(T(1)) : min(squared * T(0.5), splat(T(2)));
        store_up_to(to + n, finite(squared) ? halved : squared, line.count - n);
      }
    } else {
      for (int64_t n = 0; n < line.count; ++n) to[n] = final_value(problem.metric.form, from[n], problem.features);
    }
    if (to == values) write(line, values);
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
