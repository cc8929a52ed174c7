// The group bounds of a search, computed with the direct mainloop: bound[i][g] = min distance from row i to group g.
//
// A block owns one tile's rows and loops over a few groups of columns, each a whole number of tiles. Only the smallest
// sum of a group is finalized.
#include <climits>

#include "core/search.h"
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/tiles.cuh"
#include "cuda/search/group_bounds.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// Computes the sums of consecutive tiles, and loads the next tile meanwhile. y.end counts the remaining columns.
template <class Tile, class Metric, class Y, class T = typename Tile::T>
struct TileStream {
  TileRows<T> x;
  TileRows<Y> y;
  int features;
  typename Tile::Stage* stages;
  int current = 0;

  __device__ __forceinline__ void start() {
    stage_tile<Tile>(stages[0], x, y, 0, features);
    // If the features fit in one step, x is loaded once and stays in both stages.
    if (features <= Tile::kStep) stage_rows<Tile::kThreads, Tile::kRows>(stages[1].x, x, 0, features);
  }

  template <class Accumulate>
  __device__ __forceinline__ void next(typename Tile::Sums& sums, Accumulate accumulate) {
    const TileRows<Y> following{y.first + Tile::kCols * y.stride, y.stride, 0, y.end - Tile::kCols, y.dtype,
                                y.from(Tile::kCols).scalings};
    pipelined_mainloop<Tile, Metric::kRun, Metric::kMainloopUnroll>(
        x, y, features, stages, current, sums, accumulate, [&](auto& into) {
          if (features > Tile::kStep && following.end > 0)
            stage_rows<Tile::kThreads, Tile::kRows>(into.x, x, 0, features);
          stage_rows<Tile::kThreads, Tile::kCols>(into.y, following, 0, features);
        });
    y = following;
  }
};

// TileStream for very few features, where overhead would outweigh the arithmetic. One stage holds several tiles of y.
template <class Tile, int kFeatures, class Y, class T = typename Tile::T>
struct LowDimTileStream {
  static constexpr int kTiles = Tile::kStep / plan::kMaxFixedFeatures, kAtOnce = Tile::kThreads / Tile::kCols;

  TileRows<T> x;
  TileRows<Y> y;
  int features;
  typename Tile::Stage* stages;
  int tile = 0;

  __device__ __forceinline__ void start() {
    stage_rows<Tile::kThreads, Tile::kRows>(stages[0].x, x, 0, kFeatures);
    y.first += threadIdx.x * y.stride;
    stage(stages[0], y.end);
  }

  template <class Accumulate>
  __device__ __forceinline__ void next(typename Tile::Sums& sums, Accumulate accumulate) {
    const int current = tile / kTiles % 2;
    if (tile % kTiles == 0) {
      wait_for_copies();
      __syncthreads();
      stage(stages[current ^ 1], y.end - kTiles * Tile::kCols);
    }
    memset(sums, 0, sizeof(sums));
#pragma unroll
    for (int k = 0; k < kFeatures; ++k)
      advance<Tile>(sums, stages[0].x[k], stages[current].y[tile % kTiles * kFeatures + k], accumulate);
    ++tile;
    y.end -= Tile::kCols;
  }

  // A thread copies whole rows.
  __device__ __forceinline__ void stage(typename Tile::Stage& into, int cols) {
#pragma unroll
    for (int first = 0; first < kTiles; first += kAtOnce, y.first += Tile::kThreads * y.stride) {
      if (first * Tile::kCols + int(threadIdx.x) >= cols) continue;
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) {
        T* line = into.y[(first + threadIdx.x / Tile::kCols) * kFeatures + k];
        if constexpr (std::is_same_v<Y, T>) {
          copy_async(shared_address(line + threadIdx.x % Tile::kCols), y.first + k);
        } else {
          line[threadIdx.x % Tile::kCols] = widened(__ldg(y.first + k), y.dtype);
        }
      }
    }
  }
};

template <class Tile, class R>
__device__ __forceinline__ void update_minima(R (&minimum)[Tile::kThreadRows], typename Tile::Sums& sums, int cols) {
  if (cols < Tile::kCols) {
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; ++c) {
#pragma unroll
      for (auto& row : sums) row[c] = Tile::col(c) < cols ? row[c] : from_bits(~R{});
    }
  }
#pragma unroll
  for (int r = 0; r < Tile::kThreadRows; ++r) {
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; c += 2) {
      if constexpr (sizeof(R) == 4) {
        minimum[r] = __vimin3_u32(minimum[r], bits_of(sums[r][c]), bits_of(sums[r][c + 1]));
      } else {
        minimum[r] = min(minimum[r], min(bits_of(sums[r][c]), bits_of(sums[r][c + 1])));
      }
    }
  }
}

// Reduces the minima across the threads that share rows. Each shuffle halves the number of rows that a thread holds,
// until minimum[0] is the minimum of one row. Adjacent threads end up with the same row or adjacent rows.
template <class Tile, class R>
__device__ __forceinline__ void reduce_across_threads(R (&minimum)[Tile::kThreadRows]) {
#pragma unroll
  for (int distance = Tile::kColThreads / 2; distance > 0; distance /= 2) {
    const int half = Tile::kThreadRows * distance / Tile::kColThreads;
    const bool upper = threadIdx.x & distance;
    if (half == 0) minimum[0] = min(minimum[0], __shfl_xor_sync(kAllLanes, minimum[0], distance));
#pragma unroll
    for (int r = 0; r < Tile::kThreadRows / 2; ++r) {
      if (r >= half) continue;
      const R kept = upper ? minimum[r + half] : minimum[r], given = upper ? minimum[r] : minimum[r + half];
      minimum[r] = min(kept, __shfl_xor_sync(kAllLanes, given, distance));
    }
  }
}

// kFeatures is the number of features, or 0 if that is known only at run time.
template <class Metric, int kShape, int kFeatures, class Y = typename Metric::Real>
__global__ void __launch_bounds__(plan::tile_shape(kShape).threads(), plan::tile_shape(kShape).blocks_per_sm)
    group_min_tiles(const __grid_constant__ Search search, const Launch launch, const OutputView bounds,
                    const Metric metric, int block_cols, int group, const TileFlags flags) {
  using T = typename Metric::Real;
  using Whole = Tile<T, kShape>;
  __shared__ typename Whole::Stage stages[2];

  const Problem& problem = search.problem;
  const int64_t batch = launch.origin.batches + blockIdx.z, top = int64_t{blockIdx.y} * Whole::kRows,
                left = int64_t{blockIdx.x} * block_cols;
  const int64_t first_row = launch.origin.rows + top, first_col = launch.origin.cols + left;
  if (flags.data && !flags.at(batch, first_row, 0)) return;
  const int64_t rows =
      search.problem.x.segments.real_rows(batch, first_row, min<int64_t>(launch.size.rows - top, Whole::kRows));
  const int64_t cols =
      search.problem.y.segments.real_rows(batch, first_col, min<int64_t>(launch.size.cols - left, block_cols));
  if (rows <= 0 || cols <= 0) return;

  const BatchOffsets at = problem.batch.offsets(batch);
  std::conditional_t<kFeatures == 0, TileStream<Whole, Metric, Y>, LowDimTileStream<Whole, kFeatures, Y>> tiles{
      {row_of<T>(problem.x, at.x, first_row), problem.x.row_stride, 0, int(rows)},
      {row_of<Y>(problem.y, at.y, first_col), problem.y.row_stride, 0, int(cols), problem.y.dtype,
       problem.y_scaling(at, first_col)},
      int(problem.features),
      stages};
  tiles.start();

  // reduce_across_threads leaves each row's minimum with several adjacent threads.
  constexpr int kSharers = Whole::kColThreads / Whole::kThreadRows;
  const int row = Whole::row(threadIdx.x % Whole::kColThreads / kSharers);
  const bool writes = row < rows && threadIdx.x % kSharers == 0;
  T* group_bound = opaque(static_cast<T*>(bounds.matrix.data) + bounds.base(0, batch) +
                          (first_row + row) * bounds.matrix.row_stride + blockIdx.x * (block_cols / group));
#pragma unroll 1
  for (; tiles.y.end > 0; ++group_bound) {
    SortKey<T> minimum[Whole::kThreadRows];
#pragma unroll
    for (SortKey<T>& key : minimum) key = kEmptyKey<T>;
#pragma unroll 1
    for (int passed = 0; passed < group && tiles.y.end > 0; passed += Whole::kCols) {
      typename Whole::Sums sums;
      tiles.next(sums, [&](T sum, T a, T b, int, int) { return metric.accumulate(sum, a, b); });
      if constexpr (Metric::kHasSignedSums) finalize_all(metric, sums);
      update_minima<Whole>(minimum, sums, tiles.y.end + Whole::kCols);
    }
    reduce_across_threads<Whole>(minimum);
    if (writes) __stcg(group_bound, group_bound_of(metric, from_bits(minimum[0])));
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GroupMinTiles&) {
  with_metric(job.problem(), [&](auto metric) {
    using Metric = decltype(metric);
    // Static, because MSVC does not take a captured constant as a template argument.
    static constexpr int kShape = plan::largest_tile_shape(Metric::kHasLargeTile);
    auto kernel = group_min_tiles<Metric, kShape, 0>;
    const Points& y = job.problem().y;
    if constexpr (!Metric::kIsDouble) {
      if (y.is_half()) kernel = group_min_tiles<Metric, kShape, 0, HalfBits>;
    }
    if constexpr (kShape == 0) {
      with_index<plan::kMaxFixedFeatures + 1>(int(min<int64_t>(job.problem().features, INT_MAX)), [&](auto features) {
        constexpr int kFeatures = decltype(features)::value;
        if constexpr (kFeatures >= plan::kMinFixedFeatures) {
          if (!y.is_half()) {
            kernel = group_min_tiles<Metric, kShape, kFeatures>;
          } else if constexpr (Metric::kIsEuclidean) {
            kernel = group_min_tiles<Metric, kShape, kFeatures, HalfBits>;
          }
        }
      });
    }
    if constexpr (!Metric::kIsDouble && Metric::kIsEuclidean) {
      if (y.scalings) kernel = group_min_tiles<Metric, kShape, 0, ScaledHalfBits>;
    }
    start(kernel, job, 0, job.search(), job.launch, job.output(), metric, int(job.pass.tile.cols),
          job.pass.selection->group, job.flags());
  });
}

}  // namespace cdist::cuda
