// Euclidean distances by the guarded GEMM of guarded_tile.cuh. The pairs that fail the guard are flagged for
// recompute_distances.
//
// A block owns a 128 x 128 tile, and a warp 16 of its rows. When x and y are the same tensor, only the upper triangle
// is computed, and then mirrored. docs/accuracy.md derives the error bound.
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/mainloop/guarded_tile.cuh"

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
                  const Operands<T> operands, const FlaggedPairs flagged_pairs, const TileFlags flags,
                  const GuardThresholds<T> guards, int stages, bool halves) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(plan::kPackedTileAlignment) char shared[];
  __shared__ TileColumns<T> columns;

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

  GuardedTile<T> pairs;
  pairs.template multiply<kFormat, kBlocksPerSm>(tile, operands, problem.features, shared, stages, columns,
                                                 [](RowStats<T>&) {});

  T* values = reinterpret_cast<T*>(shared);
  const Band<T> band{values + warp * kWarpRows * kResultPitch,
                     first_row + warp * kWarpRows,
                     first_col,
                     int(min<int64_t>(launch.size.rows - top - warp * kWarpRows, kWarpRows)),
                     int(min<int64_t>(launch.size.cols - left, kGemmTile)),
                     problem.same_points && first_row == first_col ? warp * kWarpRows : -kGemmTile};
  uint32_t flagged[2] = {};
  const auto take_squares = [&](auto finalize) {
    T distances[2];
    pairs.take_squares(columns, guards, flagged, [&](int e, T square) {
      distances[e % 2] = finalize(square);
      if (e % 2) store_vector<2>(&band.at(sum_row(e - 1), sum_col(e - 1)), distances);
    });
  };
  if (problem.metric.squared) {
    take_squares([&](T square) { return halves ? cosine_distance(square) : square; });
  } else {
    take_squares([](T square) { return root(square); });
  }
  if (!band.is_whole()) trim_band(band, pairs.x_stats, flagged);
  store_flags(flagged_pairs, flag_index, flagged);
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
          FlaggedPairs(job, config), job.flags(), GuardThresholds<T>(config), config.stages, job.pass.halves);
  });
}

const void* any_kernel() { return reinterpret_cast<const void*>(distance_gemm<Format::fp16x3, 1, float>); }

}  // namespace cdist::cuda
