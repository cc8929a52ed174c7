// The same gradient as gradient_tiles, where a tile would be mostly empty: many tiny matrices, or a tiny call.
//
// A group of lanes owns a few features of one row. Its lanes take the other side's rows in turn, straight from global
// memory, and then add their sums. Error: at most kGradientRun + 9 roundings of the sum of the terms' sizes.
#include "cuda/arch/memory.cuh"
#include "cuda/backward/cursor.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kSmallFeatures;

template <class Norm>
__global__ void __launch_bounds__(plan::kFlatThreads, 3)
    gradient_small(const __grid_constant__ Pull pull, const Launch launch, const Sink sink, const Norm norm) {
  using T = typename Norm::Real;
  const Problem& problem = pull.problem;
  const ItemPlace<kSmallFeatures> item(launch, group_index(launch));
  const Slice slice(launch, blockIdx.y);
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);

  T sums[kSmallFeatures] = {};
  if (lane < slice.length) {
    Walk walk(pull, item.batch, slice.begin + lane);
    T x[kSmallFeatures], totals[kSmallFeatures] = {};
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k)
      x[k] = k < item.cols ? row_of<T>(problem.x, walk.at.x, item.row)[item.col + k] : T(0);

#pragma unroll 1
    for (int left = (slice.length - lane + lanes - 1) >> (__ffs(lanes) - 1);;) {
      // One run stays within one matrix.
      const int64_t in_matrix = (problem.cols - walk.col + lanes - 1) >> (__ffs(lanes) - 1);
      const int count = int(lesser<int64_t>(lesser(left, +kGradientRun), in_matrix));
      const T* y = row_of<T>(problem.y, walk.at.y, walk.col) + item.col;
      const int64_t y_step = lanes * problem.y.row_stride;
      const auto add_term = [&](T upstream, T distance, const T(&other)[kSmallFeatures]) {
        const auto weight = norm.weigh(upstream, distance);
#pragma unroll
        for (int k = 0; k < kSmallFeatures; ++k) sums[k] = norm.pull(sums[k], x[k], other[k], weight);
      };
      const auto load_next_row = [&](T(&other)[kSmallFeatures]) {
#pragma unroll
        for (int k = 0; k < kSmallFeatures; ++k) other[k] = k < item.cols ? __ldg(y + k) : T(0);
        y += y_step;
      };

      const PairMatrix &upstream = problem.upstream, &distances = problem.distances;
      constexpr Dtype kReal = RealTraits<T>::kDtype;
      int done = 0;
      if (upstream.dtype == kReal && distances.dtype == kReal && upstream.condensed_rows == 0) {
        constexpr int kInFlight = kVectorWidth<T>;
        const T* g = static_cast<const T*>(upstream.data) + walk.at.upstream + upstream.offset(item.row, walk.col);
        const T* d = static_cast<const T*>(distances.data) + walk.at.distances + distances.offset(item.row, walk.col);
#pragma unroll 1
        for (; done + kInFlight <= count; done += kInFlight) {
          T upstreams[kInFlight], lengths[kInFlight], others[kInFlight][kSmallFeatures];
#pragma unroll
          for (int n = 0; n < kInFlight; ++n, g += lanes * upstream.col_stride, d += lanes * distances.col_stride) {
            upstreams[n] = __ldg(g);
            lengths[n] = distances.data ? __ldg(d) : T(1);
            load_next_row(others[n]);
          }
#pragma unroll
          for (int n = 0; n < kInFlight; ++n) add_term(upstreams[n], lengths[n], others[n]);
        }
      }
#pragma unroll 1
      for (; done < count; ++done) {
        const int64_t col = walk.col + done * lanes;
        T other[kSmallFeatures];
        load_next_row(other);
        if (!upstream.holds(item.row, col)) continue;
        add_term(load<T>(upstream, walk.at.upstream + upstream.offset(item.row, col)),
                 distances.data ? load<T>(distances, walk.at.distances + distances.offset(item.row, col)) : T(1),
                 other);
      }
      left -= count;
      if (left == 0) break;
#pragma unroll
      for (int k = 0; k < kSmallFeatures; ++k) fold(totals[k], sums[k]);
      walk.advance(problem, count * lanes);
    }
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) sums[k] += totals[k];
  }
  merge_lanes<true>(sums, lanes);

  if (!item.exists || lane != 0) return;
  const int64_t first = sink.base(slice.index, item.batch) + item.row * sink.matrix.row_stride + item.col;
  with_elements<T>(sink.matrix, [&](auto* out) {
#pragma unroll
    for (int k = 0; k < kSmallFeatures; ++k) {
      if (k < item.cols) out[first + k] = sums[k];
    }
  });
}

}  // namespace

void launch_gradient_small(const Job& job, const Sink& sink) {
  with_gradient_norm(job.task.problem, [&](auto norm) {
    start(gradient_small<decltype(norm)>, job, 0, job.task, job.launch, sink, norm);
  });
}

}  // namespace cdist::cuda
