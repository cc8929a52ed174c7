// The distances of chosen pairs, one in each lane, with the bits that the column tiles of mainloop.h give them. Every
// search returns these bits, whatever kernel found the pair.
#pragma once

#include "cpu/pairwise.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The vector form of sort_key_of.
template <class V>
CDIST_INLINE Bits<V> sort_keys_of(V distances) {
  return Bits<V>(distances == distances ? distances : splat(RealTraits<Lane<V>>::kNan));
}

// Sums kCount vectors of pairs in the runs of the column tiles. add_run(runs, features) accumulates one run.
template <class Metric, int kCount, class V, class AddRun>
CDIST_INLINE void sum_in_runs(V (&runs)[kCount], int64_t features, const AddRun& add_run) {
  constexpr int kRun = min(Metric::kRun, kMaxPanelK);
  CDIST_UNROLL
  for (int n = 0; n < kCount; ++n) runs[n] = V{};
  add_run(runs, Range{0, min<int64_t>(features, kRun)});
  if (CDIST_LIKELY(features <= kRun)) return;
  V totals[kCount] = {};
  for (int64_t k = kRun; k < features; k += kRun) {
    for (int n = 0; Metric::kAdds && n < kCount; ++n) compensated_add_lanes(totals[n], runs[n]);
    add_run(runs, Range{k, min(k + kRun, features)});
  }
  CDIST_UNROLL
  for (int n = 0; n < kCount; ++n) runs[n] += totals[n];
}

template <class Metric, class V>
CDIST_INLINE Mask<V> is_out_of_range(const Metric& metric, V sums) {
  if constexpr (Metric::kRescales) return (sums < metric.scalar.lowest) | (sums > metric.scalar.highest);
  return Mask<V>{};
}

// Finalizes the sums of the wanted lanes. The pair in a lane has the rows x_of(lane) and y_of(lane).
template <class Metric, class V, class XOf, class YOf>
CDIST_INLINE V finalize_pairs(const Metric& metric, V sums, Mask<V> wanted, int64_t features, const XOf& x_of,
                              const YOf& y_of) {
  V distances = metric.finalize(sums);
  if constexpr (Metric::kRescales) {
    for (uint32_t lanes = lane_flags(is_out_of_range(metric, sums) & wanted); lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      const Lane<V> recomputed = recompute_rescaled(metric, x_of(lane), y_of(lane), features);
      distances = first_lanes<V>(lane + 1) & ~first_lanes<V>(lane) ? splat(recomputed) : distances;
    }
  }
  return distances;
}

// From one row of x to a row of y in each of the first `count` lanes. The other pointers must be valid too.
template <class Metric, class T>
CDIST_NOINLINE Vector<T> pair_distances(const Metric& metric, const T* x, const T* const (&y)[kLanes<T>], int count,
                                        int64_t features) {
  using V = Vector<T>;
  V sums[1];
  sum_in_runs<Metric>(sums, features, [&](V(&runs)[1], Range run) CDIST_INLINE_LAMBDA {
    // A few features are cheaper to gather than to transpose.
    for (; run.size() > 0 && features <= 4; ++run.begin) {
      V column;
      CDIST_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) column[lane] = y[lane][run.begin];
      runs[0] = metric.accumulate(runs[0], splat(x[run.begin]), column);
    }
    for (int64_t k = run.begin; k < run.end; k += kLanes<T>) {
      V square[kLanes<T>];
      CDIST_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) square[lane] = load_up_to(y[lane] + k, run.end - k);
      transpose(square);
      CDIST_UNROLL
      for (int n = 0; n < kLanes<T>; ++n) {
        if (k + n < run.end) runs[0] = metric.accumulate(runs[0], splat(x[k + n]), square[n]);
      }
    }
  });
  return finalize_pairs(
      metric, sums[0], first_lanes<V>(count), features, [&](int) CDIST_INLINE_LAMBDA { return x; },
      [&](int lane) CDIST_INLINE_LAMBDA { return y[lane]; });
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
