// The weights of one step of gradient_gemm, and the guard that decides which pairs may go through the GEMM.
#pragma once

#include "core/search.h"
#include "cuda/backward/pair_reader.cuh"
#include "cuda/mainloop/operands.cuh"

#if __CUDA_ARCH__ >= 800

namespace cdist::cuda {

// One thread's pairs in one step.
template <class T, int kOwn>
struct Pairs {
  OwnPairs<T, kOwn> grad_outputs, distances, weights;
  RowStats<T> y_stats[kOwn];
};

// A pair passes the guard if its squared distance exceeds share * (|a|^2 + |b|^2) and its weight is in range.
template <class T>
struct Guard {
  static constexpr T kLargestWeight = sizeof(T) == 4 ? 0x1p80 : 0x1p500;
  // A grad_output above this gives a weight that is a normal number, at any distance between packed rows.
  static constexpr T kSafeGradOutput = sizeof(T) == 4 ? 0x1p-70 : 0x1p-600;

  T share, of_x[2];
  bool has_row[2];
};

template <bool kSquared, class T>
__device__ __forceinline__ T weight_of(T grad_output, T distance) {
  return kSquared ? 2 * grad_output : fast_divide(grad_output, distance);
}

// Computes every weight as if its pair passed the guard. Returns true only if all pairs are certain to pass.
template <bool kSquared, class T, int kOwn>
__device__ __forceinline__ bool compute_weights(Pairs<T, kOwn>& pairs, const Guard<T>& guard) {
  // This key orders values by magnitude, except that 0 comes last.
  const auto key = [](T grad_output) { return 2 * bits_of(grad_output) - 1; };
  bool all_pass = true;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    bool passes = true;
    SortKey<T> minimum = kEmptyKey<T>;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const T distance = pairs.distances[h][e];
      pairs.weights[h][e] = weight_of<kSquared>(pairs.grad_outputs[h][e], distance);
      passes &= (kSquared ? distance : distance * distance) - guard.of_x[h] > guard.share * pairs.y_stats[e].norm;
      passes &= magnitude(pairs.weights[h][e]) <= guard.kLargestWeight;
      minimum = min(minimum, key(pairs.grad_outputs[h][e]));
    }
    all_pass &= (passes & (minimum >= key(guard.kSafeGradOutput))) | !guard.has_row[h];
  }
  return all_pass;
}

// Zeroes the weights in row h that fail the guard. Returns a bit for each of those columns whose term may be nonzero.
template <class T, int kOwn>
__device__ __forceinline__ unsigned flag_pairs(Pairs<T, kOwn>& pairs, const Guard<T>& guard, int h, bool squared) {
  unsigned columns = 0;
#pragma unroll
  for (int e = 0; e < kOwn; ++e) {
    const T distance = pairs.distances[h][e], size = magnitude(pairs.weights[h][e]);
    const T bound = guard.share * pairs.y_stats[e].norm + guard.of_x[h];
    const bool passes_guard = ((squared ? distance : distance * distance) > bound) & (size <= guard.kLargestWeight) &
                              (size >= RealTraits<T>::kMinNormal);
    // A squared distance of 0 may have underflowed, unless both rows are the centre.
    const bool has_term = (pairs.grad_outputs[h][e] != 0) & ((squared ? bound : distance) != 0);
    if (has_term & !passes_guard) columns |= 1u << 4 * e;
    pairs.weights[h][e] = passes_guard ? pairs.weights[h][e] : T(0);
  }
  return guard.has_row[h] * columns << own_column(0);
}

// Adds the weights to their row sums, and then multiplies each by the scale (`unit`) of its packed row of y.
template <class T, int kOwn, class Sum>
__device__ __forceinline__ void sum_and_scale(Pairs<T, kOwn>& pairs, Sum (&weight_sums)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    T sum = pairs.weights[h][0];
#pragma unroll
    for (int e = 1; e < kOwn; ++e) sum += pairs.weights[h][e];
    weight_sums[h] += sum;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) pairs.weights[h][e] *= pairs.y_stats[e].unit;
  }
}

}  // namespace cdist::cuda

#endif
