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

template <bool kSquared, class T>
__device__ __forceinline__ T weight_of(T grad_output, T distance) {
  return kSquared ? 2 * grad_output : fast_divide(grad_output, distance);
}

// The weight of a pair, or 0 if it fails the guard.
template <class T>
__device__ __forceinline__ T guarded(T weight, T distance, T min_distance) {
  const bool is_in_range =
      (magnitude(weight) <= WeightRange<T>::kLargest) & (magnitude(weight) >= RealTraits<T>::kMinNormal);
  return is_in_range & (distance > min_distance) ? weight : T(0);
}

// One thread's pairs in one step.
template <class T, int kOwn>
struct Pairs {
  OwnPairs<T, kOwn> grad_outputs, distances, weights;
  ColumnStats<T> columns[kOwn];
};

// What is certain about all of a thread's pairs in one step.
struct Verdict {
  bool are_in_range;  // every weight is 0 or in range
  bool are_far;       // every distance exceeds its min_distance
};

// Computes every weight as if its pair passed the guard. Comparisons have half the throughput of arithmetic, so sums
// stand in for maxima.
template <bool kSquared, class T, int kOwn>
__device__ __forceinline__ Verdict try_weights(Pairs<T, kOwn>& pairs, const bool (&has_row)[2]) {
  using Range = WeightRange<T>;
  // This key orders values by magnitude, except that 0 comes last.
  const auto key = [](T grad_output) { return 2 * bits_of(grad_output) - 1; };
  Verdict verdict{true, true};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    T weights_bound = 0, distances_bound = 0;
    SortKey<T> min_key = kEmptyKey<T>;
    bool are_far = true;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const T distance = pairs.distances[h][e];
      const T size = magnitude(pairs.weights[h][e] = weight_of<kSquared>(pairs.grad_outputs[h][e], distance));
      are_far &= distance > pairs.columns[e].min_distance;
      weights_bound = e == 0 ? size : weights_bound + size;
      if (!kSquared) distances_bound = e == 0 ? distance : distances_bound + distance;
      min_key = min(min_key, key(pairs.grad_outputs[h][e]));
    }
    verdict.are_far &= are_far | !has_row[h];
    verdict.are_in_range &=
        !has_row[h] | ((weights_bound <= Range::kLargest) & (min_key >= key(Range::kSafeGradOutput)) &
                       (distances_bound < Range::kSafeDistance));
  }
  return verdict;
}

// Zeroes the weights of the pairs that are too close, and sets bit e of flagged[h] for those. The weights are in range.
template <class T, int kOwn>
__device__ __forceinline__ void flag_close_pairs(Pairs<T, kOwn>& pairs, unsigned (&flagged)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float flags = 0x1p23f + ((1 << kOwn) - 1);  // its low bits are those of an integer
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const float is_far = one_if_greater(pairs.distances[h][e], pairs.columns[e].min_distance);
      T& weight = pairs.weights[h][e];
      weight = sizeof(T) == 4 ? weight * is_far : is_far != 0 ? weight : T(0);
      flags -= is_far * (1 << e);
    }
    flagged[h] = bits_of(flags) % (1 << kOwn);
  }
}

// The same for weights of any size. It flags only the pairs whose term may be nonzero.
template <class T, int kOwn>
__device__ __forceinline__ void flag_any_pairs(Pairs<T, kOwn>& pairs, bool squared, unsigned (&flagged)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const T grad_output = pairs.grad_outputs[h][e], distance = pairs.distances[h][e];
      pairs.weights[h][e] = guarded(pairs.weights[h][e], distance, pairs.columns[e].min_distance);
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
