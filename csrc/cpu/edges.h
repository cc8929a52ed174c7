// gradient[i] = the sum over the edges (i, j) of accumulate_gradient(x[i], y[j]), which is the backward of every
// search.
//
// A task owns a block of rows and features (see EdgeSchedule), and adds each row's edges in order. Error: at most 4
// roundings of the sum of the terms' sizes, plus that of the terms.
#pragma once

#include "cpu/storage.h"
#include "cpu/workers.h"
#include "metrics/metrics.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct RowSums {
  alignas(kVectorBytes) T totals[kEdgeFeatureBytes / sizeof(T)], runs[kEdgeFeatureBytes / sizeof(T)];
};

template <class Metric, class T>
CDIST_INLINE void add_edge(const Metric& metric, const EdgeVjp& vjp, const Edge& edge, const T* x, Range features,
                           RowSums<T>& sums) {
  const int64_t j = edge.y_row();
  if (!vjp.has_y_row(j)) return;
  const T* y = static_cast<const T*>(vjp.y.data) + edge.y_matrix + j * vjp.y.row_stride + features.begin;
  const T* distances = static_cast<const T*>(edge.source->distances);
  Vector<T> coefficient[Metric::kCoefficientParts];
  metric.grad_coefficient(splat(static_cast<const T*>(edge.source->grad_output)[edge.grad_output]),
                          splat(distances ? distances[edge.position] : T(1)), coefficient);
  for (int64_t k = 0; k < features.size(); k += kLanes<T>) {
    const int64_t left = features.size() - k;
    Vector<T> total = load(sums.totals + k);
    Vector<T> run =
        metric.accumulate_gradient(load(sums.runs + k), load_up_to(x + k, left), load_up_to(y + k, left), coefficient);
    compensated_add_lanes(total, run);
    store(sums.totals + k, total);
    store(sums.runs + k, run);
  }
}

template <class Metric>
CDIST_NOINLINE void sum_edges(const Metric metric, const EdgeSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  constexpr int kEdgesInStep = 64;
  const EdgeVjp& vjp = schedule.vjp;
  const EdgeChunk& chunk = schedule.chunk;
  const int64_t unsorted = chunk.is_first && !vjp.sorts_outgoing ? vjp.out_degree() : 0;
  RowSums<T> sums;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t in_chunk = task;
    const Range columns = schedule.features.take(in_chunk), items = schedule.rows.take(in_chunk);
    const Range features{chunk.first_feature + columns.begin, chunk.first_feature + columns.end};
    const int64_t matrix = chunk.first_matrix + in_chunk, width = round_up(features.size(), kLanes<T>);
    const T* x = static_cast<const T*>(vjp.x.data) + (vjp.summed ? vjp.x_matrix(matrix) : 0) + features.begin;
    const SortedEdge* entries = schedule.entries + in_chunk * chunk.edges;
    int64_t next = range_of_row(entries, int(chunk.edges), uint32_t(items.begin)).begin;

    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t row = chunk.first_row + item;
      T* const carry = static_cast<T*>(chunk.carry) + 2 * (item * chunk.features + columns.begin);
      for (int64_t k = 0; k < width; k += kLanes<T>) {
        store(sums.totals + k, Vector<T>{});
        store(sums.runs + k, Vector<T>{});
      }
      for (int64_t k = 0; !chunk.is_first && k < features.size(); ++k)
        sums.totals[k] = carry[2 * k], sums.runs[k] = carry[2 * k + 1];

      for (int64_t n = 0; n < unsorted || (next < chunk.edges && entries[next].row == item); ++n) {
        if (n % kEdgesInStep == kEdgesInStep - 1 && worker.is_interrupted()) return;
        const Edge edge = n < unsorted ? vjp.edge(true, matrix, row, n)
                                       : vjp.sorted_edge(matrix, chunk.first_edge + entries[next++].number);
        add_edge(metric, vjp, edge, x + row * vjp.x.row_stride, features, sums);
      }

      if (!chunk.is_last) {
        for (int64_t k = 0; k < features.size(); ++k) carry[2 * k] = sums.totals[k], carry[2 * k + 1] = sums.runs[k];
        continue;
      }
      for (int64_t k = 0; k < width; k += kLanes<T>)
        store(sums.totals + k, load(sums.totals + k) + load(sums.runs + k));
      const int64_t first = (matrix * vjp.rows + row) * vjp.features + features.begin;
      write({vjp.gradient.data, vjp.gradient.dtype, first, 1, features.size()}, sums.totals);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
