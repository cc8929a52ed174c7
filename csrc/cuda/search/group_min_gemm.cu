// The group bounds of a search, computed with the GEMM mainloop. With a and b the packed rows:
//
//   bound[i][g] = min of |a|^2 + |b|^2 - 2 a.b over group g,   or 0 if one of the rows could not be packed
//
// These are approximate squared distances, and the selection allows for their error when it rules a group out. For
// inner products the error depends on both rows, so it is subtracted here, and the bound is a true one:
//
//   bound[i][g] = the code of |a| min of (-a.b / |a| - error |b|) over group g
//
// A block owns a 128 x 128 tile, and a thread 32 adjacent columns of two rows.
#include "cuda/mainloop/gemm.cuh"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

constexpr int kOwnCols = plan::kMaxGemmGroup;

// `minimum` holds the minima over groups of kGroup columns. Merges them into groups of `group` columns and stores them.
template <int kGroup, class T, class Finalize>
__device__ __forceinline__ void store_bounds(T* bounds, const T (&minimum)[kOwnCols / kGroup], int group,
                                             Finalize finalize) {
  constexpr int kCount = kOwnCols / kGroup, kWidth = min(kCount, +kVectorWidth<T>);
  if constexpr (kCount > 1) {
    if (group > kGroup) {
      T joined[kCount / 2];
#pragma unroll
      for (int e = 0; e < kCount / 2; ++e) joined[e] = fmin(minimum[2 * e], minimum[2 * e + 1]);
      return store_bounds<2 * kGroup>(bounds, joined, group, finalize);
    }
  }
  T values[kCount];
#pragma unroll
  for (int e = 0; e < kCount; ++e) values[e] = fmax(finalize(minimum[e]), T(0));  // NaN gives 0
#pragma unroll
  for (int e = 0; e < kCount; e += kWidth) store_vector<kWidth>(bounds + threadIdx.x % 4 * kCount + e, values + e);
}

#endif

template <Format kFormat, bool kIsProduct, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, kFormat == Format::fp16 ? 2 : 1)
    group_min_gemm(const __grid_constant__ Search search, const Launch launch, const OutputView bounds,
                   const Operands<T> operands, const TileFlags flags, int group, int stages, T product_error) {
#if __CUDA_ARCH__ >= 800
  constexpr int kMinGroup = plan::kMinGemmGroup;
  constexpr T kInfinity = RealTraits<T>::kInfinity;
  extern __shared__ char unaligned[];
  __shared__ __align__(16) RowStats<T> y_stats[kGemmTile];

  const GemmTile tile;
  const int64_t batch = launch.origin.batches + blockIdx.z, first_row = launch.origin.rows + tile.top;
  uint8_t& flag = flags.at(batch, first_row, 0);
  if (launch.origin.cols + tile.left == 0 && threadIdx.x == 0) flag = false;
  const int64_t rows = search.problem.x.segments.real_rows(batch, first_row, launch.size.rows - tile.top);
  const int64_t cols =
      search.problem.y.segments.real_rows(batch, launch.origin.cols + tile.left, launch.size.cols - tile.left);
  if (rows <= 0 || cols <= 0 || (launch.origin.cols > 0 && flag)) return;

  T dots[kWarpSums] = {};
  RowStats<T> x_stats[2];
  tile.multiply<kFormat>(
      operands, search.problem.features, aligned_for_tiles(unaligned), stages, dots, x_stats,
      [&](RowStats<T> y) {
        const T term = kIsProduct ? -product_error * sqrt(y.norm) : y.norm;
        const T norm = threadIdx.x >= cols ? kInfinity : term == term ? term : -kInfinity;
        y_stats[packed_row_for_adjacent(threadIdx.x)] = {norm, (kIsProduct ? -1 : -2) * y.unit};
      },
      0, [](Stages&, int) {});

  if constexpr (kIsProduct) {
#pragma unroll
    for (RowStats<T>& x : x_stats) x = {sqrt(x.norm), x.norm > 0 ? x.unit / sqrt(x.norm) : T(0)};
  }
  T minimum[2][kOwnCols / kMinGroup];
#pragma unroll
  for (int e = 0; e < kWarpSums; ++e) {
    const int h = e / 2 % 2, col = e / 4 * 2 + e % 2;
    const RowStats<T> y = y_stats[sum_col(e)];
    const T value = y.norm + x_stats[h].unit * (y.unit * dots[e]);
    minimum[h][col / kMinGroup] = col % kMinGroup == 0 ? value : fmin(minimum[h][col / kMinGroup], value);
  }
  T* first = static_cast<T*>(bounds.matrix.data) + bounds.base(0, batch) + (tile.left >> (__ffs(group) - 1));
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = threadIdx.x / kWarp * kWarpRows + sum_row(2 * h);
    if (row >= rows) continue;
    store_bounds<kMinGroup>(first + (first_row + row) * bounds.matrix.row_stride, minimum[h], group, [&](T value) {
      return kIsProduct ? code_of_signed(value * x_stats[h].norm) : value + x_stats[h].norm;
    });
  }
#endif
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GroupMinGemm& config) {
  with_format(job, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using T = RealOf<kFormat>;
    const bool is_product = job.problem().metric.form == Form::product;
    start(is_product ? group_min_gemm<kFormat, true, T> : group_min_gemm<kFormat, false, T>, job, job.pass.shared_bytes,
          job.search(), job.launch, job.output(), operands_of<T>(job), job.flags(), job.pass.selection->group,
          config.stages, T(config.product_error()));
  });
}

}  // namespace cdist::cuda
