// The stages of core/forms.h. A task owns a piece of the rows.
#pragma once

#include "core/stored_row.h"
#include "cpu/storage.h"
#include "cpu/workers.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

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

CDIST_NOINLINE void normalize_doubles(const Normalization& job, Range rows) {
  const int64_t features = job.features;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const double* const from = static_cast<const double*>(job.source.data) + row * job.source.row_stride;
    double* const to = static_cast<double*>(job.unit_rows) + row * features;
    Doubles largest{};
    for (int64_t k = 0; k < features; k += kLanes<double>)
      largest = max(largest, absolute(load_up_to(from + k, features - k)));
    const double scale = Normalization::scale_for<double>(-min_of_lanes(-largest));

    // The second mean is the rounding error of the first.
    double means[2] = {};
    const auto centred = [&](int64_t k) CDIST_INLINE_LAMBDA {
      return load_up_to(from + k, features - k) * scale - means[0] - means[1];
    };
    for (int pass = 0; job.centres && pass < 2; ++pass)
      means[pass] = sum_over_row(features, centred) / double(features);
    const double squares =
        sum_over_row(features, [&](int64_t k) CDIST_INLINE_LAMBDA { return centred(k) * centred(k); });
    const double factor = job.factor_for<double>(row, squares, scale, true);
    for (int64_t k = 0; k < features; k += kLanes<double>) store_up_to(to + k, centred(k) * factor, features - k);
    to[0] = Normalization::first_coordinate(to[0], factor);
  }
}

// A row's last vector overlaps the one before it, since part of a vector is slow to load and to store.
CDIST_INLINE int64_t start_of_last_vector(int64_t features) { return max<int64_t>(features - kLanes<float>, 0); }

// Of a row's coordinates less `origin`.
struct Moments {
  float origin;
  double sum, squares;
};

// Unless kCentres, the origin must be 0, and only the squares are summed.
template <bool kCentres, class Source>
CDIST_INLINE Moments moments_of(const Source* row, Dtype dtype, int64_t features, float origin) {
  constexpr int kWidth = kLanes<float>, kChains = 4;
  Doubles sums[kChains] = {}, squares[kChains] = {};
  const auto add = [&](Floats coordinates, int first_chain) CDIST_INLINE_LAMBDA {
    Doubles parts[2];
    to_doubles(coordinates, parts);
    CDIST_UNROLL
    for (int n = 0; n < 2; ++n) {
      const Doubles difference = kCentres ? parts[n] - double(origin) : parts[n];
      if (kCentres) sums[first_chain + n] += difference;
      squares[first_chain + n] = multiply_add(difference, difference, squares[first_chain + n]);
    }
  };
  int64_t k = 0;
  for (; k + 2 * kWidth <= features; k += 2 * kWidth) {
    add(load_widened(row + k, kWidth, dtype), 0);
    add(load_widened(row + k + kWidth, kWidth, dtype), 2);
  }
  for (; k < features; k += kWidth) {
    const int64_t start = min(k, start_of_last_vector(features));
    const auto is_new = first_lanes<Floats>(int(features - start)) & ~first_lanes<Floats>(int(k - start));
    add(is_new ? load_widened(row + start, features - start, dtype) : splat(origin), 0);
  }
  const auto total = [](const Doubles(&chains)[kChains]) CDIST_INLINE_LAMBDA {
    const Doubles lanes = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    double sum = 0;
    for (int lane = 0; lane < kLanes<double>; ++lane) sum += lanes[lane];
    return sum;
  };
  return {origin, kCentres ? total(sums) : 0, total(squares)};
}

// Writes one unit row, which may replace its source, and meanwhile prefetches a later row, which need not exist.
template <class Source>
CDIST_INLINE void scale_row(const Source* from, Dtype dtype, int64_t features, const RowScaling scaling, float* to,
                            const Source* later) {
  const int64_t last = start_of_last_vector(features);
  const Floats last_vector = load_widened(from + last, features - last, dtype);
  for (int64_t k = 0; k < last; k += kLanes<float>) {
    prefetch_to_l2(later + k);
    store(to + k, scaled(load_widened(from + k, kLanes<float>, dtype), scaling));
  }
  store_up_to(to + last, scaled(last_vector, scaling), features - last);
  to[0] = Normalization::first_coordinate(to[0], scaling.factor);
}

// A scaling takes a root and a division. Each step runs over a group of rows, so that those latencies overlap.
template <Dtype kDtype, class Source>
CDIST_NOINLINE void normalize_floats(const Normalization job, Range rows) {
  constexpr int64_t kMaxGroup = 16, kGroupBytes = 2048;
  const int64_t features = job.features, stride = job.source.row_stride;
  const int64_t group = min(kGroupBytes / (features * int64_t{sizeof(Source)} + 1) + 1, kMaxGroup);
  for (int64_t first = rows.begin; first < rows.end; first += group) {
    const int64_t count = min(group, rows.end - first);
    const Source* const from = static_cast<const Source*>(job.source.data) + first * stride;
    Moments moments[kMaxGroup];
    RowScaling scalings[kMaxGroup];
    for (int64_t i = 0; i < count; ++i) {
      const Source* const row = from + i * stride;
      const float mean = job.centres ? float(moments_of<true>(row, kDtype, features, 0).sum / double(features)) : 0;
      moments[i] =
          job.centres ? moments_of<true>(row, kDtype, features, mean) : moments_of<false>(row, kDtype, features, 0);
    }
    for (int64_t i = 0; i < count; ++i)
      scalings[i] = job.scaling_for(first + i, moments[i].origin, moments[i].sum, moments[i].squares, true);
    for (int64_t i = 0; job.unit_rows && i < count; ++i) {
      float* const to = static_cast<float*>(job.unit_rows) + (first + i) * features;
      scale_row(from + i * stride, kDtype, features, scalings[i], to, from + (i + group) * stride);
    }
  }
}

CDIST_INLINE void normalize_rows(const Normalization& job, Range rows) {
  if (job.real == Dtype::float64) return normalize_doubles(job, rows);
  if (job.source.dtype == Dtype::float16) return normalize_floats<Dtype::float16, HalfBits>(job, rows);
  if (job.source.dtype == Dtype::bfloat16) return normalize_floats<Dtype::bfloat16, HalfBits>(job, rows);
  normalize_floats<Dtype::float32, float>(job, rows);
}

// Writes the scalings of these rows of y, for Problem::normalizes_y, and returns their unit rows, which fill `buffer`.
template <class T>
CDIST_INLINE Rows<T> read_normalized(const Problem& problem, Range rows, T* buffer) {
  Normalization job = Normalization::of_y(problem);
  job.source.data =
      static_cast<const char*>(job.source.data) + rows.begin * job.source.row_stride * size_of(job.source.dtype);
  job.scalings += rows.begin;
  job.unit_rows = buffer;
  normalize_rows(job, {0, rows.size()});
  return {{buffer, job.features}, 0, {0, rows.size()}, {0, job.features}};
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
