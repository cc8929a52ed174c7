// Replaces distances with their final values (see Finishing). A thread owns a few rows of one column.
#include "core/forms.h"
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"

namespace cdist::cuda {
namespace {

using plan::kFinishedRows;
using plan::kFlatThreads;

template <class T>
__global__ void __launch_bounds__(kFlatThreads)
    finish_values(const __grid_constant__ Problem problem, const Launch launch) {
  const TilePlace place = TilePlace::of(launch);
  const int64_t col = launch.origin.cols + place.col_tile * kFlatThreads + threadIdx.x;
  if (block_is_idle(launch) || col >= problem.cols) return;
  const PairMatrix& matrix = problem.distances;
  const int64_t first_row = launch.origin.rows + place.row_tile * kFinishedRows;
  const int64_t rows = (matrix.condensed_rows ? col : problem.rows) - first_row;
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const bool is_zero_col = problem.y.data && is_zero_row(row_of<T>(problem.y, at.y, col));

  // All loads come first, since the compiler may not move one past a store.
  T values[kFinishedRows];
#pragma unroll
  for (int r = 0; r < kFinishedRows; ++r) {
    if (r >= rows) break;
    const bool is_zero = problem.x.data && is_zero_row(row_of<T>(problem.x, at.x, first_row + r));
    values[r] =
        at_right_angle_if(is_zero || is_zero_col, load<T>(matrix, at.distances + matrix.offset(first_row + r, col)));
  }
#pragma unroll
  for (int r = 0; r < kFinishedRows; ++r) {
    if (r >= rows) break;
    store(matrix, at.distances + matrix.offset(first_row + r, col),
          final_value(problem.metric.form, values[r], problem.features));
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::FinishValues&) {
  const Problem& problem = std::get<Finishing>(job.plan.job).problem;
  start(problem.real == Dtype::float64 ? finish_values<double> : finish_values<float>, job, 0, problem, job.launch);
}

}  // namespace cdist::cuda
