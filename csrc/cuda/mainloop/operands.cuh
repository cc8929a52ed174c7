// The packed operands that the packing kernels write to the workspace for the GEMM kernels.
#pragma once

#include "cuda/arch/launch.cuh"
#include "plan/gemm_shapes.h"

namespace cdist::cuda {

using plan::Format;

template <Format kFormat>
using RealOf = std::conditional_t<kFormat == Format::fp64, double, float>;

// A centred row equals `unit` times its packed values, and `norm` is its squared length. A row that is too large, too
// small or not finite is packed as zeros with a NaN norm, so all its pairs fail the guard.
template <class T>
struct alignas(2 * sizeof(T)) RowStats {
  T norm, unit;
};

// One side of a launch's box. Each of its batches has `slots` rows, a whole number of tiles or steps.
template <class T>
struct Operand {
  RowStats<T>* stats;
  char* packed_tiles;  // forward: [batch][row tile][K step]; backward, for y only: [batch][feature tile][step]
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

// In backward, K counts steps of rows of y, and each summed batch starts a new step.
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
