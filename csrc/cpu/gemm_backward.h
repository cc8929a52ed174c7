// gradient[i] = the sum over steps of (own[i] - c) sum_j w[i, j] - sum_j w[i, j] (other[j] - c), where w = grad_output
// / distance. `own` is the input whose gradient this is. Each step pairs a group of x with a block of y, and c is that
// group's centre.
//
// A task owns one block of rows and features of the gradient (see GemmBackwardSchedule), and a lane holds a feature.
// Pairs that fail the guard are added by the direct formula, and get a coefficient of 0 in the GEMM.
//
// In float32 the guard keeps |x - c| within 1.5 times the distance, and so |y - c| within 2.5 times. Then the sums err
// by at most 84 roundings of the sum of the terms' lengths, and w by 82, which makes 9.9e-6.
#pragma once

#include "cpu/gemm_tile.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Runs are shorter than in forward, since the error of the distances takes half of the bound.
template <class T>
inline constexpr int kBackwardRun = sizeof(T) == 4 ? 16 : kGemmBlock;

// Decides which pairs of one row of x the GEMM may take, given that row's squared distance from the centre.
template <class T>
struct BackwardGuard {
  using V = Vector<T>;
  // Neither a step's sum of coefficients nor its sum of products can overflow.
  static constexpr T kMaxSize = RealTraits<T>::kMax / (64 * kGemmBlock);
  static constexpr T kMaxRadiusRatio = sizeof(T) == 4 ? 1.5 : 8;
  T min_distance;

  CDIST_INLINE explicit BackwardGuard(T norm) : min_distance(root(norm) / kMaxRadiusRatio) {}

  // A bit for each lane that fails, as NaN does. A pair with no term passes, and its coefficient is 0.
  CDIST_INLINE uint32_t failures(V coefficient, V grad_output, V distance) const {
    const V size = absolute(coefficient);
    const uint32_t passed = lane_flags((distance >= min_distance) & (size >= RealTraits<T>::kMinNormal) &
                                       (size + absolute(grad_output) <= kMaxSize));
    constexpr uint32_t kAll = (1 << kLanes<T>)-1;
    return kAll & ~passed & ~lane_flags(distance == 0) & ~lane_flags(size + absolute(grad_output) == 0);
  }
};

template <class T>
CDIST_INLINE Vector<T> gemm_coefficient(Vector<T> grad_output, Vector<T> distance) {
  return distance == 0 ? Vector<T>{} : grad_output / distance;
}

// The pairs of one step.
template <class T>
struct GemmStep {
  static constexpr int kStride = GemmScratch<T>::kLeftStride;

  const Problem& problem;
  BatchOffsets at;
  Group<T> group;
  GatheredRows<T> y;
  Range cols;
  bool is_of_x;

  CDIST_INLINE const GatheredRows<T>& own() const { return is_of_x ? group.rows : y; }
  CDIST_INLINE const GatheredRows<T>& other() const { return is_of_x ? y : group.rows; }
};

// One bit for each pair of a step, as [own row, word of other rows].
using FlaggedPairs = uint64_t[kGemmBlock][kGemmBlock / kWordBits];

// coefficients[row of x, row of y], with zeros to the end of each line's last vector.
template <class T>
CDIST_NOINLINE void compute_gemm_coefficients(const GemmStep<T>& step, T* coefficients, FlaggedPairs& flagged) {
  T grad_output_buffer[kGemmBlock + kLanes<T>], distance_buffer[kGemmBlock + kLanes<T>];
  const Problem& problem = step.problem;
  const int64_t count = step.cols.size();
  for (int64_t i = 0; i < step.group.rows.count; ++i, coefficients += step.kStride) {
    const int64_t row = step.group.rows.index(i);
    const T* grad_outputs = read(problem.grad_output, step.at.grad_output, row, step.cols, grad_output_buffer);
    const T* distances = read(problem.distances, step.at.distances, row, step.cols, distance_buffer);
    const BackwardGuard<T> guard(step.group.norms[i]);
    for (int64_t first = 0; first < count; first += kWordBits) {
      uint64_t failed = 0;
      for (int64_t j = first; j < min(first + kWordBits, count); j += kLanes<T>) {
        const Vector<T> grad_output = load_up_to(grad_outputs + j, count - j);
        const Vector<T> distance = load_up_to(distances + j, count - j);
        const Vector<T> coefficient = gemm_coefficient<T>(grad_output, distance);
        store(coefficients + j, coefficient);
        failed |= uint64_t{guard.failures(coefficient, grad_output, distance)} << (j - first);
      }
      if (step.is_of_x) {
        flagged[i][first / kWordBits] = failed;
      } else {
        for (; failed; failed &= failed - 1)
          flagged[first + lowest_set_bit(failed)][i / kWordBits] |= uint64_t{1} << i % kWordBits;
      }
    }
  }
}

template <class T>
CDIST_INLINE void add_to_total(GemmScratch<T>& scratch, int64_t row, int64_t k, Vector<T> sum) {
  const int64_t at = scratch.at(row, k);
  Vector<T> total = load(scratch.totals + at), run = load(scratch.runs + at) + sum;
  compensated_add_lanes(total, run);
  store(scratch.totals + at, total);
  store(scratch.runs + at, run);
}

template <class T>
struct DirectTerm {
  const T* other;
  T coefficient[2];
};

template <class Form, class T>
CDIST_NOINLINE void add_direct_terms(const Form form, const T* own, int64_t features, const DirectTerm<T>* terms,
                                     int count, GemmScratch<T>& scratch, int64_t row) {
  const auto add_vectors = [&](int64_t k, auto vectors, int64_t available) CDIST_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Vector<T> x[kVectors], sums[kVectors] = {};
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = load_up_to(own + k + v * kLanes<T>, available);
    for (const DirectTerm<T>* term = terms; term != terms + count; ++term) {
      const Vector<T> coefficient[2] = {splat(term->coefficient[0]), splat(term->coefficient[1])};
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[v] = form.accumulate_gradient(sums[v], x[v], load_up_to(term->other + k + v * kLanes<T>, available),
                                           coefficient);
    }
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) add_to_total(scratch, row, k + v * kLanes<T>, sums[v]);
  };
  for_each_tile<4>(0, features / kLanes<T>, [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
    add_vectors(vector * kLanes<T>, vectors, kLanes<T>);
  });
  if (const int64_t rest = features % kLanes<T>) add_vectors(features - rest, std::integral_constant<int, 1>{}, rest);
}

template <class T>
CDIST_INLINE Vector<T> read_splat(const PairMatrix& matrix, int64_t batch_offset, int64_t row, int64_t col) {
  T buffer[1 + kLanes<T>];
  return splat(*read(matrix, batch_offset, row, {col, col + 1}, buffer));
}

// The two factors of a coefficient that is out of range by itself.
template <class Metric, class T>
CDIST_NOINLINE void factor_coefficient(const Metric metric, const GemmStep<T>& step, int64_t i, int64_t j, T* factors) {
  const int64_t row = step.group.rows.index(i), col = step.cols.begin + j;
  Vector<T> coefficient[2];
  metric.grad_coefficient(read_splat<T>(step.problem.grad_output, step.at.grad_output, row, col),
                          read_splat<T>(step.problem.distances, step.at.distances, row, col), coefficient);
  factors[0] = coefficient[0][0];
  factors[1] = coefficient[1][0];
}

// Adds the flagged pairs in runs of at most kGradientRun, and takes them out of the GEMM.
template <class T>
CDIST_NOINLINE void add_flagged_pairs(const GemmStep<T>& step, const FlaggedPairs& flagged, GemmScratch<T>& scratch) {
  const auto metric = vector_form(Euclidean<T>(step.problem.metric));
  const GatheredRows<T> own = step.own(), other = step.other();
  for (int64_t row = 0; row < own.count; ++row) {
    DirectTerm<T> terms[kGradientRun];
    int count = 0;
    bool all_in_range = true;
    const auto flush = [&]() CDIST_INLINE_LAMBDA {
      if (all_in_range) {
        add_direct_terms(metric.fast(), own[row], own.features, terms, count, scratch, row);
      } else {
        add_direct_terms(metric, own[row], own.features, terms, count, scratch, row);
      }
      count = 0;
    };
    for (int word = 0; word < kGemmBlock / kWordBits; ++word) {
      for (uint64_t bits = flagged[row][word]; bits; bits &= bits - 1) {
        const int64_t n = word * kWordBits + lowest_set_bit(bits), i = step.is_of_x ? row : n,
                      j = step.is_of_x ? n : row;
        T& coefficient = scratch.left[i * step.kStride + j];
        terms[count] = {other[n], {coefficient, 1}};
        if (!is_finite(coefficient) || magnitude(coefficient) < RealTraits<T>::kMinNormal) {
          factor_coefficient(metric, step, i, j, terms[count].coefficient);
          all_in_range = false;
        }
        coefficient = 0;
        if (++count == kGradientRun) flush();
      }
    }
    if (count > 0) flush();
  }
}

// The sum of each line. In float32 it errs by at most 11 roundings, for any vector width.
template <class T>
CDIST_NOINLINE void sum_lines(const T* coefficients, int64_t lines, int64_t count, T* sums) {
  for (int64_t i = 0; i < lines; ++i, coefficients += GemmScratch<T>::kLeftStride) {
    Vector<T> chains[4] = {};
    for (int64_t j = 0; j < count; j += 4 * kLanes<T>) {
      CDIST_UNROLL
      for (int c = 0; c < 4; ++c) {
        if (j + c * kLanes<T> < count) chains[c] += load(coefficients + j + c * kLanes<T>);
      }
    }
    sums[i] = sum_of_lanes((chains[0] + chains[1]) + (chains[2] + chains[3]));
  }
}

// The sum across the lines. It errs by at most 12 roundings.
template <class T>
CDIST_NOINLINE void sum_across_lines(const T* coefficients, int64_t lines, int64_t count, T* sums) {
  constexpr int64_t kRun = 32;
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    Vector<T> total{};
    for (int64_t first = 0; first < lines; first += kRun) {
      Vector<T> chains[4] = {};
      for (int64_t i = first; i < min(first + kRun, lines); i += 4) {
        CDIST_UNROLL
        for (int c = 0; c < 4; ++c) {
          if (i + c < lines) chains[c] += load(coefficients + (i + c) * GemmScratch<T>::kLeftStride + j);
        }
      }
      total += (chains[0] + chains[1]) + (chains[2] + chains[3]);
    }
    store(sums + j, total);
  }
}

// to[vector, row, lane] = rows - centre, or the rows themselves without a centre.
template <class T>
CDIST_NOINLINE void pack_rows(const GatheredRows<T> rows, const T* centre, T* to) {
  for_each_tile<2>(0, ceil_div(rows.features, kLanes<T>), [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    const int64_t k = vector * kLanes<T>, left = rows.features - k;
    Vector<T> origin[kVectors] = {};
    for (int v = 0; centre && v < kVectors; ++v)
      origin[v] = load_up_to(centre + k + v * kLanes<T>, left - v * kLanes<T>);
    for (int64_t n = 0; n < rows.count; ++n) {
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(to + GemmScratch<T>::at(n, k + v * kLanes<T>),
              load_up_to(rows[n] + k + v * kLanes<T>, left - v * kLanes<T>) - origin[v]);
    }
  });
}

template <bool kIsOfX, class T>
CDIST_NOINLINE void add_gemm_step(const GemmStep<T>& step, GemmScratch<T>& scratch, Prefetcher (&next)[3]) {
  const int64_t features = step.y.features;
  const T* const centre = step.group.centre;
  T sums[kGemmBlock];
  (kIsOfX ? sum_lines<T> : sum_across_lines<T>)(scratch.left, step.group.rows.count, step.y.count, sums);
  const auto pack = [&](Range k) CDIST_INLINE_LAMBDA {
    pack_rows<T>({step.other().sliced(k), step.other().order}, centre + k.begin, scratch.panel);
  };
  const auto epilogue = [&](int64_t row, int64_t k, Vector<T> products) CDIST_INLINE_LAMBDA {
    const Vector<T> centred = load(scratch.own + scratch.at(row, k)) - load_up_to(centre + k, features - k);
    add_to_total(scratch, row, k, multiply_add(centred, splat(sums[row]), -products));
  };
  multiply_block<!kIsOfX, kBackwardRun<T>>(scratch, step.own().count, features, step.other().count, next, pack,
                                           epilogue);
}

template <class T>
CDIST_NOINLINE void gemm_gradient(const GemmBackwardSchedule& schedule, Worker& worker, Range tasks) {
  const Problem& problem = schedule.problem;
  const bool is_of_x = schedule.is_of_x;
  GemmScratch<T>& scratch = worker.scratch<GemmScratch<T>>();
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t batch = task;
    const Range features = schedule.features.take(batch), piece = schedule.pieces.take(batch);
    const int64_t block = schedule.blocks.take_index(batch);
    const Range whole = schedule.blocks.at(block),
                rows{whole.begin + piece.begin, min(whole.begin + piece.end, whole.end)};
    if (rows.size() <= 0) continue;
    const BatchOffsets at = problem.batch.offsets(batch);
    const auto step_at = [&](int64_t index) CDIST_INLINE_LAMBDA -> GemmStep<T> {
      const Range others = schedule.steps.at(index), cols = is_of_x ? others : rows;
      return {problem,
              at,
              {problem, schedule.x, batch, is_of_x ? block : index, is_of_x ? rows : others, features},
              {{problem.y, at.y, cols, features}, nullptr},
              cols,
              is_of_x};
    };

    for (int64_t k = 0; k < features.size(); k += kLanes<T>) {
      for (T* sums : {scratch.totals, scratch.runs}) memset(sums + scratch.at(0, k), 0, rows.size() * kVectorBytes);
    }
    pack_rows<T>(step_at(0).own(), nullptr, scratch.own);
    for (int64_t index = 0; index < schedule.steps.count; ++index) {
      if (worker.is_interrupted()) return;
      const GemmStep<T> step = step_at(index);
      FlaggedPairs flagged = {};
      compute_gemm_coefficients(step, scratch.left, flagged);
      add_flagged_pairs(step, flagged, scratch);
      Prefetcher next[3];
      if (index + 1 < schedule.steps.count) {
        const GemmStep<T> ahead = step_at(index + 1);
        const GatheredRows<T>& x = ahead.group.rows;
        const int64_t tiles = count_tiles<T>(rows.size(), features.size());
        next[0] = ahead.other().prefetcher({0, features.size()}, tiles);
        next[1] = Prefetcher(problem.grad_output, at.grad_output, {0, x.count}, ahead.cols, tiles).gathered(x.order);
        next[2] = Prefetcher(problem.distances, at.distances, {0, x.count}, ahead.cols, tiles).gathered(x.order);
      }
      is_of_x ? add_gemm_step<true>(step, scratch, next) : add_gemm_step<false>(step, scratch, next);
    }

    const int64_t first_row = batch * schedule.blocks.length;
    for (int64_t n = 0; n < rows.size(); ++n) {
      for (int64_t k = 0; k < features.size(); k += kLanes<T>)
        store(scratch.left + k, load(scratch.totals + scratch.at(n, k)) + load(scratch.runs + scratch.at(n, k)));
      const int64_t row = is_of_x ? schedule.x.order[first_row + rows.begin + n] : rows.begin + n;
      const int64_t offset = (first_row + row) * problem.features + features.begin;
      write({schedule.gradient.data, schedule.gradient.dtype, offset, 1, features.size()}, scratch.left);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
