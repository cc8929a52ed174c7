// Sorts the rows of x into groups of nearby rows, finds their centres, and samples how many pairs fail the guard.
//
// Each row is first reduced to a sketch: a random projection to a few features, which roughly keeps distances. A task
// then bisects one section recursively, along the line through two distant sketches (see GroupSchedule).
// Any order and any centres give correct results. Good ones only flag fewer pairs.
#pragma once

#include <algorithm>

#include "cpu/gemm_backward.h"
#include "cpu/gemm_forward.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

// Its internal linkage extends to std::nth_element's instances, so no other instruction set can link to them.
struct KeyedRow {
  double key;
  int32_t row;

  bool operator<(const KeyedRow& other) const { return key < other.key || (key == other.key && row < other.row); }
};
static_assert(kMaxSectionGroups * kGemmBlock * sizeof(KeyedRow) <= kSortScratchBytes);

}  // namespace

// A linear congruential generator.
struct Random {
  uint64_t state;

  CDIST_INLINE uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32; }
  CDIST_INLINE int64_t below(int64_t limit) { return next() % limit; }
};

// sketch[n] = the sum of the features k = n (mod kSketchFeatures), each with a random sign.
template <class T>
CDIST_NOINLINE void sketch_rows(const GroupSchedule& schedule, Worker& worker, Range tasks) {
  constexpr int kVectors = kSketchFeatures / kLanes<T>;
  static_assert(kMaxGemmFeatures * sizeof(T) <= kGemmScratchBytes);
  const Problem& problem = schedule.problem;
  T* const signs = worker.scratch<T[kMaxGemmFeatures]>();
  Random random{1};
  for (int64_t k = 0; k < round_up(problem.features, kSketchFeatures); ++k) signs[k] = int(random.next() >> 31) * 2 - 1;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t batch = task;
    const Range rows = schedule.x.groups.take(batch);
    const Rows<T> x(problem.x, problem.batch.offsets(batch).x, rows, {0, problem.features});
    T* sketch = static_cast<T*>(schedule.x.sketches) + (batch * problem.rows + rows.begin) * kSketchFeatures;
    for (int64_t i = 0; i < x.count; ++i, sketch += kSketchFeatures) {
      Vector<T> sums[kVectors] = {};
      for (int64_t first = 0; first < x.features; first += kSketchFeatures) {
        CDIST_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t k = first + v * kLanes<T>;
          if (k < x.features) sums[v] += load_up_to(x[i] + k, x.features - k) * load(signs + k);
        }
      }
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sketch + v * kLanes<T>, sums[v]);
    }
  }
}

// The row farthest from `from`, among a few.
template <class T>
CDIST_NOINLINE const T* distant_row(const Rows<T> x, const KeyedRow* rows, int64_t count, const T* from) {
  constexpr int64_t kCandidates = 16;
  const T* farthest = from;
  T largest = 0;
  for (int64_t n = 0; n < count; n += ceil_div(count, kCandidates)) {
    const T square = squared_distance(x[rows[n].row], from, x.features);
    if (square > largest && is_finite(square)) largest = square, farthest = x[rows[n].row];
  }
  return farthest;
}

// (row - from) . (to - from). Zero rows, which are often padding, and NaN come last, so that they fill their own
// groups.
template <class T>
CDIST_INLINE T bisection_key(const T* row, const T* from, const T* to) {
  Vector<T> sum{};
  Bits<Vector<T>> bits{};
  for (int k = 0; k < kSketchFeatures; k += kLanes<T>) {
    const Vector<T> coordinates = load(row + k), origin = load(from + k);
    sum += (coordinates - origin) * (load(to + k) - origin);
    bits |= Bits<Vector<T>>(coordinates);
  }
  const T key = sum_of_lanes(sum);
  return key == key && any(Vector<T>(bits) != 0) ? key : RealTraits<T>::kInfinity;
}

template <class T>
CDIST_NOINLINE void bisect(const Rows<T> x, KeyedRow* rows, int64_t count, int64_t group_rows) {
  if (count <= group_rows) return;
  const T* const from = distant_row(x, rows, count, x[rows[count / 2].row]);
  const T* const to = distant_row(x, rows, count, from);
  for (int64_t n = 0; n < count; ++n) rows[n].key = bisection_key(x[rows[n].row], from, to);
  const int64_t half = ceil_div(count, group_rows) / 2 * group_rows;
  std::nth_element(rows, rows + half, rows + count);
  bisect(x, rows, half, group_rows);
  bisect(x, rows + half, count - half, group_rows);
}

template <class T>
CDIST_NOINLINE void sort_sections(const GroupSchedule& schedule, Worker& worker, Range tasks) {
  const RowGroups& x = schedule.x;
  KeyedRow* const rows = worker.scratch<KeyedRow[kMaxSectionGroups * kGemmBlock]>();
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t batch = task;
    const Range section = x.sections.take(batch);
    const int64_t first = batch * x.sections.length;
    const Rows<T> sketches({x.sketches, kSketchFeatures}, 0, {first, first + x.sections.length}, {0, kSketchFeatures});
    for (int64_t n = 0; n < section.size(); ++n) rows[n].row = int32_t(section.begin + n);
    bisect(sketches, rows, section.size(), x.groups.piece);
    for (int64_t n = 0; n < section.size(); ++n) x.order[first + section.begin + n] = rows[n].row;
  }
}

// The mean of some of the rows. It is taken relative to the first, so that equal rows are exactly their centre.
template <class T>
CDIST_NOINLINE void find_centre(const GatheredRows<T> rows, T* centre) {
  constexpr int64_t kEvery = 3;
  // Subtracting a number up to this size from a finite one cannot overflow.
  static constexpr T kMaxCentre = sizeof(T) == 4 ? 0x1p100 : 0x1p960;
  const T share = T(1) / ceil_div(rows.count, kEvery);
  for (int64_t k = 0; k < rows.features; k += kLanes<T>) {
    const int64_t left = rows.features - k;
    const auto usable = [](Vector<T> a) CDIST_INLINE_LAMBDA { return absolute(a) <= kMaxCentre ? a : Vector<T>{}; };
    const Vector<T> first = usable(load_up_to(rows[0] + k, left));
    Vector<T> sum{};
    for (int64_t n = 0; n < rows.count; n += kEvery) sum += usable(load_up_to(rows[n] + k, left)) - first;
    store_up_to(centre + k, first + sum * share, left);
  }
}

template <class T>
CDIST_INLINE bool is_flagged(const GroupSchedule& schedule, BatchOffsets at, const Group<T>& group, int64_t i,
                             int64_t j) {
  const Problem& problem = schedule.problem;
  if (schedule.direction == Direction::forward) {
    const T* const y = Rows<T>(problem.y, at.y, {j, j + 1}, {0, problem.features})[0];
    const T norm = checked_norm(squared_distance(y, group.centre, problem.features), y, group.centre, problem.features);
    return !passes_forward_guard<T>(squared_distance(group.rows[i], y, problem.features), group.norms[i] + norm);
  }
  const Vector<T> grad_output = read_splat<T>(problem.grad_output, at.grad_output, group.rows.index(i), j);
  const Vector<T> distance = read_splat<T>(problem.distances, at.distances, group.rows.index(i), j);
  return BackwardGuard<T>(group.norms[i]).failures(gemm_coefficient<T>(grad_output, distance), grad_output, distance);
}

template <class T>
CDIST_NOINLINE void describe_group(const GroupSchedule& schedule, int64_t batch, int64_t index) {
  const Problem& problem = schedule.problem;
  const Group<T> group(problem, schedule.x, batch, index, schedule.x.groups.at(index), {0, problem.features});
  find_centre(group.rows, group.centre);
  for (int64_t i = 0; i < group.rows.count; ++i) {
    const T* const row = group.rows[i];
    group.norms[i] =
        checked_norm(squared_distance(row, group.centre, problem.features), row, group.centre, problem.features);
  }

  // Evenly spaced samples could miss a periodic pattern.
  const int64_t number = batch * schedule.x.groups.count + index;
  Random random{uint64_t(number)};
  const BatchOffsets at = problem.batch.offsets(batch);
  int32_t flagged = 0;
  for (int64_t n = 0; n < schedule.x.samples; ++n) {
    const int64_t i = random.below(group.rows.count), j = random.below(problem.cols);
    flagged += is_flagged(schedule, at, group, i, j);
  }
  schedule.x.flagged[number] = flagged;
}

template <class T>
CDIST_NOINLINE void describe_groups(const GroupSchedule& schedule, Worker& worker, Range tasks) {
  const int64_t groups = schedule.x.groups.count;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task)
    describe_group<T>(schedule, task / groups, task % groups);
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
