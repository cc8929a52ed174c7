// Euclidean distances by a guarded GEMM. With a and b the centred rows, and n = |a|^2 + |b|^2:
//
//   distance^2 = n - 2 a.b       if all rows have one centre
//   distance^2 = U + V - 2 a.b   if each is centred on its own pivot, with U and V from the pivot tables
//
// A pair passes the guard only if that is at least guard * n. The others are flagged for recompute_distances.
//
// A block owns a 128 x 128 tile, and a warp 16 of its rows. When x and y are the same tensor, only the upper triangle
// is computed, and then mirrored. docs/accuracy.md derives the error bound.
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/mainloop/gemm.cuh"
#include "cuda/mainloop/pivot_tables.cuh"
#include "cuda/mainloop/sums.cuh"
#include "cuda/pairwise/flagged_pairs.cuh"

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

// Writes the distances to the band, and sets a bit in flagged[h] for each pair in row h that fails the guard. The sums
// are dot products of packed rows, or with kHasSquares already squared distances.
template <bool kHasSquares, class T>
__device__ __forceinline__ void fill_band(const Band<T>& band, const T (&sums)[kWarpSums], const RowStats<T> (&x)[2],
                                          const RowStats<T>* y, T guard, bool squared, uint32_t (&flagged)[2]) {
#pragma unroll
  for (int first = 0; first < kWarpSums; first += 2) {
    T values[2];
#pragma unroll
    for (int e = first; e < first + 2; ++e) {
      const RowStats<T> a = x[e / 2 % 2], b = y[sum_col(e)];
      const T norms = a.norm + b.norm, square = kHasSquares ? sums[e] : norms - (2 * a.unit) * (b.unit * sums[e]);
      if (!(square >= guard * norms)) flagged[e / 2 % 2] |= 1u << FlaggedPairs::bit_of_sum(e);
      values[e - first] = squared ? square : root(square);
    }
    store_vector<2>(&band.at(sum_row(first), sum_col(first)), values);
  }
}

// Clears the flags of the pairs that the band does not compute, and writes the zeros of the diagonal. A row that could
// not be packed may hold NaN or inf, so its diagonal entry stays flagged.
template <class T>
__device__ __forceinline__ void trim_band(const Band<T>& band, const RowStats<T> (&x)[2], uint32_t (&flagged)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll 1
    for (int bit = 0; bit < 32; ++bit) {
      const int row = sum_row(2 * h), col = FlaggedPairs::column_of(threadIdx.x % 4, bit);
      const bool is_diagonal = col == row + band.diagonal;
      if (!band.computes(row, col) && !(is_diagonal && isnan(x[h].norm))) flagged[h] &= ~(1u << bit);
      if (is_diagonal) band.at(row, col) = 0;
    }
  }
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

template <Format kFormat, int kBlocksPerSm, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, kBlocksPerSm)
    distance_gemm(const __grid_constant__ Problem problem, const Launch launch, const OutputView output,
                  const Operands<T> operands, const FlaggedPairs flagged_pairs, const TileFlags flags, T guard,
                  T guard_with_pivots, int stages) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ char unaligned[];
  __shared__ __align__(16) RowStats<T> y_stats[kGemmTile];
  __shared__ __align__(16) int y_lines[kGemmTile];
  char* shared = aligned_for_tiles(unaligned);

  const GemmTile tile;
  const int warp = threadIdx.x / kWarp;
  const int64_t batch = launch.origin.batches + blockIdx.z, top = tile.top, left = tile.left;
  const int64_t first_row = launch.origin.rows + top, first_col = launch.origin.cols + left;
  if (first_col == 0 && threadIdx.x == 0) flags.at(batch, first_row, first_row) = false;
  const int64_t flag_index = flagged_pairs.index(top / kWarpRows + warp, left / kGemmTile);
  if (problem.same_points && first_col < first_row) {
    flagged_pairs.counts[flag_index] = 0;
    return;
  }

  const bool uses_pivots = operands.centres.uses_pivots(blockIdx.z);
  T sums[kWarpSums] = {};
  RowStats<T> x_stats[2];
  int x_pivots[2] = {};
  const auto take_y_stats = [&](RowStats<T> stats) {
    if (uses_pivots)
      y_lines[threadIdx.x] = table_line(operands.y.cells[blockIdx.z * operands.y.slots + left + threadIdx.x]);
    y_stats[threadIdx.x] = stats;
  };
  if (uses_pivots) {
    const uint8_t* cells = operands.x.cells + blockIdx.z * operands.x.slots + top + warp * kWarpRows + sum_row(0);
    x_pivots[0] = cells[0], x_pivots[1] = cells[8];
  }
  tile.multiply<kFormat, kBlocksPerSm>(operands, problem.features, shared, stages, sums, x_stats, take_y_stats,
                                       uses_pivots ? kTableSteps<T> : 0, [&](Stages& pipeline, int first_step) {
                                         __syncthreads();
#pragma unroll
                                         for (int e = 0; e < kWarpSums; ++e)
                                           sums[e] =
                                               (-2 * x_stats[e / 2 % 2].unit) * (y_stats[sum_col(e)].unit * sums[e]);
                                         add_table_entries(sums, pipeline, first_step, x_pivots, y_lines);
                                       });

  T* values = reinterpret_cast<T*>(shared);
  const Band<T> band{values + warp * kWarpRows * kResultPitch,
                     first_row + warp * kWarpRows,
                     first_col,
                     int(min<int64_t>(launch.size.rows - top - warp * kWarpRows, kWarpRows)),
                     int(min<int64_t>(launch.size.cols - left, kGemmTile)),
                     problem.same_points && first_row == first_col ? warp * kWarpRows : -kGemmTile};
  uint32_t flagged[2] = {};
  if (uses_pivots) {
    fill_band<true>(band, sums, x_stats, y_stats, guard_with_pivots, problem.metric.squared, flagged);
  } else {
    fill_band<false>(band, sums, x_stats, y_stats, guard, problem.metric.squared, flagged);
  }
  if (!band.is_whole()) trim_band(band, x_stats, flagged);
  const int count = __reduce_add_sync(kAllLanes, __popc(flagged[0]) + __popc(flagged[1]));
  if (threadIdx.x % kWarp == 0) flagged_pairs.counts[flag_index] = count;
#pragma unroll
  for (int h = 0; h < 2 && count > 0; ++h)
    flagged_pairs.row_masks(flag_index, sum_row(2 * h))[threadIdx.x % 4] = flagged[h];
  __syncwarp();
  store_band(band, output, batch, problem.same_points && !output.matrix.condensed_rows);
#endif
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::DistanceGemm& config) {
  with_format(job, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using T = RealOf<kFormat>;
    auto kernel = distance_gemm < kFormat, kFormat == Format::fp16 ? 2 : 1, T > ;
    if constexpr (kFormat == Format::fp16x3) {
      if (job.pass.blocks_per_sm == 2) kernel = distance_gemm<kFormat, 2, T>;
    }
    start(kernel, job, job.pass.shared_bytes, job.problem(), job.launch, job.output(), operands_of<T>(job),
          FlaggedPairs(job, config), job.flags(), T(config.guard), T(config.guard_with_pivots), config.stages);
  });
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, distance_gemm<Format::fp16x3, 1, float>) != cudaSuccess) cudaGetLastError();
  return attributes.ptxVersion;
}

}  // namespace cdist::cuda
