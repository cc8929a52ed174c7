// The k nearest rows of y for each row of x, with the sums of mainloop.h and the finalization of pairwise.h.
//
// A task owns a block of rows and loops over one part of the columns, a block per step (see SearchSchedule). Most sums
// are too large to matter and are never finalized. Candidates are ordered by distance and then by index, and a pair's
// distance does not depend on its block, so the partition never changes the result.
#pragma once

#include "core/neighbour_heap.h"
#include "cpu/forms.h"
#include "cpu/half_rows.h"
#include "cpu/pair_distances.h"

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

// The list of one row, and the rules for entering it.
template <class T>
struct RowList : NeighbourHeap<T> {
  int64_t excluded;  // a column, or -1
  CandidateFilter<T> filter;

  CDIST_INLINE bool skips(int64_t col) const { return col == excluded || filter.skips(col); }
  CDIST_INLINE void offer(int64_t col, T distance) const {
    NeighbourHeap<T>::offer({sort_key_of(filter.distance(col, distance)), col});
  }
};

// Offers row i of a block to its list. The columns start at first_col. It
// begins with the vector that holds the minimum, so that columns in falling order do not each enter the list.
template <class Metric, class T>
CDIST_NOINLINE void offer_row(const Metric metric, const T* sums, Vector<T> minima, ZeroCheck<T>& block, int64_t i,
                              int64_t first_col, const RowList<T>& nearest) {
  const int64_t count = block.y.count, vectors = ceil_div(count, kLanes<T>);
  const T minimum = min_of_lanes(minima);
  int64_t j = 0;
  for (int64_t vector = vectors - 1; vector >= 0; --vector)
    j = any(load(sums + vector * kLanes<T>) == minimum) ? vector * kLanes<T> : j;

  T bound = metric.scalar.sum_bound(nearest.farthest_distance());
  for (int64_t left = vectors; left > 0; --left, j = (j == 0 ? vectors * kLanes<T> : j) - kLanes<T>) {
    const Vector<T> vector = load(sums + j);
    if (!any(~(vector > bound))) continue;
    const Bits<Vector<T>> keys = sort_keys_of(finalize_vector(metric, vector, block, i, j));
    // A column that ties with the farthest needs the lower index.
    const SortKey<T> end_key = nearest.farthest().key + (first_col + j < nearest.farthest().index);
    for (uint32_t lanes = lane_flags(keys < end_key); lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      const int64_t index = first_col + j + lane;
      if (j + lane < count && !nearest.skips(index)) nearest.offer(index, from_bits(keys[lane]));
    }
    bound = metric.scalar.sum_bound(nearest.farthest_distance());
  }
}

// The same for the sums of the skinny kernel. They are rounded differently from those of every other search, so they
// only choose which distances to compute.
template <class Metric, class T>
CDIST_NOINLINE void refine_row(const Metric metric, const T* sums, const T* x, const Rows<T> y, int64_t first_col,
                               const RowList<T>& nearest) {
  for (int64_t j = 0; j < y.count;) {
    const T bound = metric.scalar.sum_bound(nearest.farthest_distance()) * T(1 + 0x1p-14) + RealTraits<T>::kMinNormal;
    const T* rows[kLanes<T>];
    int64_t indices[kLanes<T>];
    int count = 0;
    for (; j < y.count && count < kLanes<T>; ++j) {
      if (sums[j] > bound || nearest.skips(first_col + j)) continue;
      rows[count] = y[j];
      indices[count++] = first_col + j;
    }
    if (count == 0) return;
    for (int lane = count; lane < kLanes<T>; ++lane) rows[lane] = rows[0];
    const Vector<T> distances = pair_distances(metric, x, rows, count, y.features);
    for (int lane = 0; lane < count; ++lane) nearest.offer(indices[lane], distances[lane]);
  }
}

// Returns false if it was interrupted.
template <class Metric, class T>
CDIST_INLINE bool search_step(const Metric& metric, const SearchSchedule& schedule, int64_t batch, BatchOffsets at,
                              Range rows, Range cols, const NeighbourHeap<T> lists, Worker& worker) {
  const Problem& problem = schedule.search.problem;
  const Rows<T> x(problem.x, at.x, rows, {0, problem.features});
  T* const widened = reinterpret_cast<T*>(&worker.scratch<char>() + kForwardScratchBytes);
  const Rows<T> y = problem.normalizes_y ? read_normalized(problem, cols, widened)
                                         : read_rows(problem.y, at.y, cols, {0, problem.features},
                                                     problem.y_scaling(at, cols.begin), widened);
  const int64_t stride = round_up(y.count, kLanes<T>);
  T* const sums = sum_block(metric, schedule.lanes_hold_features, x, y, worker, stride);
  if (worker.is_interrupted()) return false;
  ZeroCheck<T> check{x, y};
  for (int64_t i = 0; i < x.count && !is_interrupted_in_row(worker, x); ++i) {
    T* const line = sums + i * stride;
    const auto list = [&]() CDIST_INLINE_LAMBDA -> RowList<T> {
      const Search& search = schedule.search;
      return {lists[i], search.exclude_self ? rows.begin + i : -1, {search, batch, at, rows.begin + i}};
    };
    if (schedule.lanes_hold_features) {
      refine_row(metric, line, x[i], y, cols.begin, list());
      continue;
    }
    for (int64_t j = y.count; j < stride; ++j) line[j] = RealTraits<T>::kInfinity;
    const Vector<T> minima = min_sums(line, stride);
    if (any(~(minima > metric.scalar.sum_bound(lists[i].farthest_distance()))))
      offer_row(metric, line, minima, check, i, cols.begin, list());
  }
  return true;
}

// The steps go from a coarse sample of the columns to all of them, so that sorted columns give good bounds early. The
// last step, numbered -1 here, comes first of all.
template <class Metric, class T>
CDIST_NOINLINE void search_block(const Metric metric, const SearchSchedule& schedule, int64_t batch, BatchOffsets at,
                                 Range rows, Range part, const NeighbourHeap<T> lists, Worker& worker) {
  constexpr int64_t kRefinement = 8;
  const Cut steps{part.size(), schedule.step_cols};
  int64_t coarsest = 1;
  while (coarsest * kRefinement < steps.count) coarsest *= kRefinement;
  const auto visit = [&](int64_t step) CDIST_INLINE_LAMBDA {
    const Range cols = steps.at(step);
    return search_step(metric, schedule, batch, at, rows, {part.begin + cols.begin, part.begin + cols.end}, lists,
                       worker);
  };
  for (int64_t stride = coarsest, step = -1; stride > 0; stride /= kRefinement, step = 0) {
    for (; step < steps.count - 1; step += step < 0 ? 1 : stride) {
      const bool is_done = stride < coarsest && step % (stride * kRefinement) == 0;
      if (!is_done && !visit(step < 0 ? steps.count - 1 : step)) return;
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
    for (int64_t i = 0; i < rows.size(); ++i) lists[i].fill();

    const Range real_rows = unpadded(rows, search.problem.x.segments, batch);
    const Range cols = unpadded(schedule.parts.at(part), search.problem.y.segments, batch);
    if (real_rows.size() > 0 && cols.size() > 0) {
      search_block(metric, schedule, batch, search.problem.batch.offsets(batch), real_rows, cols, lists, worker);
    }
    if (schedule.parts.count > 1) continue;
    for (int64_t i = 0; i < rows.size() && (search.k < kLongList || !worker.poll()); ++i) lists[i].sort();
  }
}

template <class T>
CDIST_NOINLINE void merge_lists(const SearchSchedule& schedule, Worker& worker, Range tasks) {
  for (int64_t row = tasks.begin; row < tasks.end; ++row) {
    const NeighbourHeap<T> result = results_of<T>(schedule.search)[row];
    result.fill();
    for (int64_t part = 0; part < schedule.parts.count; ++part) {
      const NeighbourHeap<T> list = lists_of_part<T>(schedule, worker.partials, part)[row];
      for (int64_t slot = 0; slot < list.k; ++slot) result.offer(list.at(slot));
    }
    result.sort();
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
