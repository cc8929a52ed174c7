// distances[b, i, j] = finalize(sums[b, i, j]), with the sums and their error bound from mainloop.h.
//
// A task owns one block of one matrix (see ForwardSchedule). A pair whose sum may have overflowed or underflowed is
// recomputed from the inputs, rescaled by its largest difference.
#pragma once

#include "cpu/mainloop.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class Metric, class T>
CDIST_NOINLINE T recompute_rescaled(const Metric& metric, const T* x, const T* y, int64_t features) {
  T largest, sum = 0;
  mainloop<1>(vector_form(Chebyshev<T>()), x, y, 0, features, &largest);
  if (largest > 0 && is_finite(largest)) mainloop<1>(metric.rescaled(largest), x, y, 0, features, &sum);
  return rescaled_distance(metric.scalar, largest, sum);
}

template <class T>
CDIST_NOINLINE bool has_nonzero_below(const Rows<T> rows, T bound) {
  Mask<Vector<T>> found{};
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t k = 0; k < rows.features; k += kLanes<T>) {
      const Vector<T> size = absolute(load_up_to(rows[i] + k, rows.features - k));
      found |= (size > 0) & (size < bound);
    }
  }
  return any(found);
}

// Whether a block's sums of 0 are exact. Its inputs are read once, and only if there is such a sum.
template <class T>
struct ZeroCheck {
  const Rows<T>&x, &y;
  bool known = false, exact = true;

  template <class Metric>
  CDIST_INLINE bool zeros_are_exact(const Metric& metric) {
    const T tiny = metric.tiny_input();
    if (!known && tiny > 0) exact = !has_nonzero_below(x, tiny) && !has_nonzero_below(y, tiny);
    known = true;
    return exact;
  }
};

// The distances from row i of a block to one vector of its columns, from j on.
template <class Metric, class T>
CDIST_INLINE Vector<T> finalize_vector(const Metric& metric, Vector<T> sums, ZeroCheck<T>& block, int64_t i,
                                       int64_t j) {
  using V = Vector<T>;
  V distances = metric.finalize(sums);
  if constexpr (Metric::kRescales) {
    Mask<V> flagged = (sums < metric.scalar.lowest) | (sums > metric.scalar.highest);
    if (block.y.count - j < kLanes<T>) flagged &= first_lanes<V>(static_cast<int>(block.y.count - j));
    if (CDIST_LIKELY(!any(flagged))) return distances;
    if (block.zeros_are_exact(metric)) flagged &= sums != 0;
    if (!any(flagged)) return distances;
    T recomputed[kLanes<T>] = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (flagged[lane]) recomputed[lane] = recompute_rescaled(metric, block.x[i], block.y[j + lane], block.x.features);
    }
    distances = flagged ? load(recomputed) : distances;
  }
  return distances;
}

struct PairBlock {
  BatchOffsets at;
  Range rows, cols;
};

// `stride` is a whole number of vectors.
template <class Metric, class T>
CDIST_NOINLINE void finalize_block(const Metric metric, const Problem& problem, const PairBlock& block, T* sums,
                                   int64_t stride, bool zeros_are_exact, Worker& worker) {
  const Range features{0, problem.features};
  const Rows<T> x(problem.x, block.at.x, block.rows, features), y(problem.y, block.at.y, block.cols, features);
  const PairMatrix out = problem.distances;
  ZeroCheck<T> check{x, y, zeros_are_exact};
  for (int64_t i = 0; i < x.count; ++i, sums += stride) {
    const int64_t row = block.rows.begin + i;
    const Range cols{out.condensed_rows ? max(block.cols.begin, row + 1) : block.cols.begin, block.cols.end};
    if (cols.size() <= 0 || is_interrupted_in_row(worker, x)) return;
    const Line line = line_of(out, block.at.distances, row, cols);
    const bool in_place = line.count == y.count && line.is_array_of<T>();
    T* const to = in_place ? line.start<T>() : sums;
    for (int64_t j = 0; j < y.count; j += kLanes<T>) {
      store_up_to(to + j, finalize_vector(metric, load_up_to(sums + j, y.count - j), check, i, j), y.count - j);
    }
    if (!in_place) write(line, sums + (y.count - line.count));
  }
}

// A 0 that may be an underflow is saved as the smallest normal number. That is negligible in any sum within the safe
// range, and by itself causes the pair to be recomputed.
template <class Metric, class T>
CDIST_NOINLINE void save_split(const Metric metric, const Rows<T> x, const Rows<T> y, const T* sums, int64_t stride,
                               T* saved, int64_t saved_stride) {
  [[maybe_unused]] ZeroCheck<T> check{x, y};
  for (int64_t i = 0; i < x.count; ++i) {
    for (int64_t j = 0; j < y.count; ++j) {
      T sum = sums[i * stride + j];
      if constexpr (Metric::kRescales) {
        if (sum == 0 && x[i] != y[j] && !check.zeros_are_exact(metric)) sum = RealTraits<T>::kMinNormal;
      }
      saved[i * saved_stride + j] = sum;
    }
  }
}

template <class Metric>
CDIST_NOINLINE void sum_distances(const Metric metric, const ForwardSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  const Problem& problem = schedule.problem;

  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t digits = task;
    const Range cols = schedule.cols.take(digits), rows = schedule.rows.take(digits);
    const int64_t split = schedule.splits.take_index(digits), batch = digits;
    if (problem.distances.condensed_rows && cols.end <= rows.begin + 1 && schedule.splits.count == 1) continue;
    if (schedule.mirrors && cols.end <= rows.begin) continue;

    const BatchOffsets at = problem.batch.offsets(batch);
    const Range features = schedule.splits.at(split);
    const Rows<T> x(problem.x, at.x, rows, features), y(problem.y, at.y, cols, features);
    const int64_t stride = round_up(y.count, kLanes<T>);
    T* const sums = sum_block(metric, schedule.lanes_hold_features, x, y, worker, stride);
    if (worker.is_interrupted()) return;
    if (schedule.splits.count == 1) {
      finalize_block(metric, problem, {at, rows, cols}, sums, stride, false, worker);
    } else {
      const int64_t row = (split * problem.batch.count + batch) * problem.rows + rows.begin;
      save_split(metric, x, y, sums, stride, static_cast<T*>(worker.partials) + row * problem.cols + cols.begin,
                 problem.cols);
    }
  }
}

template <class Metric>
CDIST_NOINLINE void reduce_splits(const Metric metric, const ForwardSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  const Problem& problem = schedule.problem;
  const int64_t split_stride = schedule.merge_tasks * problem.cols;
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    const BatchOffsets at = problem.batch.offsets(task / problem.rows);
    const int64_t i = task % problem.rows;
    for (int64_t j = 0; j < problem.cols; j += kLanes<T>) {
      const T* saved = static_cast<const T*>(worker.partials) + task * problem.cols + j;
      Vector<T> total{}, run{};
      for (int64_t split = 0; split < schedule.splits.count; ++split) {
        const Vector<T> sum = load_up_to(saved + split * split_stride, problem.cols - j);
        run = metric.merge(run, sum);
        if (Metric::kAdds) compensated_add_lanes(total, run);
      }
      T sums[kLanes<T>];
      store(sums, total + run);
      finalize_block(metric, problem, {at, {i, i + 1}, {j, min(j + kLanes<T>, problem.cols)}}, sums, kLanes<T>, true,
                     worker);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
