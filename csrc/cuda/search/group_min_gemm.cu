// The keys of a Euclidean search, by the tile loop of distance_product. With a and b the stored rows:
//
//   key[i][g] = the least |a|^2 + |b|^2 - 2 a.b in group g,   or 0 if a row of it could not be stored
//
// A block owns a 128 x 128 tile, and a thread 32 adjacent columns of two rows. Keys are no distances: select_nearest
// allows for their error when it rules a group out.
#include "cuda/mainloop/gemm.cuh"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

constexpr int kOwnCols = plan::kMostProductGroup;

// `least` has the minima over groups of kGroup columns. Joins them until they are groups of `group`.
template <int kGroup, class T>
__device__ __forceinline__ void store_keys(T* keys, const T (&least)[kOwnCols / kGroup], T x_norm, int group) {
  constexpr int kCount = kOwnCols / kGroup, kWidth = lesser(kCount, +kVectorWidth<T>);
  if constexpr (kCount > 1) {
    if (group > kGroup) {
      T joined[kCount / 2];
#pragma unroll
      for (int e = 0; e < kCount / 2; ++e) joined[e] = fmin(least[2 * e], least[2 * e + 1]);
      return store_keys<2 * kGroup>(keys, joined, x_norm, group);
    }
  }
  T values[kCount];
#pragma unroll
  for (int e = 0; e < kCount; ++e) values[e] = fmax(least[e] + x_norm, T(0));  // NaN gives 0
#pragma unroll
  for (int e = 0; e < kCount; e += kWidth) store_vector<kWidth>(keys + threadIdx.x % 4 * kCount + e, values + e);
}

#endif

template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::kProductThreads, kFormat == Format::single ? 2 : 1)
    minima_product(const __grid_constant__ Search search, const Launch launch, const Sink keys,
                   const Operands<T> operands, const TileFlags flags, int group, int stages) {
#if __CUDA_ARCH__ >= 800
  constexpr int kLeast = plan::kLeastProductGroup;
  constexpr T kInfinity = RealTraits<T>::kInfinity;
  extern __shared__ char unaligned[];
  __shared__ __align__(16) RowFacts<T> y_facts[kProductTile];

  const ProductTile tile;
  const int64_t batch = launch.origin.batches + blockIdx.z, first_row = launch.origin.rows + tile.top;
  uint8_t& flag = flags.at(batch, first_row, 0);
  if (launch.origin.cols + tile.left == 0 && threadIdx.x == 0) flag = false;
  const int64_t rows = Search::unpadded(search.x_lengths, batch, first_row, launch.size.rows - tile.top);
  const int64_t cols =
      Search::unpadded(search.y_lengths, batch, launch.origin.cols + tile.left, launch.size.cols - tile.left);
  if (rows <= 0 || cols <= 0 || (launch.origin.cols > 0 && flag)) return;

  T dots[kWarpSums] = {};
  RowFacts<T> x_facts[2];
  tile.multiply<kFormat>(operands, search.problem.features, aligned_for_images(unaligned), stages, dots, x_facts,
                         [&](RowFacts<T> y) {
                           const T norm = threadIdx.x >= cols ? kInfinity : y.norm == y.norm ? y.norm : -kInfinity;
                           y_facts[line_for_adjacent(threadIdx.x)] = {norm, -2 * y.unit};
                         });

  T least[2][kOwnCols / kLeast];
#pragma unroll
  for (int e = 0; e < kWarpSums; ++e) {
    const int h = e / 2 % 2, col = e / 4 * 2 + e % 2;
    const RowFacts<T> y = y_facts[sum_line(e)];
    const T value = y.norm + x_facts[h].unit * (y.unit * dots[e]);
    least[h][col / kLeast] = col % kLeast == 0 ? value : fmin(least[h][col / kLeast], value);
  }
  T* first = static_cast<T*>(keys.matrix.data) + keys.base(0, batch) + (tile.left >> (__ffs(group) - 1));
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = threadIdx.x / kWarp * kWarpRows + sum_row(2 * h);
    if (row < rows)
      store_keys<kLeast>(first + (first_row + row) * keys.matrix.row_stride, least[h], x_facts[h].norm, group);
  }
#endif
}

}  // namespace

void launch_minima_product(const Job& job, const Sink& keys) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(minima_product<decltype(format)::value, T>, job, job.pass.shared_bytes, *job.search, job.launch, keys,
          operands_of<T>(job), flags_of(job), job.pass.selection.group, job.pass.product.stages);
  });
}

}  // namespace cdist::cuda
