// What differs between compilers, and the integer helpers that all code shares.
//
// GCC or Clang compiles every .cpp file, on Windows too. What a .cu file includes must also suit MSVC, which nvcc calls
// there.
#pragma once

#include <cstdint>

// Forced inline, so that no copy built for one CPU instruction set can be linked into another.
#ifdef __CUDACC__
#define CDIST_INLINE __host__ __device__ __forceinline__
#else
#define CDIST_INLINE inline __attribute__((always_inline))
#define CDIST_FLATTEN __attribute__((flatten))
#define CDIST_LIKELY(condition) __builtin_expect(condition, true)
#define CDIST_CONVERT_LANES(vector, To) __builtin_convertvector(vector, To)
#define CDIST_NOINLINE static __attribute__((noinline))
#define CDIST_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define CDIST_UNROLL _Pragma("GCC unroll 16")
#endif

namespace cdist {

template <class T>
CDIST_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
CDIST_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
CDIST_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
CDIST_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;

  CDIST_INLINE int64_t size() const { return end - begin; }
};

#ifndef __CUDACC__
// Multiplies in place. Returns false on overflow.
inline bool multiply_checked(int64_t& product, int64_t factor) {
  return !__builtin_mul_overflow(product, factor, &product);
}

// The bits must not all be zero.
CDIST_INLINE int lowest_set_bit(uint32_t bits) { return __builtin_ctz(bits); }
CDIST_INLINE int lowest_set_bit(uint64_t bits) { return __builtin_ctzll(bits); }

CDIST_INLINE int count_set_bits(uint32_t bits) { return __builtin_popcount(bits); }

CDIST_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
#endif

}  // namespace cdist
