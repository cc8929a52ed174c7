// gradient[i] = the sum over the edges (i, j) of accumulate_gradient(x[i], y[j]), which is the backward of every
// search.
//
// A task owns a block of rows and features (see EdgeSchedule), and adds each row's edges in order. Error: at most 4
// roundings of the sum of the terms' sizes, plus that of the terms.
#pragma once

#include "cpu/half_rows.h"
#include "cpu/workers.h"
#include "metrics/cosine_gradient.h"
#include "metrics/metrics.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct RowSums {
  alignas(kVectorBytes) T totals[kEdgeFeatureBytes / sizeof(T)], runs[kEdgeFeatureBytes / sizeof(T)];
};

// A vector's worth of one row's edges. Their loads overlap, and their coefficients are computed together.
template <class T>
struct StagedEdges {
  int64_t y_offsets[kLanes<T>], y_rows[kLanes<T>];
  T grad_outputs[kLanes<T>] = {}, distances[kLanes<T>] = {};
  int count = 0;

  CDIST_INLINE void stage(const EdgeVjp& vjp, const Edge& edge, int64_t first_feature) {
    const int64_t j = edge.y_row();
    if (!vjp.has_y_row(j)) return;
    const T* const saved = static_cast<const T*>(edge.source->distances);
    y_offsets[count] = edge.y_matrix + j * vjp.y.row_stride;
    y_rows[count] = j;
    prefetch_row<T>(vjp.y, y_offsets[count] + first_feature);
    grad_outputs[count] = static_cast<const T*>(edge.source->grad_output)[edge.grad_output];
    distances[count++] = saved ? saved[edge.position] : T(1);
  }

  template <class Metric>
  CDIST_INLINE void add_to(RowSums<T>& sums, const Metric& metric, const EdgeVjp& vjp, int64_t x_matrix, int64_t row,
                           Range part, T* widened) {
    if (count == 0) return;
    const int64_t features = part.size(), pitch = widened_pitch(vjp.y, features);
    const T* const x = read_row(vjp.x, x_matrix, row, vjp.rows, part, vjp.scaling_of(vjp.x, x_matrix, row),
                                widened + kLanes<T> * pitch);
    const T* y[kLanes<T>];
    if (sizeof(T) == 8 || pitch == 0) {
      for (int n = 0; n < count; ++n) y[n] = static_cast<const T*>(vjp.y.data) + y_offsets[n] + part.begin;
    } else {
      for (int n = 0; n < count; ++n) {
        const int64_t j = y_rows[n], matrix = y_offsets[n] - j * vjp.y.row_stride;
        y[n] = read_row(vjp.y, matrix, j, vjp.cols, part, vjp.scaling_of(vjp.y, matrix, j), widened + n * pitch);
      }
    }
    constexpr int kParts = Metric::kCoefficientParts;
    Vector<T> coefficients[kParts];
    metric.grad_coefficient(load(grad_outputs), load(distances), coefficients);
    for (int64_t k = 0; k < features; k += kLanes<T>) {
      const Vector<T> own = load_up_to(x + k, features - k);
      Vector<T> total = load(sums.totals + k), run = load(sums.runs + k);
      for (int n = 0; n < count; ++n) {
        Vector<T> coefficient[kParts];
        CDIST_UNROLL
        for (int part = 0; part < kParts; ++part) coefficient[part] = splat<T>(coefficients[part][n]);
        run = metric.accumulate_gradient(run, own, load_up_to(y[n] + k, features - k), coefficient);
        compensated_add_lanes(total, run);
      }
      store(sums.totals + k, total);
      store(sums.runs + k, run);
    }
    count = 0;
  }
};

// Sorted edges lie anywhere in their lists.
template <class T>
CDIST_INLINE void prefetch_edge(const Edge& edge) {
  const EdgeList& source = *edge.source;
  prefetch_to_l2(static_cast<const T*>(source.grad_output) + edge.grad_output);
  if (source.distances) prefetch_to_l2(static_cast<const T*>(source.distances) + edge.position);
  if (source.owners) prefetch_to_l2(source.owners + edge.position);
}

template <class Metric>
CDIST_NOINLINE void sum_edges(const Metric metric, const EdgeSchedule& schedule, Worker& worker, Range tasks) {
  using T = typename Metric::Real;
  constexpr int kEdgesInStep = 64, kEdgesAhead = 24;
  const EdgeVjp& vjp = schedule.vjp;
  const EdgeChunk chunk = schedule.chunk;
  const int64_t unsorted = chunk.is_first && !vjp.sorts_outgoing ? vjp.out_degree() : 0;
  RowSums<T> sums;
  StagedEdges<T> staged;
  T* const widened = schedule.scratch_bytes > 0 ? &worker.scratch<T>() : nullptr;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t in_chunk = task;
    const Range columns = schedule.features.take(in_chunk), items = schedule.rows.take(in_chunk);
    const Range features{chunk.first_feature + columns.begin, chunk.first_feature + columns.end};
    const int64_t matrix = chunk.first_matrix + in_chunk, width = round_up(features.size(), kLanes<T>);
    const int64_t x_matrix = vjp.summed ? vjp.x_matrix(matrix) : 0;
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
        if (n >= unsorted && !vjp.incoming.is_sorted && next + kEdgesAhead < chunk.edges)
          prefetch_edge<T>(vjp.sorted_edge(matrix, chunk.first_edge + entries[next + kEdgesAhead].number));
        const Edge edge = n < unsorted ? vjp.edge(true, matrix, row, n)
                                       : vjp.sorted_edge(matrix, chunk.first_edge + entries[next++].number);
        staged.stage(vjp, edge, features.begin);
        if (staged.count == kLanes<T>) staged.add_to(sums, metric, vjp, x_matrix, row, features, widened);
      }
      staged.add_to(sums, metric, vjp, x_matrix, row, features, widened);

      if (!chunk.is_last) {
        for (int64_t k = 0; k < features.size(); ++k) carry[2 * k] = sums.totals[k], carry[2 * k + 1] = sums.runs[k];
        continue;
      }
      for (int64_t k = 0; k < width; k += kLanes<T>)
        store(sums.totals + k, load(sums.totals + k) + load(sums.runs + k));
      if constexpr (std::is_same_v<Metric, Vectorized<CosineGradient>>) {
        const RowScaling scaling = *vjp.scaling_of(vjp.x, x_matrix, row);
        for (int64_t k = 0; k < width; k += kLanes<T>)
          store(sums.totals + k, CosineGradient::over_norm(load(sums.totals + k), scaling));
      }
      const int64_t first = (matrix * vjp.rows + row) * vjp.features + features.begin;
      write({vjp.gradient.data, vjp.gradient.dtype, first, 1, features.size()}, sums.totals);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
