// Sorts the rows of x into groups of nearby rows, finds their centres, and samples how many pairs fail the guard.
//
// A task owns one section (see GroupSchedule), and bisects it recursively along the line through two distant rows.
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
static_assert(kMaxSectionGroups * kGemmBlock * sizeof(KeyedRow) <= kGemmScratchBytes);

}  // namespace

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
CDIST_INLINE T bisection_key(const T* row, const T* from, const T* to, int64_t features) {
  Vector<T> sum{};
  Bits<Vector<T>> bits{};
  for (int64_t k = 0; k < features; k += kLanes<T>) {
    const Vector<T> coordinates = load_up_to(row + k, features - k), origin = load_up_to(from + k, features - k);
    sum += (coordinates - origin) * (load_up_to(to + k, features - k) - origin);
    bits |= Bits<Vector<T>>(coordinates);
  }
  const T key = sum_of_lanes(sum);
  return key == key && any(Vector<T>(bits) != 0) ? key : RealTraits<T>::kInfinity;
}

template <class T>
CDIST_NOINLINE void bisect(const Rows<T> x, KeyedRow* rows, int64_t count, int64_t group_rows, Worker& worker) {
  if (count <= group_rows) return;
  const T* const from = distant_row(x, rows, count, x[rows[count / 2].row]);
  const T* const to = distant_row(x, rows, count, from);
  for (int64_t n = 0; n < count; ++n) {
    if (is_interrupted_in_row(worker, x)) return;
    rows[n].key = bisection_key(x[rows[n].row], from, to, x.features);
  }
  const int64_t half = ceil_div(count, group_rows) / 2 * group_rows;
  std::nth_element(rows, rows + half, rows + count);
  bisect(x, rows, half, group_rows, worker);
  bisect(x, rows + half, count - half, group_rows, worker);
}

// The mean of some of the rows. It is taken relative to the first, so that equal rows are exactly their centre.
template <class T>
CDIST_NOINLINE void find_centre(const GatheredRows<T> rows, T* centre) {
  constexpr int64_t kEvery = 3;
  // Subtracting a number up to this size from a finite one cannot overflow.
  constexpr T kMaxCentre = sizeof(T) == 4 ? 0x1p100 : 0x1p960;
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

  // A linear congruential generator, since evenly spaced samples could miss a periodic pattern.
  const int64_t number = batch * schedule.x.groups.count + index;
  uint64_t state = number;
  const auto random_below = [&](int64_t limit) CDIST_INLINE_LAMBDA {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return int64_t(state >> 16) % limit;
  };
  const BatchOffsets at = problem.batch.offsets(batch);
  int32_t flagged = 0;
  for (int64_t n = 0; n < schedule.x.samples; ++n) {
    const int64_t i = random_below(group.rows.count), j = random_below(problem.cols);
    flagged += is_flagged(schedule, at, group, i, j);
  }
  schedule.x.flagged[number] = flagged;
}

template <class T>
CDIST_NOINLINE void group_rows(const GroupSchedule& schedule, Worker& worker, Range tasks) {
  const Problem& problem = schedule.problem;
  const int64_t size = schedule.x.groups.piece;
  KeyedRow* const rows = worker.scratch<KeyedRow[kMaxSectionGroups * kGemmBlock]>();
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t batch = task;
    const Range section = schedule.x.sections.take(batch);
    const Rows<T> x(problem.x, problem.batch.offsets(batch).x, {0, problem.rows}, {0, problem.features});
    for (int64_t n = 0; n < section.size(); ++n) rows[n].row = int32_t(section.begin + n);
    bisect(x, rows, section.size(), size, worker);
    for (int64_t n = 0; n < section.size(); ++n)
      schedule.x.order[batch * problem.rows + section.begin + n] = rows[n].row;
    for (int64_t first = section.begin; first < section.end; first += size) {
      if (worker.is_interrupted()) return;
      describe_group<T>(schedule, batch, first / size);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
