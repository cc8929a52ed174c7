// The last stage of a radius search: sorts each row's keys, and replaces them with its pairs.
#pragma once

#include "cpu/half_rows.h"
#include "cpu/pair_distances.h"
#include "cpu/spatial.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// A few distinct keys are placed by counting the smaller ones, which takes no branch that depends on them. They are
// compared in 32 bits, without their `unused` bits below kImageBits.
CDIST_NOINLINE void sort_row(int64_t* keys, int64_t count, int64_t cols, int image_bits, int unused) {
  constexpr int kWidth = kLanes<int32_t>, kVectors = 2, kMaxRanked = 32 * kWidth;
  if (count > kMaxRanked || cols > INT32_MAX >> (image_bits - unused)) return sort_keys(keys, count);
  int64_t unsorted[kMaxRanked];
  int32_t narrow[kMaxRanked + kVectors * kWidth], ranks[kMaxRanked];
  for (int n = 0; n < count; ++n) {
    const int64_t key = unsorted[n] = keys[n], col = key >> image_bits;
    narrow[n] = int32_t(key - (col << image_bits) + (col << (image_bits - unused)));
  }
  CDIST_UNROLL
  for (int v = 0; v < kVectors; ++v) store(narrow + count + v * kWidth, Vector<int32_t>{});
  for (int first = 0; first < count; first += kVectors * kWidth) {
    Vector<int32_t> smaller[kVectors] = {};
    for (int other = 0; other < count; ++other) {
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v) smaller[v] -= narrow[other] < load(narrow + first + v * kWidth);
    }
    CDIST_UNROLL
    for (int v = 0; v < kVectors; ++v) store(ranks + first + v * kWidth, smaller[v]);
  }
  for (int n = 0; n < count; ++n) keys[ranks[n]] = unsorted[n];
}

template <class T>
CDIST_INLINE void prefetch_rows(const PairList& pairs, Range stored, int image_bits) {
  constexpr int64_t kMaxPrefetches = 128;
  for (int64_t at = stored.begin; at < min(stored.end, stored.begin + kMaxPrefetches); ++at)
    prefetch_row<T>(pairs.y, (pairs.keys()[at] >> image_bits) * pairs.y.row_stride);
}

template <class T>
CDIST_NOINLINE void write_periodic_row(const Traversal& job, int64_t row, Range stored) {
  const PairList pairs = job.pairs;
  const Lattice lattice = pairs.lattices[job.x.clouds.of_row(row)];
  const int64_t features = job.x.features;
  const Lattice::Wrapped point = lattice.wrap(PairList::point_of<T>(pairs.x, row, features));
  prefetch_rows<T>(pairs, stored, kImageBits);
  sort_row(pairs.keys() + stored.begin, stored.size(), job.y.clouds.rows, kImageBits, kImageBits - lattice.code_bits());
  for (int64_t at = stored.begin; at < stored.end; ++at)
    pairs.write_periodic<T>(at, row, point, pairs.keys()[at], lattice, features);
}

template <class Metric>
CDIST_INLINE void write_row(const Metric& metric, const Traversal& job, int64_t row, Worker& worker) {
  using T = typename Metric::Real;
  const PairList pairs = job.pairs;
  const int64_t features = job.x.features;
  const Range stored = pairs.stored(row);
  const int64_t* const keys = pairs.keys();
  if (stored.size() == 0) return;
  if (pairs.lattices) return write_periodic_row<T>(job, row, stored);
  prefetch_rows<T>(pairs, stored, 0);
  sort_row(pairs.keys() + stored.begin, stored.size(), job.y.clouds.rows, 0, 0);
  const T* const x = static_cast<const T*>(pairs.x.data) + row * pairs.x.row_stride;
  const int64_t step = min<int64_t>(pairs_at_once(job), kLanes<T>), pitch = widened_pitch(pairs.y, features);
  T* const widened = pitch > 0 ? &worker.scratch<T>() : nullptr;
  for (int64_t first = stored.begin; first < stored.end && !worker.is_interrupted(); first += step) {
    const int count = int(min(stored.end - first, step));
    const T* y[kLanes<T>];
    if (sizeof(T) == 8 || pitch == 0) {
      for (int lane = 0; lane < kLanes<T>; ++lane) y[lane] = stored_row<T>(pairs.y, keys[first + min(lane, count - 1)]);
    } else {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const int64_t col = keys[first + min(lane, count - 1)];
        y[lane] = lane >= count ? y[0]
                                : read_row(pairs.y, 0, col, pairs.cols, {0, features}, pairs.y.scaling_of(col),
                                           widened + lane * pitch);
      }
    }
    const Vector<T> distances = pair_distances(metric, x, y, count, features);
    for (int lane = 0; lane < count; ++lane)
      pairs.write_in_form<T>(job.metric.form, first + lane, row, keys[first + lane], distances[lane]);
  }
}

template <class Metric>
CDIST_NOINLINE void write_pairs(const Metric metric, const RowSchedule<Traversal>& schedule, Worker& worker,
                                Range tasks) {
  const PairList& pairs = schedule.job.pairs;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    if (task < schedule.rows.count) {
      const Range rows = schedule.rows.at(task);
      for (int64_t row = rows.begin; row < rows.end; ++row) write_row(metric, schedule.job, row, worker);
      continue;
    }
    const int64_t first = pairs.totals->pairs + (task - schedule.rows.count) * kSpareEntriesPerTask;
    for (int64_t at = first; at < min(first + kSpareEntriesPerTask, pairs.capacity); ++at)
      pairs.write_spare<typename Metric::Real>(at, schedule.job.x.features);
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
