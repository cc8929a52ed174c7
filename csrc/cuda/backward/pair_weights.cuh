// The weights of one step of gradient_gemm, and the guard that decides which pairs may go through the GEMM.
#pragma once

#include "core/search.h"
#include "cuda/backward/pair_reader.cuh"
#include "cuda/mainloop/operands.cuh"

namespace cdist::cuda {

template <class T>
struct WeightRange {
  static constexpr T kLargest = sizeof(T) == 4 ? 0x1p80 : 0x1p500;
  // A grad_output above the first of these, at a distance below the second, gives a weight that is a normal number.
  static constexpr T kSafeGradOutput = sizeof(T) == 4 ? 0x1p-70 : 0x1p-600;
  static constexpr T kSafeDistance = sizeof(T) == 4 ? 0x1p50 : 0x1p400;
};

// What a pair's distance must exceed, given the squared length of its centred row of y. It is NaN if that row could not
// be packed. A row that equals its pivot causes no cancellation, so any squared distance to it passes, even 0.
template <class T>
__device__ __forceinline__ T min_distance(T norm, T guard, bool squared) {
  if (squared) return norm == 0 ? T(-1) : guard * norm;
  return root(guard * norm) + RealTraits<T>::kMinNormal;
}

template <bool kSquared, class T>
__device__ __forceinline__ T weight_of(T grad_output, T distance) {
  return kSquared ? 2 * grad_output : fast_divide(grad_output, distance);
}

// The weight of a pair, or 0 if it fails the guard.
template <class T>
__device__ __forceinline__ T guarded_weight(T grad_output, T distance, T min_distance, bool squared) {
  const T weight = squared ? weight_of<true>(grad_output, distance) : weight_of<false>(grad_output, distance);
  const bool is_in_range =
      (magnitude(weight) <= WeightRange<T>::kLargest) & (magnitude(weight) >= RealTraits<T>::kMinNormal);
  return is_in_range & (distance > min_distance) ? weight : T(0);
}

// What gradient_gemm needs to know of a row of y. It follows each packed tile.
template <class T>
struct alignas(2 * sizeof(T)) ColumnStats {
  T min_distance, unit;
};

// One thread's pairs in one step.
template <class T, int kOwn>
struct Pairs {
  OwnPairs<T, kOwn> grad_outputs, distances, weights;
  ColumnStats<T> columns[kOwn];
};

// Computes the weights, with 0 for the pairs that are too close, and sets bit e of flagged[h] for those. The results
// count only if it returns true, which says that every weight is 0 or in range. Comparisons and selections have half
// the throughput of arithmetic, so it uses sums and products in their place.
template <bool kSquared, class T, int kOwn>
__device__ __forceinline__ bool try_weights(Pairs<T, kOwn>& pairs, const bool (&has_row)[2], unsigned (&flagged)[2]) {
  using Range = WeightRange<T>;
  // This key orders values by magnitude, except that 0 comes last.
  const auto key = [](T grad_output) { return 2 * bits_of(grad_output) - 1; };
  bool are_in_range = true;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    T weights_bound = 0, distances_bound = 0;
    float flags = 0x1p23f + ((1 << kOwn) - 1);  // its low bits are those of an integer
    SortKey<T> min_key = kEmptyKey<T>;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const T distance = pairs.distances[h][e], weight = weight_of<kSquared>(pairs.grad_outputs[h][e], distance);
      const float is_far = one_if_greater(distance, pairs.columns[e].min_distance);
      pairs.weights[h][e] = sizeof(T) == 4 ? weight * is_far : is_far != 0 ? weight : T(0);
      flags -= is_far * (1 << e);
      weights_bound += magnitude(weight);
      if (!kSquared) distances_bound += distance;
      min_key = min(min_key, key(pairs.grad_outputs[h][e]));
    }
    flagged[h] = bits_of(flags) % (1 << kOwn);
    are_in_range &= !has_row[h] | ((weights_bound <= Range::kLargest) & (min_key >= key(Range::kSafeGradOutput)) &
                                   (distances_bound < Range::kSafeDistance));
  }
  return are_in_range;
}

// The same for any weights. It flags only the pairs whose term may be nonzero.
template <class T, int kOwn>
__device__ __forceinline__ void compute_weights(Pairs<T, kOwn>& pairs, bool squared, unsigned (&flagged)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    flagged[h] = 0;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const T grad_output = pairs.grad_outputs[h][e], distance = pairs.distances[h][e];
      pairs.weights[h][e] = guarded_weight(grad_output, distance, pairs.columns[e].min_distance, squared);
      // A squared distance of 0 may have underflowed.
      if ((pairs.weights[h][e] == 0) & (grad_output != 0) & (squared | (distance != 0))) flagged[h] |= 1u << e;
    }
  }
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
    for (int e = 0; e < kOwn; ++e) pairs.weights[h][e] *= pairs.columns[e].unit;
  }
}

}  // namespace cdist::cuda
