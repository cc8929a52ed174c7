// How a search orders distances and keys.
//
// Distances are never negative, so their bits, read as an unsigned integer, are in their order, with NaN above inf.
#pragma once

#include <type_traits>

#include "core/real.h"

namespace cdist::cuda {

template <class T>
using Rank = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

// After every distance, even NaN.
template <class T>
inline constexpr Rank<T> kNoRank = ~Rank<T>{};

__device__ __forceinline__ Rank<float> bits_of(float a) { return __float_as_uint(a); }
__device__ __forceinline__ Rank<double> bits_of(double a) { return __double_as_longlong(a); }
__device__ __forceinline__ float from_bits(Rank<float> bits) { return __uint_as_float(bits); }
__device__ __forceinline__ double from_bits(Rank<double> bits) { return __longlong_as_double(bits); }

// Every NaN gets the same rank, so that they tie.
template <class T>
__device__ __forceinline__ Rank<T> rank_of(T distance) {
  return min(bits_of(distance), bits_of(T(NAN)));
}

// The key of a group whose least sum this is: that pair's distance or, outside the safe range, a bound from below.
template <class Norm, class T>
__device__ __forceinline__ T key_of(const Norm& norm, T sum) {
  if constexpr (Norm::kRescales) {
    if (sum < norm.lowest) return 0;
    if (sum > norm.highest) return norm.finish(norm.highest / 2) * T(0.999);
  }
  return norm.finish(sum);
}

// Whether every group with at most this key has a pair that is no farther.
template <class Norm, class T>
__device__ __forceinline__ bool is_reached(const Norm& norm, T key) {
  if constexpr (Norm::kRescales) {
    return key > norm.finish(2 * norm.lowest) * T(1.001) && key < norm.finish(norm.highest / 2) * T(0.998);
  } else {
    return true;
  }
}

}  // namespace cdist::cuda
