// The row sums of one tile of kGemmTile columns, which row_sums_gemm writes and recompute_row_sums adds up.
#pragma once

#include "cuda/arch/launch.cuh"
#include "cuda/epilogue/profiles.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {

// [batch][column tile][channel][row] in the workspace. Indices count from the origin of the launch's box.
template <class T>
struct TileSums {
  T* data;
  int64_t tiles, rows;
  int channels;

  TileSums(const Job& job, const plan::RowSumsGemm& config)
      : data(config.tile_sums.in<T>(job.workspace)),
        tiles(ceil_div(job.launch.size.cols, plan::kGemmTile)),
        rows(config.x.slots),
        channels(config.channels) {}

  // The channels of a row are `rows` apart.
  __device__ __forceinline__ T* of(int64_t tile, int64_t row) const {
    return data + (blockIdx.z * tiles + tile) * channels * rows + row;
  }
};

// Turns squared distances, whose differences were weighed if the profile asks for that, into the values of a kernel or
// the exponents of logsumexp.
template <class T, int kRows, int kCols, class Bias>
__device__ __forceinline__ void make_terms(const ProfileConstants<T>& profile, T (&q)[kRows][kCols], Bias bias) {
  using Math = ScalarMath<T>;
  if (profile.is_exponential()) {
    for_each_pair<kRows, kCols>([&](int r, int c) { q[r][c] = profile.template exponent<Math>(q[r][c], bias(c)); });
  } else if (profile.form == ProfileConstants<T>::Form::gaussian) {
    for_each_pair<kRows, kCols>([&](int r, int c) { q[r][c] = profile.template gaussian<Math>(q[r][c]); });
  } else {
    for_each_pair<kRows, kCols>([&](int r, int c) { q[r][c] = profile.template matern<Math>(q[r][c]); });
  }
}

// The result of make_terms that adds nothing.
template <class T>
__device__ __forceinline__ T no_term(const ProfileConstants<T>& profile) {
  return profile.is_exponential() ? -RealTraits<T>::kInfinity : T(0);
}

// Sums the results of make_terms by row, over kLanes adjacent lanes, and calls store(channel, sums) in all of them.
// Error: kCols + log2(kLanes) roundings of the terms' sizes.
template <int kLanes, class T, int kRows, int kCols, class Value, class Store>
__device__ __forceinline__ void sum_terms(const ProfileConstants<T>& profile, const T (&terms)[kRows][kCols],
                                          int channels, Value value, Store store) {
  const auto add_lanes_and_store = [&](int channel, T(&sums)[kRows]) {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (T& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    store(channel, sums);
  };
  if (profile.is_exponential()) {
    T references[kRows], sums[kRows] = {};
#pragma unroll
    for (T& reference : references) reference = -RealTraits<T>::kMax;
    for_each_pair<kRows, kCols>([&](int r, int c) { references[r] = fmax(references[r], terms[r][c]); });
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (T& reference : references) reference = fmax(reference, __shfl_xor_sync(kAllLanes, reference, distance));
    }
    store(0, references);
    for_each_pair<kRows, kCols>(
        [&](int r, int c) { sums[r] += natural_exp<ScalarMath<T>>(terms[r][c] - references[r]); });
    return add_lanes_and_store(1, sums);
  }
#pragma unroll 1
  for (int e = 0; e < channels; ++e) {
    T sums[kRows] = {};
    for_each_pair<kRows, kCols>([&](int r, int c) { sums[r] = fma(terms[r][c], value(c, e), sums[r]); });
    add_lanes_and_store(e, sums);
  }
}

}  // namespace cdist::cuda
