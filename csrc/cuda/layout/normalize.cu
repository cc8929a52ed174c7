// Scales rows to unit length (see Normalization). A row belongs to some lanes of a warp or, if it is long, to a block.
#include "core/forms.h"
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;

// All threads of the block must call this. Those of one row get the same bits.
template <bool kAdds>
__device__ __forceinline__ double merge_row(double own, int lanes) {
  __shared__ double of_warps[kFlatThreads / kWarp];
  double value[1] = {own};
  merge_lanes<kAdds>(value, min(lanes, kWarp));
  if (lanes <= kWarp) return value[0];
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value[0];
  __syncthreads();
  value[0] = of_warps[threadIdx.x % (kFlatThreads / kWarp)];
  merge_lanes<kAdds>(value, kFlatThreads / kWarp);
  return value[0];
}

template <class T>
__global__ void __launch_bounds__(kFlatThreads) normalize_rows(const Normalization job, const Launch launch) {
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t row = launch.origin.rows + group_index(launch);
  const int64_t features = row < launch.origin.rows + launch.size.rows ? job.features : 0;
  const T* const from = static_cast<const T*>(job.source) + row * features;

  double largest = 0;
  for (int64_t k = lane; sizeof(T) == 8 && k < features; k += lanes) largest = max(largest, magnitude(double(from[k])));
  const double scale = sizeof(T) == 8 ? Normalization::scale_for(merge_row<false>(largest, lanes)) : 1;

  // The second mean is the rounding error of the first.
  double mean = 0, second_mean = 0;
  const auto centred = [&](int64_t k) { return double(from[k]) * scale - mean - second_mean; };
  const auto sum_over_row = [&](bool squares) {
    double total = 0, run = 0;
#pragma unroll 4
    for (int64_t k = lane; k < features; k += lanes) {
      run += squares ? centred(k) * centred(k) : centred(k);
      if (sizeof(T) == 8) compensated_add(total, run);
    }
    return merge_row<true>(total + run, lanes);
  };
  if (job.centres) {
    mean = sum_over_row(false) / double(job.features);
    second_mean = sum_over_row(false) / double(job.features);
  }
  const double factor = job.factor_for<T>(row, sum_over_row(true), scale, features > 0 && lane == 0);
  T* const to = static_cast<T*>(job.unit_rows) + row * features;
#pragma unroll 4
  for (int64_t k = lane; k < features; k += lanes) {
    const T value = T(centred(k) * factor);
    to[k] = k == 0 ? Normalization::first_coordinate(value, factor) : value;
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::NormalizeRows&) {
  const Normalization& rows = std::get<Normalization>(job.plan.job);
  start(rows.real == Dtype::float64 ? normalize_rows<double> : normalize_rows<float>, job, 0, rows, job.launch);
}

}  // namespace cdist::cuda
