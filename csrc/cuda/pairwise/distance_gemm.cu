// Euclidean distances by a guarded matrix product. With a and b the centred rows, and n = |a|^2 + |b|^2:
//
//   distance^2 = n - 2 a.b,   in doubt unless that exceeds guard * n
//
// A block owns a 128 x 128 tile, and a warp 16 of its rows. A warp redoes a few doubted pairs itself, directly from
// the inputs; with many, the tile is flagged for distance_tiles. One tensor against itself is computed above the
// diagonal and mirrored. docs/accuracy.md derives the error bound.
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/mainloop/gemm.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

using plan::kResultPitch;

// A warp's part of the tile.
template <class T>
struct Band {
  T* values;
  int64_t first_row, first_col;
  int rows, cols;
  int diagonal;  // only columns past row + diagonal are computed

  __device__ __forceinline__ bool computes(int row, int col) const {
    return row < rows && col < cols && col > row + diagonal;
  }
  __device__ __forceinline__ bool is_whole() const { return computes(kWarpRows - 1, 0) && cols == kProductTile; }
  __device__ __forceinline__ T& at(int row, int col) const { return values[row * kResultPitch + col]; }
};

// Fills the band. Bit e of the result says that the pair of dots[e] is in doubt.
template <class T>
__device__ __forceinline__ uint64_t fill_band(const Band<T>& band, const T (&dots)[kWarpSums],
                                              const RowFacts<T> (&x)[2], const RowFacts<T>* y, T guard, bool squared) {
  uint64_t doubted = 0;
#pragma unroll
  for (int first = 0; first < kWarpSums; first += 2) {
    T values[2];
#pragma unroll
    for (int e = first; e < first + 2; ++e) {
      const RowFacts<T> a = x[e / 2 % 2], b = y[sum_line(e)];
      const T norms = a.norm + b.norm, square = norms - (2 * a.unit) * (b.unit * dots[e]);
      if (!(square > guard * norms)) doubted |= uint64_t{1} << e;
      values[e - first] = squared ? square : root(square);
    }
    store_vector<2>(&band.at(sum_row(first), sum_line(first)), values);
  }
  if (!band.is_whole()) {
#pragma unroll 1
    for (int e = 0; e < kWarpSums; ++e) {
      if (!band.computes(sum_row(e), sum_line(e))) doubted &= ~(uint64_t{1} << e);
      if (sum_line(e) == sum_row(e) + band.diagonal) band.at(sum_row(e), sum_line(e)) = 0;
    }
  }
  return doubted;
}

// Eight lanes redo each doubted pair. Returns whether one needs rescaling, which is left to the direct kernel.
template <class T>
__device__ __forceinline__ bool repair(const Band<T>& band, uint64_t doubted, int count, uint16_t* list,
                                       const Problem& problem, int64_t batch) {
  constexpr int kLanes = 8, kInFlight = 64 / sizeof(T);
  const int lane = threadIdx.x % kWarp, features = int(problem.features);
  int end = __popcll(doubted);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  for (; doubted; doubted &= doubted - 1) {
    const int e = __ffsll(doubted) - 1;
    list[--end] = sum_row(e) * kProductTile + sum_line(e);
  }
  __syncwarp();

  const Euclidean<T> norm(problem.metric);
  const BatchOffsets at = problem.batch.offsets(batch);
  bool out_of_range = false;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp / kLanes) {
    const int index = first + lane / kLanes, pair = list[lesser(index, count - 1)];
    const int row = pair / kProductTile, col = pair % kProductTile;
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
        run = norm.step(run, difference);
        differs += magnitude(difference);
      }
      fold(total, run);
    }
    T sums[2] = {total + run, differs};
    merge_lanes<true>(sums, kLanes);
    out_of_range |= (sums[0] < norm.lowest && sums[1] != 0) || sums[0] > norm.highest;
    if (index < count && lane % kLanes == 0) band.at(row, col) = norm.finish(sums[0]);
  }
  return out_of_range;
}

template <class T>
__device__ __forceinline__ void store_band(const Band<T>& band, const Sink& sink, int64_t batch, bool mirror) {
  constexpr int kWidth = kVectorWidth<T>;
  const int lane = threadIdx.x % kWarp;
  const int64_t base = sink.base(0, batch), pitch = sink.matrix.row_stride;
  const bool condensed = sink.matrix.condensed_rows;
  with_elements<T>(sink.matrix, [&](auto* out) {
    auto* corner = out + base + band.first_row * pitch + band.first_col;
    if (band.is_whole() && !condensed && pitch % kWidth == 0 &&
        reinterpret_cast<uintptr_t>(corner) % (kWidth * sizeof(*out)) == 0) {
#pragma unroll 8
      for (int row = 0; row < kWarpRows; ++row, corner += pitch) {
#pragma unroll
        for (int col = 0; col < kProductTile; col += kWarp * kWidth) {
          T values[kWidth];
          load_vector<kWidth>(values, &band.at(row, col + lane * kWidth));
          stream_vector<kWidth>(corner + col + lane * kWidth, values);
        }
      }
    } else {
#pragma unroll 2
      for (int row = 0; row < band.rows; ++row) {
        const int begin = greater(row + band.diagonal + condensed, 0);
        const int64_t start = base + sink.matrix.offset(band.first_row + row, band.first_col + begin) - begin;
        store_row<kProductTile, kWarp>(out, start, &band.at(row, 0), begin, band.cols);
      }
    }
    if (!mirror) return;
    const int row = lane % kWarpRows;
    out += base + (band.first_col + lane / kWarpRows) * pitch + band.first_row + row;
#pragma unroll 8
    for (int col = lane / kWarpRows; col < kProductTile; col += kWarp / kWarpRows, out += kWarp / kWarpRows * pitch) {
      if (band.computes(row, col)) *out = band.at(row, col);
    }
  });
}

#endif

template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::kProductThreads, kFormat == Format::single ? 2 : 1)
    distance_product(const __grid_constant__ Problem problem, const Launch launch, const Sink sink,
                     const Operands<T> operands, const TileFlags flags, T guard, int stages) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ char unaligned[];
  __shared__ __align__(16) RowFacts<T> y_facts[kProductTile];
  char* shared = aligned_for_images(unaligned);

  const ProductTile tile;
  const int warp = threadIdx.x / kWarp;
  const int64_t batch = launch.origin.batches + blockIdx.z, top = tile.top, left = tile.left;
  const int64_t first_row = launch.origin.rows + top, first_col = launch.origin.cols + left;
  if (problem.same_points && first_col < first_row) return;

  T dots[kWarpSums] = {};
  RowFacts<T> x_facts[2];
  tile.multiply<kFormat>(operands, problem.features, shared, stages, dots, x_facts,
                         [&](RowFacts<T> facts) { y_facts[threadIdx.x] = facts; });

  T* values = reinterpret_cast<T*>(shared);
  const Band<T> band{values + warp * kWarpRows * kResultPitch,
                     first_row + warp * kWarpRows,
                     first_col,
                     int(lesser<int64_t>(launch.size.rows - top - warp * kWarpRows, kWarpRows)),
                     int(lesser<int64_t>(launch.size.cols - left, kProductTile)),
                     problem.same_points && first_row == first_col ? warp * kWarpRows : -kProductTile};
  const uint64_t doubted = fill_band(band, dots, x_facts, y_facts, guard, problem.metric.squared);
  const int count = __reduce_add_sync(kAllLanes, __popcll(doubted));
  bool redo = count > plan::kMostRepairs;
  if (!__syncthreads_or(redo)) {
    uint16_t* list = reinterpret_cast<uint16_t*>(values + kProductTile * kResultPitch) + warp * plan::kMostRepairs;
    if (count > 0) redo = repair(band, doubted, count, list, problem, batch);
    __syncwarp();
    store_band(band, sink, batch, problem.same_points && !sink.matrix.condensed_rows);
  }
  redo = __syncthreads_or(redo);
  if (threadIdx.x == 0) {
    flags.at(batch, first_row, first_col) = redo;
    if (problem.same_points) flags.at(batch, first_col, first_row) = redo;
  }
#endif
}

}  // namespace

void launch_distance_product(const Job& job, const Sink& sink) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(distance_product<decltype(format)::value, T>, job, job.pass.shared_bytes, job.task.problem, job.launch, sink,
          operands_of<T>(job), flags_of(job), T(job.pass.product.guard), job.pass.product.stages);
  });
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, distance_product<Format::split, float>) != cudaSuccess) cudaGetLastError();
  return attributes.ptxVersion;
}

}  // namespace cdist::cuda
