// Replaces distances with their final values (see Finishing). A thread owns a few rows of one column.
#include "core/forms.h"
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"

namespace cdist::cuda {
namespace {

using plan::kFinishedRows;
using plan::kFlatThreads;
static_assert(kFinishedRows <= kWarp, "each lane checks one row for being zero");

template <class T>
__global__ void __launch_bounds__(kFlatThreads)
    finish_values(const __grid_constant__ Problem problem, const Launch launch) {
  const TilePlace place = TilePlace::of(launch);
  const int64_t col = launch.origin.cols + place.col_tile * kFlatThreads + threadIdx.x;
  if (block_is_idle(launch)) return;
  const PairMatrix& matrix = problem.distances;
  const int64_t first_row = launch.origin.rows + place.row_tile * kFinishedRows;
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const int64_t own_row = first_row + threadIdx.x % kWarp;
  const unsigned zero_rows = __ballot_sync(
      kAllLanes, problem.x.data && own_row < problem.rows && is_zero_row(row_of<T>(problem.x, at.x, own_row)));
  if (col >= problem.cols) return;
  const int rows =
      int(min<int64_t>(max<int64_t>((matrix.condensed_rows ? col : problem.rows) - first_row, 0), kFinishedRows));
  const unsigned right_angles = problem.y.data && is_zero_row(row_of<T>(problem.y, at.y, col)) ? kAllLanes : zero_rows;

  with_elements<T>(matrix, [&](auto* elements) {
    // Each row of a condensed matrix is one shorter than the row before.
    const int64_t step =
        matrix.condensed_rows ? (matrix.condensed_rows - first_row - 2) * matrix.col_stride : matrix.row_stride;
    const int64_t shortening = matrix.condensed_rows ? matrix.col_stride : 0;
    auto* const first = elements + at.distances + matrix.offset(first_row, col);
    const auto entry = [&](int r) -> auto& { return first[r * step - r * (r - 1) / 2 * shortening]; };
    // All loads come first, since the compiler may not move one past a store.
    std::remove_pointer_t<decltype(elements)> values[kFinishedRows];
#pragma unroll
    for (int r = 0; r < kFinishedRows; ++r) {
      if (r < rows) values[r] = entry(r);
    }
#pragma unroll
    for (int r = 0; r < kFinishedRows; ++r) {
      if (r < rows)
        entry(r) =
            final_value(problem.metric.form, at_right_angle_if(right_angles >> r & 1, T(values[r])), problem.features);
    }
  });
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::FinishValues&) {
  const Problem& problem = std::get<Finishing>(job.plan.job).problem;
  start(problem.real == Dtype::float64 ? finish_values<double> : finish_values<float>, job, 0, problem, job.launch);
}

}  // namespace cdist::cuda
