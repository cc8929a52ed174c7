// The same gradient as gradient_tiles, for when a tile would be mostly empty: many tiny matrices, or a tiny call.
//
// A group of lanes owns a few features of one row. The lanes stride over the rows of y, reading straight from global
// memory, and then reduce their sums.
// Error: at most kGradientRun + 9 roundings of the sum of the terms' magnitudes.
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/backward/cursor.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kSmallFeatures;

template <class Metric>
__global__ void __launch_bounds__(plan::kFlatThreads, 3)
    gradient_small(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output, const Metric metric) {
  using T = typename Metric::Real;
  const Problem& problem = vjp.problem;
  const ItemPlace<kSmallFeatures> item(launch, group_index(launch));
  const Split split(launch, blockIdx.y);
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);

  T sums[kSmallFeatures] = {};
  if (lane < split.length) {
    Cursor cursor(vjp, item.batch, split.begin + lane);
    T x[kSmallFeatures], totals[kSmallFeatures] = {};
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k)
      x[k] = k < item.cols ? row_of<T>(problem.x, cursor.at.x, item.row)[item.col + k] : T(0);

#pragma unroll 1
    for (int left = (split.length - lane + lanes - 1) >> (__ffs(lanes) - 1);;) {
      // A summation run never crosses from one matrix to the next.
      const int64_t in_matrix = (problem.cols - cursor.col + lanes - 1) >> (__ffs(lanes) - 1);
      const int count = int(min<int64_t>(min(left, +kGradientRun), in_matrix));
      const T* y = row_of<T>(problem.y, cursor.at.y, cursor.col) + item.col;
      const int64_t y_step = lanes * problem.y.row_stride;
      const auto add_term = [&](T grad_output, T distance, const T(&other)[kSmallFeatures]) {
        const auto weight = metric.grad_coefficient(grad_output, distance);
#pragma unroll
        for (int k = 0; k < kSmallFeatures; ++k) sums[k] = metric.accumulate_gradient(sums[k], x[k], other[k], weight);
      };
      const auto load_next_row = [&](T(&other)[kSmallFeatures]) {
#pragma unroll
        for (int k = 0; k < kSmallFeatures; ++k) other[k] = k < item.cols ? __ldg(y + k) : T(0);
        y += y_step;
      };

      const PairMatrix &grad_output = problem.grad_output, &distances = problem.distances;
      constexpr Dtype kReal = RealTraits<T>::kDtype;
      int done = 0;
      if (grad_output.dtype == kReal && distances.dtype == kReal && grad_output.condensed_rows == 0) {
        constexpr int kInFlight = kVectorWidth<T>;
        const T* g =
            static_cast<const T*>(grad_output.data) + cursor.at.grad_output + grad_output.offset(item.row, cursor.col);
        const T* d =
            static_cast<const T*>(distances.data) + cursor.at.distances + distances.offset(item.row, cursor.col);
#pragma unroll 1
        for (; done + kInFlight <= count; done += kInFlight) {
          T grad_outputs[kInFlight], lengths[kInFlight], others[kInFlight][kSmallFeatures];
#pragma unroll
          for (int n = 0; n < kInFlight; ++n, g += lanes * grad_output.col_stride, d += lanes * distances.col_stride) {
            grad_outputs[n] = __ldg(g);
            lengths[n] = distances.data ? __ldg(d) : T(1);
            load_next_row(others[n]);
          }
#pragma unroll
          for (int n = 0; n < kInFlight; ++n) add_term(grad_outputs[n], lengths[n], others[n]);
        }
      }
#pragma unroll 1
      for (; done < count; ++done) {
        const int64_t col = cursor.col + done * lanes;
        T other[kSmallFeatures];
        load_next_row(other);
        if (!grad_output.holds(item.row, col)) continue;
        add_term(load<T>(grad_output, cursor.at.grad_output + grad_output.offset(item.row, col)),
                 distances.data ? load<T>(distances, cursor.at.distances + distances.offset(item.row, col)) : T(1),
                 other);
      }
      left -= count;
      if (left == 0) break;
#pragma unroll
      for (int k = 0; k < kSmallFeatures; ++k) compensated_add(totals[k], sums[k]);
      cursor.advance(problem, count * lanes);
    }
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) sums[k] += totals[k];
  }
  merge_lanes<true>(sums, lanes);

  if (!item.exists || lane != 0) return;
  const int64_t first = output.base(split.index, item.batch) + item.row * output.matrix.row_stride + item.col;
  with_elements<T>(output.matrix, [&](auto* out) {
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) {
      if (k < item.cols) out[first + k] = sums[k];
    }
  });
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientSmall&) {
  with_gradient_metric(job.problem(), [&](auto metric) {
    start(gradient_small<decltype(metric)>, job, 0, job.task(), job.launch, job.output(), metric);
  });
}

}  // namespace cdist::cuda
