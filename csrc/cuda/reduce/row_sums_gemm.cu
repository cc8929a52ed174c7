// The row sums of a kernel times the values, or the two channels of logsumexp, from the squared distances of
// guarded_tile.cuh. The pairs that fail the guard are left out, and flagged for recompute_row_sums.
//
// A block owns a 128 x 128 tile and writes its TileSums. A quad of lanes owns two rows.
// Error: 34 roundings of the terms' sizes, beyond the error of the distances.
#include "cuda/mainloop/guarded_tile.cuh"
#include "cuda/reduce/tile_sums.cuh"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800
// Where the value of column c of lane t of a quad is staged, so that the quad reads adjacent vectors. Column c is that
// of bit c of the lane's flags.
__device__ __forceinline__ int staged_place(int t, int c) { return c / 4 * 16 + t * 4 + c % 4; }
#endif

template <Format kFormat, int kBlocksPerSm, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, kBlocksPerSm)
    row_sums_gemm(const __grid_constant__ PairTerms terms, const Launch launch, const TileSums<T> tile_sums,
                  const Operands<T> operands, const FlaggedPairs flagged_pairs, const GuardThresholds<T> guards,
                  int stages) {
#if __CUDA_ARCH__ >= 800
  constexpr int kCols = kWarpSums / 2;
  extern __shared__ __align__(plan::kPackedTileAlignment) char shared[];
  __shared__ TileColumns<T> columns;
  __shared__ ProfileConstants<T> shared_profile;  // the mainloop has no registers to spare
  // The biases, or the values as [channel][place].
  T* const staged = reinterpret_cast<T*>(shared + stages * plan::kDistanceStageBytes);

  const GemmTile tile;
  const int64_t batch = launch.origin.batches + blockIdx.z;
  const int cols = int(min<int64_t>(launch.size.cols - tile.left, kGemmTile));
  if (threadIdx.x == plan::kGemmThreads - 1) shared_profile = ProfileConstants<T>(terms, batch, false);
  const auto stage_column = [&](RowStats<T>& stats) {
    const bool is_bias = terms.profile == Profile::exponential;
    const cdist::Operand& source = is_bias ? terms.other.offsets : terms.other.values;
    const T* const row = terms.start<T>(source, batch) +
                         (launch.origin.cols + tile.left + min(int(threadIdx.x), cols - 1)) * source.row_stride;
#pragma unroll 4
    for (int e = 0; e < int(terms.values); ++e) {
      // An infinite value would turn a term that is left out into NaN, so all its pairs are made to fail the guard.
      const T value = __ldg(row + e);
      const bool is_usable = is_bias || is_finite(value);
      if (!is_usable) stats.norm = RealTraits<T>::kNan;
      staged[e * kGemmTile + staged_place(threadIdx.x % 8 / 2, threadIdx.x / 8 * 2 + threadIdx.x % 2)] =
          is_usable ? value : T(0);
    }
  };
  GuardedTile<T> pairs;
  pairs.template multiply<kFormat, kBlocksPerSm>(tile, operands, terms.features, shared, stages, columns, stage_column);

  T q[2][kCols];
  uint32_t flagged[2] = {};
  pairs.take_squares(columns, guards, flagged,
                     [&](int e, T square) { q[e / 2 % 2][FlaggedPairs::bit_of_sum(e)] = square; });
  const int64_t top = tile.top + threadIdx.x / kWarp * kWarpRows;
  const int own_cols = cols / 8 * 2 + min(max(cols % 8 - sum_col(0), 0), 2);
  const uint32_t padding = own_cols == kCols ? 0 : ~0u << own_cols;
#pragma unroll
  for (int h = 0; h < 2; ++h) flagged[h] &= top + sum_row(2 * h) < launch.size.rows ? ~padding : 0;
  store_flags(flagged_pairs, flagged_pairs.index(top / kWarpRows, tile.left / kGemmTile), flagged);

  const ProfileConstants<T> profile = shared_profile;
  if (profile.weighs_differences) {
    for_each_pair<2, kCols>(
        [&](int h, int c) { q[h][c] = q[h][c] * profile.inverse_lengthscale * profile.inverse_lengthscale; });
  }
  const auto value_of = [&](int c, int e) {
    constexpr int kWidth = kVectorWidth<T>;
    T vector[kWidth];  // the compiler loads each one once
    load_vector<kWidth>(vector, staged + e * kGemmTile + staged_place(threadIdx.x % 4, c - c % kWidth));
    return vector[c % kWidth];
  };
  make_terms(profile, q, [&](int c) { return value_of(c, 0); });
  if (flagged[0] | flagged[1] | padding) {
    for_each_pair<2, kCols>([&](int h, int c) {
      if ((flagged[h] | padding) >> c & 1) q[h][c] = no_term(profile);
    });
  }
  const bool is_odd = threadIdx.x % 2;
  T* const out = tile_sums.of(tile.left / kGemmTile, top + sum_row(2 * is_odd));
  sum_terms<4>(profile, q, tile_sums.channels, value_of, [&](int channel, const T(&sums)[2]) {
    if (threadIdx.x % 4 < 2) out[channel * tile_sums.rows] = is_odd ? sums[1] : sums[0];
  });
#endif
}

template <Format kFormat, int kBlocksPerSm, class T = RealOf<kFormat>>
void start_tiles(const Job& job, const plan::RowSumsGemm& config) {
  start(row_sums_gemm<kFormat, kBlocksPerSm, T>, job, job.pass.shared_bytes, std::get<RowSums>(job.plan.job).terms,
        job.launch, TileSums<T>(job, config), operands_of<T>(job), FlaggedPairs(job, config),
        GuardThresholds<T>(config), config.stages);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::RowSumsGemm& config) {
  if (config.format == Format::fp64) return start_tiles<Format::fp64, 1>(job, config);
  job.pass.blocks_per_sm == 2 ? start_tiles<Format::fp16x3, 2>(job, config)
                              : start_tiles<Format::fp16x3, 1>(job, config);
}

}  // namespace cdist::cuda
