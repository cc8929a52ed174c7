// The iterator with which the one-sided gradient kernels step through the rows of y.
#pragma once

#include "cuda/arch/grid.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {

// A position along K in a Vjp. K runs over the columns of each summed batch in turn.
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

}  // namespace cdist::cuda
