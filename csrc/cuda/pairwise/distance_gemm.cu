// Euclidean distances by a guarded GEMM. With a and b the centred rows, and n = |a|^2 + |b|^2:
//
//   distance^2 = n - 2 a.b,   which passes the guard only if it exceeds guard * n
//
// A block owns a 128 x 128 tile, and a warp 16 of its rows. If few of a warp's pairs fail the guard, it recomputes them
// directly from the inputs. If many do, the tile is flagged for distance_tiles. When x and y are the same tensor, only
// the upper triangle is computed, and then mirrored. docs/accuracy.md derives the error bound.
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/mainloop/gemm.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

using plan::kResultPitch;

// A warp's 16 rows of the output tile, in shared memory.
template <class T>
struct Band {
  T* values;
  int64_t first_row, first_col;
  int rows, cols;
  int diagonal;  // only columns past row + diagonal are computed

  __device__ __forceinline__ bool computes(int row, int col) const {
    return row < rows && col < cols && col > row + diagonal;
  }
  __device__ __forceinline__ bool is_whole() const { return computes(kWarpRows - 1, 0) && cols == kGemmTile; }
  __device__ __forceinline__ T& at(int row, int col) const { return values[row * kResultPitch + col]; }
};

// Writes the distances to the band. Bit e of the result is set if the pair of dots[e] fails the guard.
template <class T>
__device__ __forceinline__ uint64_t fill_band(const Band<T>& band, const T (&dots)[kWarpSums],
                                              const RowStats<T> (&x)[2], const RowStats<T>* y, T guard, bool squared) {
  uint64_t flagged = 0;
#pragma unroll
  for (int first = 0; first < kWarpSums; first += 2) {
    T values[2];
#pragma unroll
    for (int e = first; e < first + 2; ++e) {
      const RowStats<T> a = x[e / 2 % 2], b = y[sum_col(e)];
      const T norms = a.norm + b.norm, square = norms - (2 * a.unit) * (b.unit * dots[e]);
      if (!(square > guard * norms)) flagged |= uint64_t{1} << e;
      values[e - first] = squared ? square : root(square);
    }
    store_vector<2>(&band.at(sum_row(first), sum_col(first)), values);
  }
  if (!band.is_whole()) {
#pragma unroll 1
    for (int e = 0; e < kWarpSums; ++e) {
      if (!band.computes(sum_row(e), sum_col(e))) flagged &= ~(uint64_t{1} << e);
      if (sum_col(e) == sum_row(e) + band.diagonal) band.at(sum_row(e), sum_col(e)) = 0;
    }
  }
  return flagged;
}

// Eight lanes recompute each flagged pair. Returns whether any needs rescaling, which is left to distance_tiles.
template <class T>
__device__ __forceinline__ bool recompute(const Band<T>& band, uint64_t flagged, int count, uint16_t* list,
                                          const Problem& problem, int64_t batch) {
  constexpr int kLanes = 8, kInFlight = 64 / sizeof(T);
  const int lane = threadIdx.x % kWarp, features = int(problem.features);
  int end = __popcll(flagged);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  for (; flagged; flagged &= flagged - 1) {
    const int e = __ffsll(flagged) - 1;
    list[--end] = sum_row(e) * kGemmTile + sum_col(e);
  }
  __syncwarp();

  const Euclidean<T> metric(problem.metric);
  const BatchOffsets at = problem.batch.offsets(batch);
  bool out_of_range = false;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp / kLanes) {
    const int index = first + lane / kLanes, pair = list[min(index, count - 1)];
    const int row = pair / kGemmTile, col = pair % kGemmTile;
    const T *x = row_of<T>(problem.x, at.x, band.first_row + row),
            *y = row_of<T>(problem.y, at.y, band.first_col + col);
    T total = 0, run = 0, differs = 0;
#pragma unroll 1
    for (int k = lane % kLanes; k < features; k += kLanes * kInFlight) {
      T t[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u)
        t[u] = k + u * kLanes < features ? __ldg(x + k + u * kLanes) - __ldg(y + k + u * kLanes) : T(0);
#pragma unroll
      for (const T difference : t) {
        run = metric.accumulate(run, difference, T(0));
        differs += magnitude(difference);
      }
      compensated_add(total, run);
    }
    T sums[2] = {total + run, differs};
    merge_lanes<true>(sums, kLanes);
    out_of_range |= (sums[0] < metric.lowest && sums[1] != 0) || sums[0] > metric.highest;
    if (index < count && lane % kLanes == 0) band.at(row, col) = metric.finalize(sums[0]);
  }
  return out_of_range;
}

template <class T>
__device__ __forceinline__ void store_band(const Band<T>& band, const OutputView& output, int64_t batch, bool mirror) {
  constexpr int kWidth = kVectorWidth<T>;
  const int lane = threadIdx.x % kWarp;
  const int64_t base = output.base(0, batch), pitch = output.matrix.row_stride;
  const bool condensed = output.matrix.condensed_rows;
  with_elements<T>(output.matrix, [&](auto* out) {
    auto* corner = out + base + band.first_row * pitch + band.first_col;
    if (band.is_whole() && !condensed && pitch % kWidth == 0 &&
        reinterpret_cast<uintptr_t>(corner) % (kWidth * sizeof(*out)) == 0) {
#pragma unroll 8
      for (int row = 0; row < kWarpRows; ++row, corner += pitch) {
#pragma unroll
        for (int col = 0; col < kGemmTile; col += kWarp * kWidth) {
          T values[kWidth];
          load_vector<kWidth>(values, &band.at(row, col + lane * kWidth));
          stream_vector<kWidth>(corner + col + lane * kWidth, values);
        }
      }
    } else {
#pragma unroll 2
      for (int row = 0; row < band.rows; ++row) {
        const int begin = max(row + band.diagonal + condensed, 0);
        const int64_t start = base + output.matrix.offset(band.first_row + row, band.first_col + begin) - begin;
        store_row<kGemmTile, kWarp>(out, start, &band.at(row, 0), begin, band.cols);
      }
    }
    if (!mirror) return;
    const int row = lane % kWarpRows;
    out += base + (band.first_col + lane / kWarpRows) * pitch + band.first_row + row;
#pragma unroll 8
    for (int col = lane / kWarpRows; col < kGemmTile; col += kWarp / kWarpRows, out += kWarp / kWarpRows * pitch) {
      if (band.computes(row, col)) *out = band.at(row, col);
    }
  });
}

#endif

template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, kFormat == Format::fp16 ? 2 : 1)
    distance_gemm(const __grid_constant__ Problem problem, const Launch launch, const OutputView output,
                  const Operands<T> operands, const TileFlags flags, T guard, int stages) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ char unaligned[];
  __shared__ __align__(16) RowStats<T> y_stats[kGemmTile];
  char* shared = aligned_for_tiles(unaligned);

  const GemmTile tile;
  const int warp = threadIdx.x / kWarp;
  const int64_t batch = launch.origin.batches + blockIdx.z, top = tile.top, left = tile.left;
  const int64_t first_row = launch.origin.rows + top, first_col = launch.origin.cols + left;
  if (problem.same_points && first_col < first_row) return;

  T dots[kWarpSums] = {};
  RowStats<T> x_stats[2];
  tile.multiply<kFormat>(operands, problem.features, shared, stages, dots, x_stats,
                         [&](RowStats<T> stats) { y_stats[threadIdx.x] = stats; });

  T* values = reinterpret_cast<T*>(shared);
  const Band<T> band{values + warp * kWarpRows * kResultPitch,
                     first_row + warp * kWarpRows,
                     first_col,
                     int(min<int64_t>(launch.size.rows - top - warp * kWarpRows, kWarpRows)),
                     int(min<int64_t>(launch.size.cols - left, kGemmTile)),
                     problem.same_points && first_row == first_col ? warp * kWarpRows : -kGemmTile};
  const uint64_t flagged = fill_band(band, dots, x_stats, y_stats, guard, problem.metric.squared);
  const int count = __reduce_add_sync(kAllLanes, __popcll(flagged));
  bool fallback = count > plan::kMaxRecomputed;
  if (!__syncthreads_or(fallback)) {
    uint16_t* list = reinterpret_cast<uint16_t*>(values + kGemmTile * kResultPitch) + warp * plan::kMaxRecomputed;
    if (count > 0) fallback = recompute(band, flagged, count, list, problem, batch);
    __syncwarp();
    store_band(band, output, batch, problem.same_points && !output.matrix.condensed_rows);
  }
  fallback = __syncthreads_or(fallback);
  if (threadIdx.x == 0) {
    flags.at(batch, first_row, first_col) = fallback;
    if (problem.same_points) flags.at(batch, first_col, first_row) = fallback;
  }
#endif
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::DistanceGemm& config) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(distance_gemm<decltype(format)::value, T>, job, job.pass.shared_bytes, job.problem(), job.launch,
          job.output(), operands_of<T>(job), job.flags(), T(config.guard), config.stages);
  });
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, distance_gemm<Format::fp16x3, float>) != cudaSuccess) cudaGetLastError();
  return attributes.ptxVersion;
}

}  // namespace cdist::cuda
