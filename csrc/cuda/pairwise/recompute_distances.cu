// Computes the pairs that failed the guard of distance_gemm directly from the inputs.
//
// A block owns 16 rows by 4096 columns. It lists their flagged pairs row by row, and eight lanes take each pair. If
// there are too many, it flags the whole row of tiles for distance_tiles instead. So the way in which a pair is
// computed depends on its row and its coordinates, but not on its column, and equal rows of y give equal columns.
// Error: at most 22 roundings of the sum.
#include "cuda/mainloop/flagged_pairs.cuh"
#include "cuda/mainloop/row_pair.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kGemmTile;
using plan::kRecomputeCols;
using plan::kWarpRows;
constexpr int kThreads = plan::kFlatThreads, kLanes = plan::kRecomputeLanes, kListLength = 2048;
constexpr int kRowThreads = kThreads / kWarpRows, kOwnTiles = kRecomputeCols / kGemmTile / kRowThreads;
static_assert(kWarpRows * kRecomputeCols <= 1 << 16);

template <class T>
__device__ __forceinline__ T distance_of(const RowPair<T>& pair, const Euclidean<T>& metric) {
  const T sum = pair.template reduce<true>([&](T run, T a, T b) { return metric.accumulate(run, a, b); });
  const bool is_out_of_range = sum < metric.lowest || sum > metric.highest;
  if (!__any_sync(kAllLanes, is_out_of_range)) return metric.finalize(sum);
  const T largest = pair.template reduce<false>([](T run, T a, T b) { return Chebyshev<T>().accumulate(run, a, b); });
  if (!__any_sync(kAllLanes, is_out_of_range && largest != 0)) return metric.finalize(sum);
  const auto scale = metric.scale(largest);
  const T scaled =
      pair.template reduce<true>([&](T run, T a, T b) { return metric.scaled_accumulate(run, a, b, scale); });
  return is_out_of_range ? rescaled_distance(metric, largest, scaled) : metric.finalize(sum);
}

// Whether the row of tiles that holds this band has so many flagged pairs that distance_tiles is faster.
__device__ __forceinline__ bool is_crowded(const FlaggedPairs& flagged, int64_t band, const Launch& launch) {
  const int64_t first_band = band / plan::kGemmWarps * plan::kGemmWarps;
  const uint16_t* counts = flagged.counts + flagged.index(first_band, 0);
  int count = 0;
  for (int64_t e = threadIdx.x; e < plan::kGemmWarps * flagged.tiles; e += kThreads) count += counts[e];
  const int64_t pairs = min<int64_t>(launch.size.rows - first_band * kWarpRows, kGemmTile) * launch.size.cols;
  return block_scan<kThreads>(count).total > pairs / plan::kMaxRecomputedShare;
}

template <class T>
__global__ void __launch_bounds__(kThreads, plan::kRecomputeBlocksPerSm)
    recompute_distances(const __grid_constant__ Problem problem, const Launch launch, const OutputView output,
                        const FlaggedPairs flagged, const TileFlags flags, int max_pairs, bool halves) {
  __shared__ uint16_t list[kListLength];
  // Blocks that run together share their columns, which keeps those rows of y in the L2 cache.
  const int64_t band = blockIdx.x, left = int64_t{blockIdx.y} * kRecomputeCols;
  const int own_row = threadIdx.x / kRowThreads, own_tile = threadIdx.x % kRowThreads * kOwnTiles;
  uint32_t masks[kOwnTiles][FlaggedPairs::kRowWords] = {};
  int count = 0;
#pragma unroll
  for (int t = 0; t < kOwnTiles; ++t) {
    const int64_t tile = left / kGemmTile + own_tile + t, index = flagged.index(band, tile);
    if (tile < flagged.tiles && flagged.counts[index] > 0)
      load_vector<FlaggedPairs::kRowWords>(masks[t], flagged.row_masks(index, own_row));
#pragma unroll
    for (const uint32_t mask : masks[t]) count += __popc(mask);
  }
  if (!__syncthreads_or(count)) return;

  const int64_t batch = launch.origin.batches + blockIdx.z;
  const int64_t first_row = launch.origin.rows + band * kWarpRows, first_col = launch.origin.cols + left;
  const Scan scan = block_scan<kThreads>(count);
  if (scan.total > max_pairs || is_crowded(flagged, band, launch)) {
    if (threadIdx.x == 0) flags.at(batch, first_row, first_row) = true;
    return;
  }

  const Euclidean<T> metric(problem.metric);
  const BatchOffsets at = problem.batch.offsets(batch);
  const T *x = row_of<T>(problem.x, at.x, first_row), *y = row_of<T>(problem.y, at.y, first_col);
  const bool is_aligned = are_aligned(x, y, problem.x.row_stride, problem.y.row_stride, problem.features);
#pragma unroll 1
  for (int listed = 0; listed < scan.total; listed += kListLength) {
    __syncthreads();
    unsigned place = scan.before - listed;
#pragma unroll
    for (int w = 0; w < kOwnTiles * FlaggedPairs::kRowWords; ++w) {
      const int t = w / FlaggedPairs::kRowWords, word = w % FlaggedPairs::kRowWords;
      for (uint32_t mask = masks[t][word]; mask; mask &= mask - 1, ++place) {
        const int col = (own_tile + t) * kGemmTile + FlaggedPairs::column_of(word, __ffs(mask) - 1);
        if (place < kListLength) list[place] = own_row * kRecomputeCols + col;
      }
    }
    __syncthreads();

    const int length = min(scan.total - listed, +kListLength);
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * (kWarp / kLanes); first < length; first += kThreads / kLanes) {
      const int index = first + threadIdx.x % kWarp / kLanes, pair = list[min(index, length - 1)];
      const int row = pair / kRecomputeCols, col = pair % kRecomputeCols;
      T distance = distance_of<T>(
          {x + row * problem.x.row_stride, y + col * problem.y.row_stride, int(problem.features), is_aligned}, metric);
      if (halves) distance = cosine_distance(distance);
      if (index >= length || threadIdx.x % kLanes != 0 || !output.keeps(first_row + row, first_col + col)) continue;
      store(output.matrix, output.offset(0, batch, first_row + row, first_col + col), distance);
      if (problem.same_points && !output.matrix.condensed_rows)
        store(output.matrix, output.offset(0, batch, first_col + col, first_row + row), distance);
    }
  }
}

}  // namespace

void launch_recompute_distances(const Job& job) {
  const auto& config = std::get<plan::DistanceGemm>(job.pass.config);
  start(job.problem().real == Dtype::float64 ? recompute_distances<double> : recompute_distances<float>, job, 0,
        job.problem(), job.launch, job.output(), FlaggedPairs(job, config), job.flags(), config.max_recomputed,
        job.pass.halves);
}

}  // namespace cdist::cuda
