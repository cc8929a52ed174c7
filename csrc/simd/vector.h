// SIMD vectors of the width of the instruction set being compiled. No other file uses CPU intrinsics.
#pragma once

#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/real.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes>
struct VectorType {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorType<T, kBytes>::Type;
using Floats = Vector<float>;
using Doubles = Vector<double>;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
using Mask = decltype(V{} < V{});
template <class V>
using Bits = Vector<std::conditional_t<sizeof(Lane<V>) == 4, uint32_t, uint64_t>>;

// Subtracting zero keeps the sign of a zero, so it compiles to nothing.
template <class T>
CDIST_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class T>
CDIST_INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
CDIST_INLINE void store(T* to, Vector<T> vector) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

// Loads a vector that has several uses. Otherwise the compiler would reload it for each, making the loop load-bound.
template <class T>
CDIST_INLINE Vector<T> load_once(const T* from) {
  Vector<T> vector = load(from);
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

template <class V>
CDIST_INLINE Mask<V> first_lanes(int count) {
  Mask<V> index{};
  CDIST_UNROLL
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) index[lane] = lane;
  return index < count;
}

// The portable implementations. The overloads below replace them where a single instruction is available.
template <class V>
CDIST_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// c - a b. The compiler does not fold a negation into multiply_add.
template <class V>
CDIST_INLINE V multiply_subtract(V a, V b, V c) {
  return c - a * b;
}

template <class V>
CDIST_INLINE V square_root(V a) {
  CDIST_UNROLL
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) a[lane] = root(a[lane]);
  return a;
}

template <class M>
CDIST_INLINE bool any(M mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask)) != 0;
#else
  uint64_t joined = 0;
  CDIST_UNROLL
  for (int word = 0; word < kLanes<uint64_t>; ++word) joined |= Vector<uint64_t>(mask)[word];
  return joined != 0;
#endif
}

// Bit n says whether lane n is set.
template <class M>
CDIST_INLINE uint32_t lane_flags(M mask) {
  [[maybe_unused]] constexpr bool kNarrow = sizeof(Lane<M>) == 4;
#if defined(__AVX512F__)
  return kNarrow ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return kNarrow ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  uint32_t flags = 0;
  CDIST_UNROLL
  for (int lane = 0; lane < kLanes<Lane<M>>; ++lane) flags |= mask[lane] & (1 << lane);
  return flags;
#endif
}

template <class T>
CDIST_INLINE Vector<T> load_partial(const T* from, int count) {
  Vector<T> vector{};
  CDIST_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) vector[lane] = from[lane];
  }
  return vector;
}

#if defined(__AVX512F__)
CDIST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
CDIST_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
CDIST_INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }
CDIST_INLINE Doubles multiply_subtract(Doubles a, Doubles b, Doubles c) { return _mm512_fnmadd_pd(a, b, c); }
CDIST_INLINE Floats square_root(Floats a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
CDIST_INLINE Doubles square_root(Doubles a) { return _mm512_maskz_sqrt_pd(0xff, a); }
CDIST_INLINE Floats load_partial(const float* from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
CDIST_INLINE Doubles load_partial(const double* from, int count) {
  return _mm512_maskz_loadu_pd((1 << count) - 1, from);
}
#elif defined(__AVX2__)
CDIST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
CDIST_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
CDIST_INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return _mm256_fnmadd_ps(a, b, c); }
CDIST_INLINE Doubles multiply_subtract(Doubles a, Doubles b, Doubles c) { return _mm256_fnmadd_pd(a, b, c); }
CDIST_INLINE Floats square_root(Floats a) { return _mm256_sqrt_ps(a); }
CDIST_INLINE Doubles square_root(Doubles a) { return _mm256_sqrt_pd(a); }
CDIST_INLINE Floats load_partial(const float* from, int count) {
  return _mm256_maskload_ps(from, __m256i(first_lanes<Floats>(count)));
}
CDIST_INLINE Doubles load_partial(const double* from, int count) {
  return _mm256_maskload_pd(from, __m256i(first_lanes<Doubles>(count)));
}
#elif defined(__SSE2__)
CDIST_INLINE Floats square_root(Floats a) { return _mm_sqrt_ps(a); }
CDIST_INLINE Doubles square_root(Doubles a) { return _mm_sqrt_pd(a); }
#elif defined(__aarch64__)
CDIST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
CDIST_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
CDIST_INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return vfmsq_f32(c, a, b); }
CDIST_INLINE Doubles multiply_subtract(Doubles a, Doubles b, Doubles c) { return vfmsq_f64(c, a, b); }
CDIST_INLINE Floats square_root(Floats a) { return vsqrtq_f32(a); }
CDIST_INLINE Doubles square_root(Doubles a) { return vsqrtq_f64(a); }
#endif

using Halves = Vector<uint16_t, kVectorBytes / 2>;

#if defined(__AVX512F__)
#define CDIST_CONVERTS_FLOAT16
CDIST_INLINE Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }
CDIST_INLINE Bits<Floats> zero_extend(Halves halves) {
  return Bits<Floats>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
}
#elif defined(__AVX2__)
#define CDIST_CONVERTS_FLOAT16
CDIST_INLINE Floats from_float16(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
CDIST_INLINE Bits<Floats> zero_extend(Halves halves) { return Bits<Floats>(_mm256_cvtepu16_epi32(__m128i(halves))); }
#else
CDIST_INLINE Bits<Floats> zero_extend(Halves halves) { return CDIST_CONVERT_LANES(halves, Bits<Floats>); }
#endif

// Reads no more than `available` elements, and fills the other lanes with zeros.
template <class T>
CDIST_INLINE Vector<T> load_up_to(const T* from, int64_t available) {
  return available >= kLanes<T> ? load(from) : load_partial(from, static_cast<int>(available));
}

template <class T>
CDIST_INLINE void store_up_to(T* to, Vector<T> vector, int64_t room) {
  if (room >= kLanes<T>) return store(to, vector);
  CDIST_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane >= room) return;
    to[lane] = vector[lane];
  }
}

// The lower lanes, and then the upper ones.
CDIST_INLINE void to_doubles(Floats values, Doubles (&parts)[2]) {
  using Wide = Vector<double, 2 * kVectorBytes>;
  const Wide wide = CDIST_CONVERT_LANES(values, Wide);
  memcpy(parts, &wide, sizeof wide);
}

// multiply_add, without a rounding of the product even where there is no instruction for that.
CDIST_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) || defined(__aarch64__)
  return multiply_add(a, b, c);
#else
  using Wide = Vector<double, 2 * kVectorBytes>;
  return CDIST_CONVERT_LANES(CDIST_CONVERT_LANES(a, Wide) * CDIST_CONVERT_LANES(b, Wide) + CDIST_CONVERT_LANES(c, Wide),
                             Floats);
#endif
}

template <class V>
CDIST_INLINE Bits<V> sign_bit() {
  return Bits<V>(-V{});
}

template <class V>
CDIST_INLINE V absolute(V a) {
  return V(Bits<V>(a) & ~sign_bit<V>());
}

template <class V>
CDIST_INLINE V times_sign_of(V a, V sign) {
  return V(Bits<V>(a) ^ (Bits<V>(sign) & sign_bit<V>()));
}

template <class T>
inline constexpr bool kHasSignInstruction = kVectorBytes == 32 && sizeof(T) == 4;

// 2 * sign(t), for a t that is not -0. The bit patterns of 2 and -2 are also each other's negatives as integers.
template <class V>
CDIST_INLINE V twice_sign(V t) {
  const V two = splat(Lane<V>(2));
#ifdef __AVX2__
  if constexpr (kHasSignInstruction<Lane<V>>) return V(_mm256_sign_epi32(__m256i(two), __m256i(t)));
#endif
  return t != 0 ? times_sign_of(two, t) : V{};
}

template <class V>
CDIST_INLINE Mask<V> finite(V a) {
  return absolute(a) <= RealTraits<Lane<V>>::kMax;
}

// The vector form of compensated_add in core/real.h.
template <class V>
CDIST_INLINE void compensated_add_lanes(V& total, V& run) {
  const V sum = total + run;
  run = finite(sum) ? run - (sum - total) : V{};
  total = sum;
}

// Treats a and b as groups of kGroup lanes, and interleaves their even groups, or their odd ones if kOdd.
template <int kGroup, bool kOdd, class V, int... kLane>
CDIST_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kOfA = kOdd ? kGroup : 0, kOfB = sizeof...(kLane) + kOfA - kGroup;
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kLane + (kLane & kGroup ? kOfB : kOfA))...);
#else
  return __builtin_shuffle(a, b, Mask<V>{(kLane + (kLane & kGroup ? kOfB : kOfA))...});
#endif
}

template <int kGroup, bool kOdd, class V>
CDIST_INLINE V interleave(V a, V b) {
  return interleave<kGroup, kOdd>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>{});
}

template <class V, int kGroup = kLanes<Lane<V>> / 2>
CDIST_INLINE Lane<V> min_of_lanes(V values) {
  const V merged = min(interleave<kGroup, false>(values, values), interleave<kGroup, true>(values, values));
  if constexpr (kGroup > 1) return min_of_lanes<V, kGroup / 2>(merged);
  return merged[0];
}

template <class V, int kSize, int kGroup = kSize / 2>
CDIST_INLINE void transpose(V (&square)[kSize]) {
  CDIST_UNROLL
  for (int row = 0; row < kSize; ++row) {
    if (row & kGroup) continue;
    const V a = square[row], b = square[row | kGroup];
    square[row] = interleave<kGroup, false>(a, b);
    square[row | kGroup] = interleave<kGroup, true>(a, b);
  }
  if constexpr (kGroup > 1) transpose<V, kSize, kGroup / 2>(square);
}

template <int kRows, int kVectors, class Visit>
CDIST_INLINE void for_each_cell(const Visit& visit) {
  CDIST_UNROLL
  for (int cell = 0; cell < kRows * kVectors; ++cell) visit(cell / kVectors, cell % kVectors);
}

// Covers [begin, end) with tiles of kSize, and the remainder with tiles of half that size, and so on. Calls
// visit(start, size), with the size as a compile-time constant.
template <int kSize, class Visit>
CDIST_INLINE void for_each_tile(int64_t begin, int64_t end, const Visit& visit) {
  for (; begin + kSize <= end; begin += kSize) visit(begin, std::integral_constant<int, kSize>{});
  if constexpr (kSize > 1) for_each_tile<kSize / 2>(begin, end, visit);
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
