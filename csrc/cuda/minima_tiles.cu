// The keys of a search, by the tile loop of distance_tiles: key[i][g] = the least distance from row i to group g.
//
// A block owns a tile's rows and walks a few groups of columns, each a whole number of tiles. Only the least sum of a
// group is finished. Where that sum left the safe range, the key is just a bound from below.
#include "cuda/launchers.cuh"
#include "cuda/ranks.cuh"
#include "cuda/tile_sweep.cuh"
#include "norms.h"

namespace cdist::cuda {
namespace {

template <class Norm, class T>
__device__ __forceinline__ T key_of(const Norm& norm, T sum) {
  if constexpr (Norm::kRescales) {
    if (sum < norm.lowest) return 0;
    if (sum > norm.highest) return norm.finish(norm.highest / 2) * T(0.999);
  }
  return norm.finish(sum);
}

template <class Tile, class R>
__device__ __forceinline__ void lower(R (&least)[Tile::kThreadRows], typename Tile::Sums& sums, int cols) {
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
        least[r] = __vimin3_u32(least[r], bits_of(sums[r][c]), bits_of(sums[r][c + 1]));
      } else {
        least[r] = min(least[r], min(bits_of(sums[r][c]), bits_of(sums[r][c + 1])));
      }
    }
  }
}

// Takes the minima across the threads of a row. Each exchange halves the rows that a thread looks after, until
// least[0] is that of the thread's row whose number is returned.
template <class Tile, class R>
__device__ __forceinline__ int share_out(R (&least)[Tile::kThreadRows]) {
  int own = 0;
#pragma unroll
  for (int distance = Tile::kColThreads / 2; distance > 0; distance /= 2) {
    const int half = Tile::kThreadRows * distance / Tile::kColThreads;
    const bool upper = threadIdx.x & distance;
    if (half == 0) least[0] = min(least[0], __shfl_xor_sync(kAllLanes, least[0], distance));
#pragma unroll
    for (int r = 0; r < Tile::kThreadRows / 2; ++r) {
      if (r >= half) continue;
      const R kept = upper ? least[r + half] : least[r], given = upper ? least[r] : least[r + half];
      least[r] = min(kept, __shfl_xor_sync(kAllLanes, given, distance));
    }
    own += upper ? half : 0;
  }
  return own;
}

template <class Norm, int kVariant>
__global__ void __launch_bounds__(plan::tile_shape(kVariant).threads(), plan::tile_shape(kVariant).resident)
    minima_tiles(const __grid_constant__ Search search, const Launch launch, const Sink keys, const Norm norm,
                 int block_cols, int group, const TileFlags flags) {
  using T = typename Norm::Real;
  using Whole = Tile<T, kVariant>;
  __shared__ typename Whole::Stage stages[2];

  const Problem& problem = search.problem;
  const int64_t batch = launch.origin.batches + blockIdx.z, top = int64_t{blockIdx.y} * Whole::kRows,
                left = int64_t{blockIdx.x} * block_cols;
  const int64_t first_row = launch.origin.rows + top, first_col = launch.origin.cols + left;
  if (flags.data && !flags.at(batch, first_row, 0)) return;
  const int64_t rows =
      Search::unpadded(search.x_lengths, batch, first_row, lesser<int64_t>(launch.size.rows - top, Whole::kRows));
  const int64_t cols =
      Search::unpadded(search.y_lengths, batch, first_col, lesser<int64_t>(launch.size.cols - left, block_cols));
  if (rows <= 0 || cols <= 0) return;

  const BatchOffsets at = problem.batch.offsets(batch);
  const TileRows<T> x{row_of<T>(problem.x, at.x, first_row), problem.x.row_stride, 0, int(rows)};
  TileRows<T> y{row_of<T>(problem.y, at.y, first_col), problem.y.row_stride, 0, int(cols)};
  const auto next_y = [&] { return TileRows<T>{y.first + Whole::kCols * y.stride, y.stride, 0, y.end - Whole::kCols}; };
  const int features = int(problem.features);
  int current = 0;
  stage_tile<Whole>(stages[0], x, y, 0, features);
  // Rows of one step stay in both stages.
  if (features <= Whole::kStep) stage_rows<Whole::kThreads, Whole::kRows>(stages[1].x, x, 0, features);
  const auto stage_next = [&](typename Whole::Stage& into) {
    if (features > Whole::kStep && y.end > Whole::kCols)
      stage_rows<Whole::kThreads, Whole::kRows>(into.x, x, 0, features);
    stage_rows<Whole::kThreads, Whole::kCols>(into.y, next_y(), 0, features);
  };

#pragma unroll 1
  for (int key = blockIdx.x * (block_cols / group); y.end > 0; ++key) {
    Rank<T> least[Whole::kThreadRows];
#pragma unroll
    for (Rank<T>& rank : least) rank = kNoRank<T>;
#pragma unroll 1
    for (int passed = 0; passed < group && y.end > 0; passed += Whole::kCols, y = next_y()) {
      typename Whole::Sums sums;
      sweep_on<Whole, Norm::kRun, kSweepUnroll<Norm>>(
          x, y, features, stages, current, sums, [&](T sum, T t, int, int) { return norm.step(sum, t); }, stage_next);
      lower<Whole>(least, sums, y.end);
    }
    const int row = Whole::row(share_out<Whole>(least));
    if (row < x.end && threadIdx.x % (Whole::kColThreads / Whole::kThreadRows) == 0) {
      static_cast<T*>(keys.matrix.data)[keys.base(0, batch) + (first_row + row) * keys.matrix.row_stride + key] =
          key_of(norm, from_bits(least[0]));
    }
  }
  wait_for_copies();
}

}  // namespace

void launch_minima_tiles(const Job& job, const Sink& keys) {
  with_norm(job.task.problem, [&](auto norm) {
    using Norm = decltype(norm);
    constexpr int kVariant = plan::largest_tile_shape(Norm::kKind, RealTraits<typename Norm::Real>::kDtype);
    start(minima_tiles<Norm, kVariant>, job, 0, *job.search, job.launch, keys, norm, int(job.pass.tile.cols),
          job.pass.selection.group, flags_of(job));
  });
}

}  // namespace cdist::cuda
