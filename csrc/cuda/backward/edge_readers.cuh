// How gradient_edges finds the inputs of an edge from its number: its slot if it is one of a row's outgoing edges that
// are not sorted, and otherwise its place among the sorted edges of the chunk.
#pragma once

#include "cuda/backward/row_sums.cuh"

namespace cdist::cuda {

template <class T>
struct EdgeInputs {
  T grad_output, distance;
  int64_t y_row, y_matrix;
};

template <class T>
class AnyEdges {
 public:
  __device__ __forceinline__ AnyEdges(const plan::EdgeJob& job, int64_t matrix, int64_t row, bool are_sorted)
      : job_(job), matrix_(matrix), row_(row), are_sorted_(are_sorted) {}

  __device__ __forceinline__ EdgeInputs<T> read(uint32_t number) const {
    const Edge edge = are_sorted_ ? job_.vjp.sorted_edge(matrix_, job_.chunk.first_edge + number)
                                  : job_.vjp.edge(true, matrix_, row_, number);
    const T* const saved = static_cast<const T*>(edge.source->distances);
    return {__ldg(static_cast<const T*>(edge.source->grad_output) + edge.grad_output),
            saved ? __ldg(saved + edge.position) : T(1), edge.y_row(), edge.y_matrix};
  }

 private:
  const plan::EdgeJob& job_;
  const int64_t matrix_, row_;
  const bool are_sorted_;
};

// For EdgeVjp::has_plain_lists. The 64-bit divisions of AnyEdges take far longer than the term of a narrow row.
template <class T>
class PlainEdges {
 public:
  __device__ __forceinline__ PlainEdges(const plan::EdgeJob& job, int64_t matrix, int64_t row, bool are_sorted)
      : lists_(are_sorted ? job.vjp.incoming : job.vjp.outgoing),
        first_list_(are_sorted ? job.first_list : row),
        first_slot_(are_sorted ? job.first_slot : 0) {
    const BatchOffsets at = lists_.batch.offsets(matrix);
    const int64_t* const rows = are_sorted ? lists_.owners : lists_.indices;
    const int64_t position = at.distances + first_list_ * lists_.k + first_slot_;
    grad_outputs_ = static_cast<const T*>(lists_.grad_output) + at.grad_output + first_list_ * lists_.grad_list_stride;
    distances_ = lists_.distances ? static_cast<const T*>(lists_.distances) + position : nullptr;
    y_rows_ = rows ? rows + position : nullptr;
    y_matrix_ = at.y;
  }

  __device__ __forceinline__ EdgeInputs<T> read(uint32_t number) const {
    const uint32_t k = uint32_t(lists_.k), list = (first_slot_ + number) / k, slot = first_slot_ + number - list * k;
    return {__ldg(grad_outputs_ + list * lists_.grad_list_stride + slot * lists_.grad_slot_stride),
            distances_ ? __ldg(distances_ + number) : T(1), y_rows_ ? __ldg(y_rows_ + number) : first_list_ + list,
            y_matrix_};
  }

 private:
  const EdgeList& lists_;
  const int64_t first_list_;
  const uint32_t first_slot_;
  const T *grad_outputs_, *distances_;
  const int64_t* y_rows_;
  int64_t y_matrix_;
};

// Looks up the terms of the edges number_of(0) and on, up to `count` of them. Each step is taken for all the edges
// before the next, so that their loads overlap.
template <class Metric, class Rows, class Reader, class NumberOf>
__device__ __forceinline__ void look_up_edges(Term<Metric> (&terms)[kEdgesInFlight], const Metric& metric,
                                              const Rows& y, const Reader& reader, int count, NumberOf number_of) {
#pragma unroll
  for (Term<Metric>& term : terms) term = Term<Metric>::none();
  if (count <= 0) return;
  uint32_t numbers[kEdgesInFlight];
#pragma unroll
  for (int n = 0; n < kEdgesInFlight; ++n) numbers[n] = number_of(min(n, count - 1));
  EdgeInputs<typename Metric::Real> edges[kEdgesInFlight];
#pragma unroll
  for (int n = 0; n < kEdgesInFlight; ++n) edges[n] = reader.read(numbers[n]);
#pragma unroll
  for (int n = 0; n < kEdgesInFlight; ++n) {
    const auto& edge = edges[n];
    if (n < count && y.vjp.has_y_row(edge.y_row))
      terms[n] = {y.offset_of(edge.y_matrix, edge.y_row), metric.grad_coefficient(edge.grad_output, edge.distance)};
  }
}

}  // namespace cdist::cuda
