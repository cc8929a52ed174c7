// The tensor-core instructions, for sm_80 and up.
//
// A warp multiplies 16 rows, held in registers, by 128 or 64 packed rows in shared memory. With
// g = lane / 4 and t = lane % 4, sums[4 * n + 2 * h + e] is the dot product of row g + 8 * h and packed row
// 8 * n + 2 * t + e. On Hopper four warps do this together and asynchronously (wgmma), so MMAs must be issued between
// begin_mma and commit_mma, and the accumulators must not be touched before wait_mma.
#pragma once

#include <cstdint>

#include "plan/gemm_shapes.h"

namespace cdist::cuda {

inline constexpr int kWarpSums = 64, kSubtileSums = kWarpSums / 2;

// The 128-byte swizzle: the 16-byte chunks of a packed row are permuted by the row's index, so that eight rows can be
// read without bank conflicts.
__device__ __forceinline__ uint32_t chunk_offset(int packed_row, int chunk) {
  return packed_row * plan::kPackedRowBytes + (chunk ^ (packed_row & 7)) * 16;
}

__device__ __forceinline__ int sum_row(int index) { return threadIdx.x % 32 / 4 + index / 2 % 2 * 8; }
__device__ __forceinline__ int sum_col(int index) { return index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2; }

// The packed row to store a column in, so that lane t accumulates columns 32 * t to 32 * t + 31, in order.
__device__ __forceinline__ int packed_row_for_adjacent(int col) { return col % 32 / 2 * 8 + col / 32 * 2 + col % 2; }

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// Loads the warp's 16 rows of a packed tile as an MMA's A fragment. A packed row has four quarters of 16 float16
// values.
__device__ __forceinline__ void load_rows(uint32_t (&rows)[4], uint32_t packed_tile, int quarter) {
  const int lane = threadIdx.x % 32;
  load_matrices(rows, packed_tile + chunk_offset(threadIdx.x / 32 * 16 + lane % 16, 2 * quarter + lane / 16));
}

// Stops the compiler from moving arithmetic on the accumulators across this point, where an MMA may be in flight.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class... Sums>
__device__ __forceinline__ void begin_mma(Sums&... sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The last kPending commits may still be in flight afterwards.
template <int kPending = 0, class... Sums>
__device__ __forceinline__ void wait_mma(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(sums), ...);
}

#define CDIST_SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define CDIST_SUMS_16(at) CDIST_SUMS_4(at), CDIST_SUMS_4(at + 4), CDIST_SUMS_4(at + 8), CDIST_SUMS_4(at + 12)

template <bool kAdd = true, int kCount>
__device__ __forceinline__ void multiply(float (&sums)[kCount], const uint32_t (&rows)[4], uint32_t packed_tile,
                                         int quarter) {
  // The matrix descriptor: the address, 1024 bytes between groups of eight rows, and the swizzle of chunk_offset.
  const uint64_t descriptor = (((packed_tile & 0x3ffff) >> 4 | 1u << 16) + 2 * quarter) | 64ull << 32 | 1ull << 62;
  if constexpr (kCount == kSubtileSums) {
    asm volatile(
        "{\n.reg .pred add;\nsetp.ne.b32 add, %37, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, {%32, %33, %34, %35}, %36, add, 1, 1, 0;\n}"
        : CDIST_SUMS_16(0), CDIST_SUMS_16(16)
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor), "r"(int(kAdd))
        : "memory");
  } else {
    asm volatile(
        "{\n.reg .pred add;\nsetp.ne.b32 add, %69, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, 0;\n}"
        : CDIST_SUMS_16(0), CDIST_SUMS_16(16), CDIST_SUMS_16(32), CDIST_SUMS_16(48)
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor), "r"(int(kAdd))
        : "memory");
  }
}

#undef CDIST_SUMS_16
#undef CDIST_SUMS_4

#else

template <class... Sums>
__device__ __forceinline__ void begin_mma(Sums&...) {}

__device__ __forceinline__ void commit_mma() {}

template <int kPending = 0, class... Sums>
__device__ __forceinline__ void wait_mma(Sums&...) {}

template <bool kAdd = true, int kCount>
__device__ __forceinline__ void multiply(float (&sums)[kCount], const uint32_t (&rows)[4], uint32_t packed_tile,
                                         int quarter) {
  const int lane = threadIdx.x % 32;
  const uint32_t first = packed_tile + chunk_offset(lane % 8 + lane / 16 * 8, 2 * quarter + lane / 8 % 2);
#pragma unroll
  for (int n = 0; n < kCount / 8; ++n) {
    uint32_t packed_rows[4];
    load_matrices(packed_rows, first + n * 16 * plan::kPackedRowBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* to = sums + 8 * n + 4 * half;
      if (!kAdd) to[0] = to[1] = to[2] = to[3] = 0;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
          : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(packed_rows[2 * half]),
            "r"(packed_rows[2 * half + 1]));
    }
  }
}

#endif

// Overwrites the accumulators with the three products of fp16x3. The terms with a low half go first, because the tensor
// cores truncate and so lose least while the sum is small.
template <int kCount>
__device__ __forceinline__ void commit_fp16x3_mma(float (&sums)[kCount], const uint32_t (&high)[2][4],
                                                  const uint32_t (&low)[2][4], uint32_t packed_tile) {
  begin_mma(sums);
  multiply<false>(sums, low[0], packed_tile, 0);
  multiply(sums, low[1], packed_tile, 1);
  multiply(sums, high[0], packed_tile, 2);
  multiply(sums, high[1], packed_tile, 3);
  multiply(sums, high[0], packed_tile, 0);
  multiply(sums, high[1], packed_tile, 1);
  commit_mma();
}

// In float64, lane t holds elements 4 * t to 4 * t + 3 of a packed row, as two chunks.
__device__ __forceinline__ double2 load_fp64(uint32_t packed_tile, int packed_row, int half) {
  double2 numbers;
  asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];"
               : "=d"(numbers.x), "=d"(numbers.y)
               : "r"(packed_tile + chunk_offset(packed_row, threadIdx.x % 4 * 2 + half))
               : "memory");
  return numbers;
}

// `upper` and `lower` are this lane's elements of rows g and g + 8.
template <int kCount>
__device__ __forceinline__ void multiply(double (&sums)[kCount], double2 upper, double2 lower, uint32_t packed_tile,
                                         int half) {
#pragma unroll
  for (int n = 0; n < kCount / 4; ++n) {
    const double2 packed_row = load_fp64(packed_tile + n * 8 * plan::kPackedRowBytes, threadIdx.x % 32 / 4, half);
    double* to = sums + 4 * n;
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+d"(to[0]), "+d"(to[1]), "+d"(to[2]), "+d"(to[3])
        : "d"(upper.x), "d"(lower.x), "d"(upper.y), "d"(lower.y), "d"(packed_row.x), "d"(packed_row.y));
#else
    const auto add = [](double* pair, double a, double b) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(pair[0]), "+d"(pair[1])
          : "d"(a), "d"(b));
    };
    add(to, upper.x, packed_row.x);
    add(to + 2, lower.x, packed_row.x);
    add(to, upper.y, packed_row.y);
    add(to + 2, lower.y, packed_row.y);
#endif
  }
}

#endif

}  // namespace cdist::cuda
