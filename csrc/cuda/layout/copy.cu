// destination[e] = source[e] + addend[e], with a cast. A block owns kCopyTile elements of one copy: adjacent
// ones, or a rectangle if the source is transposed.
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"

namespace cdist::cuda {
namespace {

using plan::kCopyTile;
using plan::kFlatThreads;

// The vectorized path. Returns false unless the tile is full, contiguous and aligned, and only needs a cast to T.
template <class T>
__device__ __forceinline__ bool cast_vectors(const Copy& copy, int64_t first) {
  constexpr int kWidth = kVectorWidth<T>, kVectors = kCopyTile / kFlatThreads / kWidth;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(copy.source.data) | reinterpret_cast<uintptr_t>(copy.destination);
  if (copy.rank != 1 || copy.dims[0].stride != 1 || copy.addend || first + kCopyTile > copy.count ||
      copy.destination_dtype != RealTraits<T>::kDtype || addresses % plan::kVectorBytes != 0)
    return false;
  with_elements<T>(copy.source, [&](auto* source) {
    std::remove_pointer_t<decltype(source)> values[kVectors][kWidth];
    const auto place = [&](int v) { return first + (v * kFlatThreads + threadIdx.x) * kWidth; };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) load_vector<kWidth>(values[v], source + place(v));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store_vector<kWidth>(static_cast<T*>(copy.destination) + place(v), values[v]);
  });
  return true;
}

// Reads along the rows and writes along the columns, through shared memory, so that both are coalesced.
template <class T>
__device__ __forceinline__ void transpose_tile(const Copy& copy, int64_t tile) {
  constexpr int kCols = plan::kTransposedCols, kOwn = kCopyTile / kFlatThreads;
  __shared__ T values[kCols][kWarp + 1];
  const int64_t cols = copy.dims[0].size, rows = copy.dims[1].size;
  const int64_t across = ceil_div(cols, kCols), down = ceil_div(rows, kWarp), line = tile / across;
  const int64_t left = tile % across * kCols, top = line % down * kWarp;
  const int64_t corner = (line / down * rows + top) * cols + left;
  const int own_rows = int(min<int64_t>(rows - top, kWarp)), own_cols = int(min<int64_t>(cols - left, kCols));
  with_elements<T>(copy.source, [&](auto* source) {
    const int row = min<int>(threadIdx.x % kWarp, own_rows - 1), first_col = threadIdx.x / kWarp * kOwn;
    source += copy.place_of(corner).offset + row;
#pragma unroll
    for (int col = first_col; col < first_col + kOwn; ++col)
      values[col][threadIdx.x % kWarp] = __ldg(source + min(col, own_cols - 1) * copy.dims[0].stride);
  });
  __syncthreads();
  const int col = threadIdx.x % kCols, first_row = threadIdx.x / kCols * kOwn;
  const int64_t first = corner + first_row * cols + col;
  const int count = col < own_cols ? own_rows - first_row : 0;
  T sums[kOwn];
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    sums[r] = values[col][first_row + r];
    if (copy.addend && r < count) sums[r] += static_cast<const T*>(copy.addend)[first + r * cols];
  }
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    if (r < count) store({copy.destination, copy.destination_dtype}, first + r * cols, sums[r]);
  }
}

template <class T>
__device__ __forceinline__ void copy_tile(const Copy& copy, int64_t tile) {
  if (plan::transposes(copy)) return transpose_tile<T>(copy, tile);
  const int64_t first = tile * kCopyTile;
  if (sizeof(T) == 4 && !copy.is_of_integers() && cast_vectors<T>(copy, first)) return;
  const PairMatrix& source = copy.source;
#pragma unroll 1
  for (int64_t element = first + threadIdx.x; element < min(first + kCopyTile, copy.count); element += kFlatThreads) {
    if (copy.is_of_integers()) {
      copy.copy_integer(element);
      continue;
    }
    const auto [offset, row, col] = copy.place_of(element);
    T value =
        source.holds(row, col) ? load<T>(source, offset + (source.condensed_rows ? source.offset(row, col) : 0)) : T(0);
    if (copy.addend) value += static_cast<const T*>(copy.addend)[element];
    store({copy.destination, copy.destination_dtype}, element, value);
  }
}

__global__ void __launch_bounds__(kFlatThreads, 4)
    copy_elements(const __grid_constant__ Copies copies, int64_t first_tile, int64_t tiles_of_first) {
  const int64_t tile = first_tile + blockIdx.x;
  const bool is_second = tile >= tiles_of_first;
  const Copy& copy = copies.at[is_second];
  const int64_t own_tile = is_second ? tile - tiles_of_first : tile;
  copy.source.dtype == Dtype::float64 ? copy_tile<double>(copy, own_tile) : copy_tile<float>(copy, own_tile);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::CopyElements&) {
  const Copies& copies = std::get<Copies>(job.plan.job);
  start(copy_elements, job, 0, copies, job.launch.origin.cols / kCopyTile, plan::count_tiles(copies.at[0]));
}

}  // namespace cdist::cuda
