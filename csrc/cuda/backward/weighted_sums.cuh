// gradient_gemm's tensor-core accumulators, which sum weights times packed rows of y.
#pragma once

#include "cuda/arch/tensor_cores.cuh"
#include "cuda/backward/pair_reader.cuh"
#include "cuda/mainloop/operands.cuh"
#include "cuda/mainloop/sums.cuh"

#if __CUDA_ARCH__ >= 800

namespace cdist::cuda {

// The exponent of the scale that brings a row's largest weight in this step just under float16's maximum.
__device__ __forceinline__ int unit_exponent(const float (&weights)[8]) {
  float largest = 0x1p-112f;
#pragma unroll
  for (const float weight : weights) largest = fmaxf(largest, fabsf(weight));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  return (__float_as_int(largest) >> 23) - 127 - 14;
}

// Scales row h's weights, splits them into float16 halves, and stores them in the MMA's A fragments.
__device__ __forceinline__ void pack(uint32_t (&high)[2][4], uint32_t (&low)[2][4], const float (&weights)[8], int h,
                                     int exponent) {
  const float scale = power_of_two(-exponent, 0.0f);
#pragma unroll
  for (int e = 0; e < 8; e += 2) {
    const float2 pair{weights[e] * scale, weights[e + 1] * scale};
    const __half2 leading = __float22half2_rn(pair);
    const __half2 rest = __floats2half2_rn(pair.x - __low2float(leading), pair.y - __high2float(leading));
    memcpy(&high[e / 4][e % 4 + h], &leading, sizeof(leading));
    memcpy(&low[e / 4][e % 4 + h], &rest, sizeof(rest));
  }
}

// One specialization for each format. take() converts a step's weights. add() issues the MMAs of the first
// `subtiles` subtiles, and calls `meanwhile` while the tensor cores work.
template <Format kFormat, int kSubtiles>
struct WeightedSums;

// Each step has its own scale, and its result is added outside the tensor cores, which would truncate.
template <int kSubtiles>
struct WeightedSums<Format::fp16x3, kSubtiles> {
  static constexpr int kStepsInRun = 16;
  float sums[kSubtiles][kSubtileSums] = {}, units[2];
  uint32_t high[2][4], low[2][4];

  __device__ __forceinline__ void take(const OwnPairs<float, 8>& weights) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int exponent = unit_exponent(weights[h]);
      units[h] = power_of_two(exponent, 0.0f);
      pack(high, low, weights[h], h, exponent);
    }
  }
  template <class Work>
  __device__ __forceinline__ void add(uint32_t packed_tile, int subtiles, Work meanwhile) {
    if constexpr (kSubtiles == 1) {
      add_subtiles<0, 1>(packed_tile, meanwhile);
    } else {
      subtiles > 1 ? add_subtiles<0, 2>(packed_tile, meanwhile) : add_subtiles<0, 1>(packed_tile, meanwhile);
      if (subtiles == 3) add_subtiles<2, 1>(packed_tile, [] {});
      if (subtiles == 4) add_subtiles<2, 2>(packed_tile, [] {});
    }
  }
  __device__ __forceinline__ void finalize() {}

  // The second subtile's MMAs run while the first's result is added. A branch between MMAs would serialize them.
  template <int kFirst, int kCount, class Work>
  __device__ __forceinline__ void add_subtiles(uint32_t packed_tile, Work meanwhile) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
    // Synchronous MMAs cannot overlap, so two at once would only take registers.
    if constexpr (kCount == 2) {
      add_subtiles<kFirst, 1>(packed_tile, meanwhile);
      return add_subtiles<kFirst + 1, 1>(packed_tile, [] {});
    }
#endif
    float first[kSubtileSums];
    [[maybe_unused]] float second[kSubtileSums];
    const auto add_step = [&](float (&to)[kSubtileSums], const float (&step)[kSubtileSums]) {
#pragma unroll
      for (int e = 0; e < kSubtileSums; ++e) to[e] += step[e] * units[e / 2 % 2];
    };
    commit_fp16x3_mma(first, high, low, packed_tile + kFirst * plan::kSubtileBytes);
    if constexpr (kCount == 2) commit_fp16x3_mma(second, high, low, packed_tile + (kFirst + 1) * plan::kSubtileBytes);
    meanwhile();
    wait_mma<kCount - 1>(first);
    add_step(sums[kFirst], first);
    if constexpr (kCount == 2) {
      wait_mma(second);
      add_step(sums[kFirst + 1], second);
    }
  }
};

// The sums stay in the MMA accumulators, scaled for the row's largest weight so far.
template <int kSubtiles>
struct WeightedSums<Format::fp16, kSubtiles> {
  static constexpr int kStepsInRun = 0;
  float sums[kSubtiles][kSubtileSums] = {};
  int exponents[2] = {-126, -126};
  uint32_t high[2][4];

  __device__ __forceinline__ void rescale(int h, float factor) {
#pragma unroll
    for (int e = 0; e < kSubtiles * kSubtileSums; ++e) {
      if (e / 2 % 2 == h) sums[e / kSubtileSums][e % kSubtileSums] *= factor;
    }
  }
  __device__ __forceinline__ void take(const OwnPairs<float, 8>& weights) {
    uint32_t unused[2][4];
    int changes[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int exponent = max(unit_exponent(weights[h]), exponents[h]);
      changes[h] = exponents[h] - exponent;
      exponents[h] = exponent;
      pack(high, unused, weights[h], h, exponent);
    }
    if (__any_sync(kAllLanes, changes[0] | changes[1])) {
#pragma unroll
      for (int h = 0; h < 2; ++h) rescale(h, power_of_two(max(changes[h], -126), 0.0f));
    }
  }
  template <class Work>
  __device__ __forceinline__ void add(uint32_t packed_tile, int subtiles, Work meanwhile) {
    // Each MMA takes two subtiles.
    auto& pairs = reinterpret_cast<float (&)[2][kWarpSums]>(sums);
    const auto add_pairs = [&](auto&... own) {
      begin_mma(own...);
#pragma unroll
      for (int quarter = 0; quarter < 2 * int(sizeof...(own)); ++quarter)
        multiply(pairs[quarter / 2], high[quarter % 2], packed_tile, quarter);
      commit_mma();
      meanwhile();
      wait_mma(own...);
    };
    subtiles > 2 ? add_pairs(pairs[0], pairs[1]) : add_pairs(pairs[0]);
  }
  __device__ __forceinline__ void finalize() {
#pragma unroll
    for (int h = 0; h < 2; ++h) rescale(h, power_of_two(exponents[h], 0.0f));
  }
};

template <int kSubtiles>
struct WeightedSums<Format::fp64, kSubtiles> {
  static constexpr int kStepsInRun = 0;
  double sums[kSubtiles][kSubtileSums] = {}, rows[2][4];

  __device__ __forceinline__ void take(const OwnPairs<double, 4>& weights) { memcpy(rows, weights, sizeof(rows)); }
  template <class Work>
  __device__ __forceinline__ void add(uint32_t packed_tile, int subtiles, Work meanwhile) {
    meanwhile();
#pragma unroll
    for (int s = 0; s < kSubtiles; ++s) {
      if (s > 0 && s >= subtiles) break;
#pragma unroll
      for (int e = 0; e < 4; e += 2)
        multiply(sums[s], {rows[0][e], rows[0][e + 1]}, {rows[1][e], rows[1][e + 1]},
                 packed_tile + s * plan::kSubtileBytes, e / 2);
    }
  }
  __device__ __forceinline__ void finalize() {}
};

}  // namespace cdist::cuda

#endif
