// Scales rows to unit length (see Normalization). A row belongs to some lanes of a warp or, if it is long, to a block.
#include "core/forms.h"
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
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

__global__ void __launch_bounds__(kFlatThreads) normalize_doubles(const Normalization job, const Launch launch) {
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t row = launch.origin.rows + group_index(launch);
  const int64_t features = row < launch.origin.rows + launch.size.rows ? job.features : 0;
  const double* const from = row_of<double>(job.source, 0, features > 0 ? row : 0);

  double largest = 0;
  for (int64_t k = lane; k < features; k += lanes) largest = max(largest, magnitude(from[k]));
  const double scale = Normalization::scale_for<double>(merge_row<false>(largest, lanes));

  // The second mean is the rounding error of the first.
  double mean = 0, second_mean = 0;
  const auto centred = [&](int64_t k) { return from[k] * scale - mean - second_mean; };
  const auto sum_over_row = [&](bool squares) {
    double total = 0, run = 0;
#pragma unroll 4
    for (int64_t k = lane; k < features; k += lanes) {
      run += squares ? centred(k) * centred(k) : centred(k);
      compensated_add(total, run);
    }
    return merge_row<true>(total + run, lanes);
  };
  if (job.centres) {
    mean = sum_over_row(false) / double(job.features);
    second_mean = sum_over_row(false) / double(job.features);
  }
  const double factor = job.factor_for<double>(row, sum_over_row(true), scale, features > 0 && lane == 0);
  double* const to = static_cast<double*>(job.unit_rows) + row * features;
#pragma unroll 4
  for (int64_t k = lane; k < features; k += lanes) {
    const double value = centred(k) * factor;
    to[k] = k == 0 ? Normalization::first_coordinate(value, factor) : value;
  }
}

constexpr int kWidth = kVectorWidth<float>;

// One lane's part of a row: vectors of kWidth features, interleaved with those of the other lanes. That order is the
// same in every type, and whether or not the row is aligned for vector loads.
template <class Source, bool kIsAligned>
struct LanePart {
  const Source* row;
  Dtype dtype;
  int64_t features;
  int lane, lanes;

  // Calls visit(k, coordinates, count) for each vector, of which `count` features are in bounds.
  template <class Visit>
  __device__ __forceinline__ void for_each_vector(Visit visit) const {
    constexpr int kInFlight = !kIsAligned ? 2 : sizeof(Source) == 2 ? 6 : 4;
    const int apart = lanes * kWidth;
#pragma unroll 1
    for (int64_t first = lane * kWidth; first < features; first += kInFlight * apart) {
      const int left = int(min<int64_t>(features - first, kInFlight * apart));
      Vector<Source, kWidth> stored[kInFlight] = {};
#pragma unroll
      for (int v = 0; v < kInFlight; ++v) {
        const Source* const from = row + first + v * apart;
        if (kIsAligned && v * apart < left) stored[v] = *reinterpret_cast<const Vector<Source, kWidth>*>(from);
#pragma unroll
        for (int e = 0; !kIsAligned && e < kWidth; ++e) {
          if (v * apart + e < left) stored[v].at[e] = from[e];
        }
      }
#pragma unroll
      for (int v = 0; v < kInFlight; ++v) {
        if (v * apart >= left) break;
        float coordinates[kWidth];
#pragma unroll
        for (int e = 0; e < kWidth; ++e) coordinates[e] = widened(stored[v].at[e], dtype);
        visit(first + v * apart, coordinates, kIsAligned ? kWidth : left - v * apart);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_coordinate(Visit visit) const {
    for_each_vector([&](int64_t, const float (&coordinates)[kWidth], int count) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (e < count) visit(double(coordinates[e]));
      }
    });
  }
};

// Only the first pass over a row reads it from memory, and the others find it in a cache.
template <class Source, bool kIsAligned>
__global__ void __launch_bounds__(kFlatThreads, 4) normalize_floats(const Normalization job, const Launch launch) {
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t row = launch.origin.rows + group_index(launch);
  const bool exists = row < launch.origin.rows + launch.size.rows;
  const LanePart<Source, kIsAligned> part{row_of<Source>(job.source, 0, exists ? row : 0), job.source.dtype,
                                          exists ? job.features : 0, lane, lanes};
  float mean = 0;
  double sum = 0, squares = 0;
  if (job.centres) {
    part.for_each_coordinate([&](double coordinate) { sum += coordinate; });
    mean = float(merge_row<true>(sum, lanes) / double(job.features));
    sum = 0;
    part.for_each_coordinate([&](double coordinate) {
      const double difference = coordinate - mean;
      sum += difference;
      squares = fma(difference, difference, squares);
    });
    sum = merge_row<true>(sum, lanes);
  } else {
    part.for_each_coordinate([&](double coordinate) { squares = fma(coordinate, coordinate, squares); });
  }
  const RowScaling scaling = job.scaling_for(row, mean, sum, merge_row<true>(squares, lanes), exists && lane == 0);
  if (!job.unit_rows) return;

  float* const to = static_cast<float*>(job.unit_rows) + row * part.features;
  part.for_each_vector([&](int64_t k, float (&coordinates)[kWidth], int count) {
#pragma unroll
    for (float& coordinate : coordinates) coordinate = scaling(coordinate);
    if (k == 0) coordinates[0] = Normalization::first_coordinate(coordinates[0], scaling.factor);
    if (kIsAligned) store_vector<kWidth>(to + k, coordinates);
#pragma unroll
    for (int e = 0; !kIsAligned && e < kWidth; ++e) {
      if (e < count) to[k + e] = coordinates[e];
    }
  });
}

template <class Source>
auto kernel_for(const Normalization& job) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(job.source.data) / sizeof(Source);
  const bool is_aligned = (first | job.source.row_stride | job.features) % kWidth == 0;
  return is_aligned ? normalize_floats<Source, true> : normalize_floats<Source, false>;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::NormalizeRows&) {
  const Normalization& rows = std::get<Normalization>(job.plan.job);
  const auto of_floats = rows.source.is_half() ? kernel_for<HalfBits>(rows) : kernel_for<float>(rows);
  start(rows.real == Dtype::float64 ? normalize_doubles : of_floats, job, 0, rows, job.launch);
}

}  // namespace cdist::cuda
