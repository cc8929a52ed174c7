// Loads and stores: vectors, elements whose type is known only at run time, and asynchronous copies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/stored_row.h"
#include "plan/shapes.h"

namespace cdist::cuda {

template <class T>
inline constexpr int kVectorWidth = plan::kVectorBytes / sizeof(T);

template <class Stored>
inline constexpr Dtype kDtypeOf = std::is_same_v<Stored, __half>          ? Dtype::float16
                                  : std::is_same_v<Stored, __nv_bfloat16> ? Dtype::bfloat16
                                  : sizeof(Stored) == 4                   ? Dtype::float32
                                                                          : Dtype::float64;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

// Copies kCount elements between registers and aligned memory in one instruction.
template <int kCount, class T>
__device__ __forceinline__ void load_vector(T* to, const T* from) {
  const Vector<T, kCount> vector = *reinterpret_cast<const Vector<T, kCount>*>(from);
#pragma unroll
  for (int e = 0; e < kCount; ++e) to[e] = vector.at[e];
}

// The same for a full vector that is not read again soon, and so should not take room in the L1 cache.
template <class T>
__device__ __forceinline__ void load_vector_once(T* to, const T* from) {
  const int4 bits = __ldcg(reinterpret_cast<const int4*>(from));
  memcpy(to, &bits, sizeof(bits));
}

template <int kCount, class Stored, class T>
__device__ __forceinline__ void store_vector(Stored* to, const T* from) {
  Vector<Stored, kCount> vector;
#pragma unroll
  for (int e = 0; e < kCount; ++e) vector.at[e] = Stored(from[e]);
  *reinterpret_cast<Vector<Stored, kCount>*>(to) = vector;
}

// A streaming store, for results that are not read again soon and should not evict the inputs from the cache.
template <int kCount, class Stored, class T>
__device__ __forceinline__ void stream_vector(Stored* to, const T* from) {
  using Bits = std::conditional_t<sizeof(Stored) * kCount == 16, int4,
                                  std::conditional_t<sizeof(Stored) * kCount == 8, int2, int>>;
  Vector<Stored, kCount> vector;
#pragma unroll
  for (int e = 0; e < kCount; ++e) vector.at[e] = Stored(from[e]);
  Bits bits;
  memcpy(&bits, &vector, sizeof(bits));
  __stcs(reinterpret_cast<Bits*>(to), bits);
}

// Calls visit with a pointer of the matrix's own element type. T is the computing type.
template <class T, class Visit>
__device__ __forceinline__ void with_elements(const PairMatrix& matrix, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (matrix.dtype == Dtype::float16) return visit(static_cast<__half*>(matrix.data));
    if (matrix.dtype == Dtype::bfloat16) return visit(static_cast<__nv_bfloat16*>(matrix.data));
  }
  visit(static_cast<T*>(matrix.data));
}

template <class T>
__device__ __forceinline__ T load(const PairMatrix& matrix, int64_t offset) {
  T value;
  with_elements<T>(matrix, [&](auto* elements) { value = T(elements[offset]); });
  return value;
}

template <class T>
__device__ __forceinline__ void store(const PairMatrix& matrix, int64_t offset, T value) {
  with_elements<T>(matrix, [&](auto* elements) { elements[offset] = value; });
}

template <class T>
__device__ __forceinline__ const T* row_of(const Points& points, int64_t batch_offset, int64_t row) {
  return static_cast<const T*>(points.data) + batch_offset + row * points.row_stride;
}

// HalfBits for rows that have scalings. It is another type only so that other kernels do not pay for those.
using ScaledHalfBits = int16_t;

template <class Stored>
inline constexpr bool kIsScaled = std::is_same_v<Stored, ScaledHalfBits>;

template <class T>
__device__ __forceinline__ T widened(T coordinate, Dtype) {
  return coordinate;
}
__device__ __forceinline__ float widened(HalfBits bits, Dtype dtype) { return float_of_half(bits, dtype); }

// A coordinate as the kernels use it. Only ScaledHalfBits reads the scaling of its row.
template <class Stored>
__device__ __forceinline__ auto widened(Stored coordinate, Dtype dtype, [[maybe_unused]] const RowScaling& scaling) {
  if constexpr (kIsScaled<Stored>) {
    return scaling(widened(HalfBits(coordinate), dtype));
  } else {
    return widened(coordinate, dtype);
  }
}

// For rows of any type. The scaling is that of the coordinate's row, or null.
template <class T>
__device__ __forceinline__ T coordinate_of(const Points& points, int64_t offset, const RowScaling* scaling) {
  return sizeof(T) == 4 && points.is_half() ? stored_row<HalfBits>(points, offset, scaling)[0]
                                            : *row_of<T>(points, offset, 0);
}

// Keeps a pointer in registers. Under register pressure the compiler would otherwise recompute it at every use.
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Tells the compiler that a value is warp-uniform, and so is everything derived from it. All lanes must agree on it.
template <class T>
__device__ __forceinline__ T uniform(T number) {
  return __shfl_sync(~0u, number, 0);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies one element from global to shared memory. Single elements need no vector alignment and transpose at no cost.
template <class T>
__device__ __forceinline__ void copy_async(uint32_t shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(shared), "l"(global), "n"(sizeof(T))
               : "memory");
#else
  *static_cast<T*>(__cvta_shared_to_generic(shared)) = *global;
#endif
}

// Copies 16 aligned bytes, bypassing the L1 cache. Like the commit and wait functions for copy groups, it needs sm_80.
// Predication, unlike a branch, lets the addresses of several copies be computed before the first one is issued.
template <int kPrefetchBytes = 128>
__device__ __forceinline__ void copy_chunk_async_if(unsigned wanted, uint32_t shared, const char* global) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::%3B [%0], [%1], 16;\n}" ::"r"(shared),
      "l"(global), "r"(wanted), "n"(kPrefetchBytes)
      : "memory");
}

__device__ __forceinline__ void prefetch_sector(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Prefetches aligned 16-byte chunks into the L2 cache. It does nothing before sm_90.
__device__ __forceinline__ void prefetch_chunks([[maybe_unused]] const void* global, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_all_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace cdist::cuda
