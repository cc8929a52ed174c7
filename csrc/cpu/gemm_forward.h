// distances[i, j]^2 = n - 2 a.b, where a = x[i] - c, b = y[j] - c, n = |a|^2 + |b|^2 and c is the centre of i's group.
//
// A task owns one group of rows and one block of columns (see GemmForwardSchedule), and loops over the features. Each
// step centres both operands and transposes y's, so a lane holds a column. Equal rows of y take the same operations.
//
// In float32 the square errs by at most 51 roundings of n: 37 in the dot product, 13 in the norms and 1 in their sum.
// The guard keeps n within 3 times the square, and centring adds 5 roundings, so the relative error of the square is
// at most 159 roundings (9.5e-6). Pairs that fail the guard are recomputed by the direct formula.
#pragma once

#include "cpu/gemm_tile.h"
#include "cpu/pairwise.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Short runs keep the worst-case error small. The bound of float64 has room for a whole step.
template <class T>
inline constexpr int kForwardRun = sizeof(T) == 4 ? 32 : kGemmBlock;

// NaN fails.
template <class T, class V>
CDIST_INLINE auto passes_forward_guard(V square, V norms) {
  constexpr T kMaxCancellation = sizeof(T) == 4 ? 3 : 32;
  return square * kMaxCancellation >= norms;
}

// The squared norms of a block's centred columns, as compensated sums.
template <class T>
struct ColumnNorms {
  alignas(kVectorBytes) T totals[GemmScratch<T>::kLine], runs[GemmScratch<T>::kLine];
};

template <class T>
CDIST_NOINLINE void pack_centred_rows(const GatheredRows<T> x, const T* centre, Range features, T* left) {
  for (int64_t i = 0; i < x.count; ++i, left += GemmScratch<T>::kLeftStride) {
    const T* const row = x[i];
    for (int64_t k = features.begin; k < features.end; k += kLanes<T>)
      store(left + k - features.begin,
            load_up_to(row + k, features.end - k) - load_up_to(centre + k, features.end - k));
  }
}

template <class T>
CDIST_NOINLINE void pack_centred_columns(const Rows<T> y, const T* centre, T* panel, T* totals, T* runs) {
  constexpr int kWidth = kLanes<T>;
  for (int64_t j = 0; j < y.count; j += kWidth) {
    Vector<T> total = load(totals + j), run = load(runs + j);
    const auto pack_square = [&](int64_t k, int64_t rows, int64_t available) CDIST_INLINE_LAMBDA {
      const Vector<T> origin = load_up_to(centre + k, available);
      Vector<T> square[kWidth], chains[2] = {};
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n)
        square[n] = n < rows ? load_up_to(y[j + n] + k, available) - origin : Vector<T>{};
      transpose(square);
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        store(panel + GemmScratch<T>::at(k + n, j), square[n]);
        chains[n % 2] = multiply_add(square[n], square[n], chains[n % 2]);
      }
      run += chains[0] + chains[1];
      compensated_add_lanes(total, run);
    };
    int64_t k = 0;
    for (; j + kWidth <= y.count && k + kWidth <= y.features; k += kWidth) pack_square(k, kWidth, kWidth);
    for (; k < y.features; k += kWidth) pack_square(k, y.count - j, y.features - k);
    store(totals + j, total);
    store(runs + j, run);
  }
}

template <class Metric, class T>
CDIST_INLINE T direct_distance(const Metric& metric, const T* x, const T* y, int64_t features) {
  const T sum = squared_distance(x, y, features);
  if (sum < metric.scalar.lowest || sum > metric.scalar.highest) return recompute_rescaled(metric, x, y, features);
  return metric.scalar.finalize(sum);
}

// Turns the dot products of row i into distances.
template <class Metric, class T>
CDIST_NOINLINE void finalize_gemm_row(const Metric metric, const Group<T>& group, int64_t i, const Rows<T> y,
                                      const T* dots, const T* y_norms, T* to, Worker& worker) {
  const T x_norm = group.norms[i];
  for (int64_t first = 0; first < y.count; first += kWordBits) {
    const int64_t count = min<int64_t>(kWordBits, y.count - first);
    uint64_t passed = 0;
    for (int64_t j = first; j < first + count; j += kLanes<T>) {
      const Vector<T> norms = load(y_norms + j) + x_norm;
      const Vector<T> square = multiply_add(load(dots + GemmScratch<T>::at(i, j)), splat(T(-2)), norms);
      passed |= uint64_t{lane_flags(passes_forward_guard<T>(square, norms))} << (j - first);
      store_up_to(to + j, metric.finalize(square), y.count - j);
    }
    for (uint64_t flagged = ~passed & ~uint64_t{0} >> (kWordBits - count); flagged; flagged &= flagged - 1) {
      if (is_interrupted_in_row(worker, y)) return;
      const int64_t j = first + lowest_set_bit(flagged);
      to[j] = direct_distance(metric, group.rows[i], y[j], y.features);
    }
  }
}

template <class T>
CDIST_NOINLINE void gemm_distances(const GemmForwardSchedule& schedule, Worker& worker, Range tasks) {
  const Problem& problem = schedule.problem;
  const auto metric = vector_form(Euclidean<T>(problem.metric));
  GemmScratch<T>& scratch = worker.scratch<GemmScratch<T>>();
  const Cut steps{problem.features, kGemmBlock};
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t batch = task;
    const Range cols = schedule.cols.take(batch), features{0, problem.features};
    const int64_t index = schedule.x.groups.take_index(batch);
    const BatchOffsets at = problem.batch.offsets(batch);
    const Group<T> group(problem, schedule.x, batch, index, schedule.x.groups.at(index), features);
    const GatheredRows<T>& x = group.rows;
    const Rows<T> y(problem.y, at.y, cols, features);
    const int64_t tiles = count_tiles<T>(x.count, y.count);

    ColumnNorms<T> norms{};
    for (int64_t step = 0; step < steps.count; ++step) {
      if (worker.is_interrupted()) return;
      const Range k = steps.at(step);
      const RunPlace place{step == 0, step + 1 == steps.count};
      pack_centred_rows(x, group.centre, k, scratch.left);
      Prefetcher next[3];
      if (place.last) {
        next[0] = Prefetcher(problem.distances, at.distances, {0, x.count}, cols, tiles).gathered(x.order);
        next[1] = {Rows<T>(problem.y, at.y, {cols.end, min(cols.end + y.count, problem.cols)}, steps.at(0)), tiles};
      } else {
        next[0] = x.prefetcher(steps.at(step + 1), tiles);
        next[1] = {y.sliced(steps.at(step + 1)), tiles};
      }
      const auto pack = [&](Range part) CDIST_INLINE_LAMBDA {
        pack_centred_columns(Rows<T>({y.data, y.stride}, 0, part, k), group.centre + k.begin, scratch.panel,
                             norms.totals + part.begin, norms.runs + part.begin);
      };
      const auto epilogue = [&](int64_t i, int64_t j, Vector<T> dots) CDIST_INLINE_LAMBDA {
        T *const total = scratch.totals + scratch.at(i, j), *const run = scratch.runs + scratch.at(i, j);
        end_run<true>(place, place.first ? dots : dots + load(run), total, run);
      };
      multiply_block<false, kForwardRun<T>>(scratch, x.count, y.count, k.size(), next, pack, epilogue);
    }

    for (int64_t j = 0; j < y.count; ++j)
      norms.totals[j] = checked_norm(norms.totals[j] + norms.runs[j], y[j], group.centre, y.features);
    for (int64_t i = 0; i < x.count; ++i) {
      const Line line = line_of(problem.distances, at.distances, x.index(i), cols);
      T* const to = line.is_array_of<T>() ? line.start<T>() : scratch.left;
      finalize_gemm_row(metric, group, i, y, scratch.totals, norms.totals, to, worker);
      if (!line.is_array_of<T>()) convert_to(line, to);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
