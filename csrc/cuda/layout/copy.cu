// destination[e] = source[e] + addend[e], with a cast. A block owns kCopyTile adjacent elements of one copy.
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

template <class T>
__device__ __forceinline__ void copy_element(const Copy& copy, int64_t element) {
  const auto [offset, row, col] = copy.place_of(element);
  const PairMatrix& source = copy.source;
  T value =
      source.holds(row, col) ? load<T>(source, offset + (source.condensed_rows ? source.offset(row, col) : 0)) : T(0);
  if (copy.addend) value += static_cast<const T*>(copy.addend)[element];
  store({copy.destination, copy.destination_dtype}, element, value);
}

__global__ void __launch_bounds__(kFlatThreads) copy_elements(const __grid_constant__ Copies copies, int64_t origin) {
  int64_t first = origin + int64_t{blockIdx.x} * kCopyTile;
  const bool is_second = first >= copies.at[0].count;
  if (is_second) first -= round_up(copies.at[0].count, kCopyTile);
  const Copy& copy = copies.at[is_second];
  const bool is_double = copy.source.dtype == Dtype::float64;
  if (!copy.is_of_integers() && !is_double && cast_vectors<float>(copy, first)) return;
#pragma unroll 1
  for (int64_t element = first + threadIdx.x; element < min(first + kCopyTile, copy.count); element += kFlatThreads) {
    if (copy.is_of_integers()) {
      copy.copy_integer(element);
    } else if (is_double) {
      copy_element<double>(copy, element);
    } else {
      copy_element<float>(copy, element);
    }
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::CopyElements&) {
  start(copy_elements, job, 0, std::get<Copies>(job.plan.job), job.launch.origin.cols);
}

}  // namespace cdist::cuda
