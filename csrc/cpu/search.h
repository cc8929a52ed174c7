// The k nearest rows of y for each row of x, with the sums of mainloop.h and the finalization of pairwise.h.
//
// A task owns a block of rows and loops over one part of the columns, a block per step (see SearchSchedule). Most sums
// are too large to matter and are never finalized. Candidates are ordered by distance and then by index, and a pair's
// distance does not depend on its block, so the partition never changes the result.
#pragma once

#include "cpu/neighbour_heap.h"
#include "cpu/pairwise.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The part of a range that is not padding. Its size is negative or 0 if there is none.
CDIST_INLINE Range unpadded(Range range, const Segments& segments, int64_t batch) {
  return {range.begin, range.begin + segments.real_rows(batch, range.begin, range.size())};
}

// One list for each row of each matrix.
template <class T>
CDIST_INLINE NeighbourHeap<T> results_of(const Search& search) {
  return {static_cast<T*>(search.distances), search.indices, search.k};
}

template <class T>
CDIST_INLINE NeighbourHeap<T> lists_of_part(const SearchSchedule& schedule, void* workspace, int64_t part) {
  if (schedule.parts.count == 1) return results_of<T>(schedule.search);
  const int64_t k = schedule.search.k, slots = schedule.parts.count * schedule.merge_tasks * k;
  int64_t* const indices = static_cast<int64_t*>(workspace);
  return NeighbourHeap<T>{reinterpret_cast<T*>(indices + slots), indices, k}[part * schedule.merge_tasks];
}

// The minimum sum in each lane, or inf. NaN is ignored.
template <class T>
CDIST_INLINE Vector<T> min_sums(const T* sums, int64_t count) {
  constexpr int kWidth = kLanes<T>, kChains = 4;
  Vector<T> minimum[kChains];
  CDIST_UNROLL
  for (int chain = 0; chain < kChains; ++chain) minimum[chain] = splat(RealTraits<T>::kInfinity);
  int64_t j = 0;
  for (; j + kChains * kWidth <= count; j += kChains * kWidth) {
    CDIST_UNROLL
    for (int chain = 0; chain < kChains; ++chain) minimum[chain] = min(minimum[chain], load(sums + j + chain * kWidth));
  }
  for (; j < count; j += kWidth) minimum[0] = min(minimum[0], load(sums + j));
  return min(min(minimum[0], minimum[1]), min(minimum[2], minimum[3]));
}

// Offers row i of a block to its list. The columns start at first_col, and `skipped` is a column to exclude, or -1.
template <class Metric, class T>
CDIST_NOINLINE void offer_row(const Metric metric, const T* sums, ZeroCheck<T>& block, int64_t i, int64_t first_col,
                              int64_t skipped, const NeighbourHeap<T> nearest) {
  const int64_t count = block.y.count;
  T bound = metric.sum_bound(nearest.farthest_distance());
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    const Vector<T> vector = load(sums + j);
    if (!any(~(vector > bound))) continue;
    const Bits<Vector<T>> keys = sort_keys_of(finalize_vector(metric, vector, block, i, j));
    // Columns come in order, so one that ties with the farthest has the higher index and is rejected.
    for (uint32_t lanes = lane_flags(keys < nearest.farthest().key); lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      const int64_t index = first_col + j + lane;
      if (j + lane < count && index != skipped) nearest.offer({keys[lane], index});
    }
    bound = metric.sum_bound(nearest.farthest_distance());
  }
}

template <class Metric, class T>
CDIST_NOINLINE void search_block(const Metric metric, const SearchSchedule& schedule, BatchOffsets at, Range rows,
                                 Range part, const NeighbourHeap<T> lists, Worker& worker) {
  const Problem& problem = schedule.search.problem;

  const Range features{0, problem.features};
  const Rows<T> x(problem.x, at.x, rows, features);
  for (int64_t first = part.begin; first < part.end; first += schedule.step_cols) {
    const Rows<T> y(problem.y, at.y, {first, min(first + schedule.step_cols, part.end)}, features);
    const int64_t stride = round_up(y.count, kLanes<T>);
    T* const sums = sum_block(metric, schedule.lanes_hold_features, x, y, worker, stride);
    if (worker.is_interrupted()) return;
    ZeroCheck<T> check{x, y};
    for (int64_t i = 0; i < x.count && !is_interrupted_in_row(worker, x); ++i) {
      T* const line = sums + i * stride;
      for (int64_t j = y.count; j < stride; ++j) line[j] = RealTraits<T>::kInfinity;
      if (!any(~(min_sums(line, stride) > metric.sum_bound(lists[i].farthest_distance())))) continue;
      offer_row(metric, line, check, i, first, schedule.search.exclude_self ? rows.begin + i : -1, lists[i]);
    }
  }
}

template <class Metric>
CDIST_NOINLINE void search_parts(const Metric metric, const SearchSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  constexpr int64_t kLongList = 1024;
  const Search& search = schedule.search;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t digits = task;
    const Range rows = schedule.rows.take(digits);
    const int64_t part = schedule.parts.take_index(digits), batch = digits;
    const NeighbourHeap<T> lists =
        lists_of_part<T>(schedule, worker.partials, part)[batch * search.problem.rows + rows.begin];
    for (int64_t i = 0; i < rows.size(); ++i) lists[i].clear();

    const Range real_rows = unpadded(rows, search.problem.x.segments, batch);
    const Range cols = unpadded(schedule.parts.at(part), search.problem.y.segments, batch);
    if (real_rows.size() > 0 && cols.size() > 0) {
      search_block(metric, schedule, search.problem.batch.offsets(batch), real_rows, cols, lists, worker);
    }
    if (schedule.parts.count > 1) continue;
    for (int64_t i = 0; i < rows.size() && (search.k < kLongList || !worker.poll()); ++i) lists[i].sort();
  }
}

template <class T>
CDIST_NOINLINE void merge_lists(const SearchSchedule& schedule, Worker& worker, Range tasks) {
  for (int64_t row = tasks.begin; row < tasks.end; ++row) {
    const NeighbourHeap<T> result = results_of<T>(schedule.search)[row];
    result.clear();
    for (int64_t part = 0; part < schedule.parts.count; ++part) {
      const NeighbourHeap<T> list = lists_of_part<T>(schedule, worker.partials, part)[row];
      for (int64_t slot = 0; slot < list.k; ++slot) result.offer(list.at(slot));
    }
    result.sort();
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
