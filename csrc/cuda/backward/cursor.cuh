// What the one-sided gradient kernels share: the walk over the other side's rows, and the norms that they take.
#pragma once

#include "cuda/arch/grid.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {

// A position in the depth of a Pull, which runs over the columns of each summed batch in turn.
struct Cursor {
  int64_t batch, col;
  BatchOffsets at;

  __device__ __forceinline__ Cursor(const Vjp& vjp, int64_t kept, int64_t position) {
    const int64_t passed = position < vjp.problem.cols || position == 0 ? 0 : position / vjp.problem.cols;
    batch = kept * vjp.summed + passed;
    col = position - passed * vjp.problem.cols;
    at = vjp.problem.batch.offsets(batch);
  }

  __device__ __forceinline__ void advance(const Problem& problem, int count) {
    col += count;
    if (col < problem.cols) return;
    do {
      col -= problem.cols;
      ++batch;
    } while (col >= problem.cols);
    at = problem.batch.offsets(batch);
  }
};

// p = 0 has a walk of no length, for which any norm writes zeros.
template <class Visit>
void with_gradient_metric(const Problem& problem, Visit&& visit) {
  with_metric(problem, [&](auto metric) {
    using Metric = decltype(metric);
    if constexpr (Metric::kKind == MetricKind::hamming) {
      visit(Manhattan<typename Metric::Real>(problem.metric));
    } else {
      visit(metric);
    }
  });
}

}  // namespace cdist::cuda
