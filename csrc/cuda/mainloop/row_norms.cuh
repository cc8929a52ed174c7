// Sums over a row that some lanes of a warp or, if it is long, all threads of a block share (see Normalization).
#pragma once

#include "core/forms.h"
#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {

// All threads of the block must call this. Those of one row get the same bits.
template <bool kAdds>
__device__ __forceinline__ double merge_row(double own, int lanes) {
  __shared__ double of_warps[plan::kFlatThreads / plan::kWarp];
  double value[1] = {own};
  merge_lanes<kAdds>(value, min(lanes, plan::kWarp));
  if (lanes <= plan::kWarp) return value[0];
  __syncthreads();
  if (threadIdx.x % plan::kWarp == 0) of_warps[threadIdx.x / plan::kWarp] = value[0];
  __syncthreads();
  value[0] = of_warps[threadIdx.x % (plan::kFlatThreads / plan::kWarp)];
  merge_lanes<kAdds>(value, plan::kFlatThreads / plan::kWarp);
  return value[0];
}

// One lane's part of a row: vectors of kWidth features, interleaved with those of the other lanes. That order is the
// same in every type, and whether or not the row is aligned for vector loads.
template <class Source, bool kIsAligned>
struct LanePart {
  static constexpr int kWidth = kVectorWidth<float>;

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
};

// Stores what the job wants of the row's norm, unless the part has no features. The whole block must call this. It sets
// `mean`, which stays 0 unless the job centres, and then its last pass over the row also gives each vector to `visit`.
template <class Part, class Visit>
__device__ __forceinline__ RowScaling find_scaling(const Normalization& job, int64_t row, const Part& part, float& mean,
                                                   Visit visit) {
  const auto for_each_coordinate = [&](bool is_last_pass, auto add) {
    part.for_each_vector([&](int64_t k, const float (&coordinates)[Part::kWidth], int count) {
      if (is_last_pass) visit(k, coordinates, count);
#pragma unroll
      for (int e = 0; e < Part::kWidth; ++e) {
        if (e < count) add(double(coordinates[e]));
      }
    });
  };
  double sum = 0, squares = 0;
  if (job.centres) {
    for_each_coordinate(false, [&](double coordinate) { sum += coordinate; });
    mean = float(merge_row<true>(sum, part.lanes) / double(job.features));
    sum = 0;
    for_each_coordinate(true, [&](double coordinate) {
      const double difference = coordinate - mean;
      sum += difference;
      squares = fma(difference, difference, squares);
    });
    sum = merge_row<true>(sum, part.lanes);
  } else {
    for_each_coordinate(true, [&](double coordinate) { squares = fma(coordinate, coordinate, squares); });
  }
  return job.scaling_for(row, mean, sum, merge_row<true>(squares, part.lanes), part.features > 0 && part.lane == 0);
}

// Whether LanePart can load vectors from these rows.
inline bool are_aligned(const Points& points, int64_t features) {
  const uintptr_t first =
      reinterpret_cast<uintptr_t>(points.data) / (points.is_half() ? sizeof(HalfBits) : sizeof(float));
  return (first | points.row_stride | features) % kVectorWidth<float> == 0;
}

}  // namespace cdist::cuda
