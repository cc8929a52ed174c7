// What the preparing kernels leave in the workspace for the matrix-product kernels.
#pragma once

#include "cuda/arch/launch.cuh"
#include "plan/gemm_shapes.h"

namespace cdist::cuda {

using plan::Format;

template <Format kFormat>
using RealOf = std::conditional_t<kFormat == Format::fp64, double, float>;

// A row minus the centre is `unit` times its stored numbers, and `norm` is the square of its length. A row too large,
// too small or not finite is stored as zeros with a NaN norm, which puts all its pairs in doubt.
template <class T>
struct alignas(2 * sizeof(T)) RowStats {
  T norm, unit;
};

// One side of a launch's box. Each of its batches has `slots` rows, a whole number of tiles or steps.
template <class T>
struct Operand {
  RowStats<T>* stats;
  char*
      packed_tiles;  // forward: [batch][row tile][line of features]; backward, for y only: [batch][feature tile][step]
  int64_t slots;
};

template <class T>
struct Operands {
  T* centres;  // [batch][feature]
  Operand<T> x, y;
};

template <class T>
Operands<T> operands_of(const Job& job) {
  const plan::Gemm& gemm = *job.pass.gemm();
  const auto side = [&](const plan::PackedOperand& place) {
    return Operand<T>{place.stats.in<RowStats<T>>(job.workspace),
                      place.packed_tiles ? place.packed_tiles->in<char>(job.workspace) : nullptr, place.slots};
  };
  return {gemm.centres.in<T>(job.workspace), side(gemm.x), side(gemm.y)};
}

// In backward the depth counts steps, and each summed batch starts a new one.
struct StepPlace {
  int64_t batch, col;

  __device__ __forceinline__ StepPlace(const Vjp& vjp, int64_t kept, int64_t step, int step_rows) {
    const int64_t per_matrix = (vjp.problem.cols + step_rows - 1) / step_rows,
                  passed = vjp.summed == 1 ? 0 : step / per_matrix;
    batch = kept * vjp.summed + passed;
    col = (step - passed * per_matrix) * step_rows;
  }
};

template <class Visit>
void with_format(const Job& job, Visit&& visit) {
  with_index<plan::kFormatCount>(int(job.pass.gemm()->format), [&](auto index) {
    visit(std::integral_constant<Format, Format(decltype(index)::value)>());
  });
}

}  // namespace cdist::cuda
