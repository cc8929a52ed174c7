// What the one-sided gradient kernels share: the walk over the other side's rows, and the norms that they take.
#pragma once

#include "cuda/arch/grid.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {

// A position in the depth of a Pull, which runs over the columns of each summed batch in turn.
struct Walk {
  int64_t batch, col;
  BatchOffsets at;

  __device__ __forceinline__ Walk(const Pull& pull, int64_t kept, int64_t position) {
    const int64_t passed = position < pull.problem.cols || position == 0 ? 0 : position / pull.problem.cols;
    batch = kept * pull.summed + passed;
    col = position - passed * pull.problem.cols;
    at = pull.problem.batch.offsets(batch);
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
void with_gradient_norm(const Problem& problem, Visit&& visit) {
  with_norm(problem, [&](auto norm) {
    using Norm = decltype(norm);
    if constexpr (Norm::kKind == NormKind::hamming) {
      visit(Manhattan<typename Norm::Real>(problem.metric));
    } else {
      visit(norm);
    }
  });
}

}  // namespace cdist::cuda
