// Replaces distances with their final values (see Finishing). A thread owns the rows of a tile in one column.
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
    finish_values(const __grid_constant__ Problem problem, const Launch launch, int tile_rows, bool only_zero_rows) {
  if (block_is_idle(launch)) return;
  const TilePlace place = TilePlace::of(launch);
  const int64_t col = launch.origin.cols + place.col_tile * kFlatThreads + threadIdx.x;
  const int64_t top = launch.origin.rows + place.row_tile * tile_rows, end = min(top + tile_rows, problem.rows);
  const PairMatrix& matrix = problem.distances;
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const auto is_zero = [&](int64_t row) {
    return problem.x.data && row < end && is_zero_row(row_of<T>(problem.x, at.x, row));
  };
  const bool is_zero_col = problem.y.data && col < problem.cols && is_zero_row(row_of<T>(problem.y, at.y, col));
  if (only_zero_rows) {
    bool found = is_zero_col;
    for (int64_t row = top + threadIdx.x; row < end; row += kFlatThreads) found |= is_zero(row);
    if (!__syncthreads_or(found)) return;
  }

  const int64_t own_end = col >= problem.cols ? top : matrix.condensed_rows ? min(col, end) : end;
#pragma unroll 1
  for (int64_t first = top; first < end; first += kFinishedRows) {
    const unsigned zero_rows = __ballot_sync(kAllLanes, is_zero(first + threadIdx.x % kWarp));
    const unsigned right_angles = is_zero_col ? kAllLanes : zero_rows;
    const int rows = int(min<int64_t>(max<int64_t>(own_end - first, 0), kFinishedRows));
    const unsigned changed = ((1u << rows) - 1) & (only_zero_rows ? right_angles : kAllLanes);
    if (!changed) continue;
    with_elements<T>(matrix, [&](auto* elements) {
      const auto finish = [&](auto offset_of) {
        // All loads come first, since the compiler may not move one past a store.
        std::remove_pointer_t<decltype(elements)> values[kFinishedRows];
#pragma unroll
        for (int r = 0; r < kFinishedRows; ++r) {
          if (changed >> r & 1) values[r] = elements[offset_of(r)];
        }
#pragma unroll
        for (int r = 0; r < kFinishedRows; ++r) {
          if (changed >> r & 1)
            elements[offset_of(r)] = final_value(
                problem.metric.form, at_right_angle_if(right_angles >> r & 1, T(values[r])), problem.features);
        }
      };
      if (matrix.condensed_rows) return finish([&](int r) { return at.distances + matrix.offset(first + r, col); });
      const int64_t corner = at.distances + matrix.offset(first, col);
      finish([&](int r) { return corner + r * matrix.row_stride; });
    });
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::FinishValues& config) {
  const Problem& problem = std::get<Finishing>(job.plan.job).problem;
  start(problem.real == Dtype::float64 ? finish_values<double> : finish_values<float>, job, 0, problem, job.launch,
        int(job.pass.tile.rows), config.only_zero_rows);
}

}  // namespace cdist::cuda
