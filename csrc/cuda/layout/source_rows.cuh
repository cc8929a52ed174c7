// Finds the input row that belongs in a slot of a packed operand.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/operands.cuh"

namespace cdist::cuda {

// Which operand a packing kernel works on. In backward, the slots of y run over the steps of all summed batches.
enum class Side { x, y, y_in_steps };

inline Side side_of(const Job& job) {
  if (job.launch.kernel == plan::Kernel::pack_x || job.launch.kernel == plan::Kernel::assign_x) return Side::x;
  return job.pass.kernel() == plan::Kernel::gradient_gemm ? Side::y_in_steps : Side::y;
}

// Null if the slot is padding.
template <Format kFormat, class T = RealOf<kFormat>>
__device__ __forceinline__ const T* source_row(const Vjp& vjp, const Launch& launch, Side side, int64_t slot) {
  const Problem& problem = vjp.problem;
  const int64_t kept = launch.origin.batches + blockIdx.z;
  if (side == Side::x) {
    if (slot >= problem.x.segments.real_rows(kept, launch.origin.rows, launch.size.rows)) return nullptr;
    return row_of<T>(problem.x, problem.batch.offsets(kept).x, launch.origin.rows + slot);
  }
  if (side == Side::y) {
    if (slot >= problem.y.segments.real_rows(kept, launch.origin.cols, launch.size.cols)) return nullptr;
    return row_of<T>(problem.y, problem.batch.offsets(kept).y, launch.origin.cols + slot);
  }
  constexpr int kStep = plan::step_rows(kFormat);
  const int64_t step = launch.first_split * launch.split_length + slot / kStep;
  const StepPlace place(vjp, kept, step, kStep);
  const int64_t j = place.col + slot % kStep;
  if (step >= launch.k_size || j >= problem.cols) return nullptr;
  return row_of<T>(problem.y, problem.batch.offsets(place.batch).y, j);
}

}  // namespace cdist::cuda
