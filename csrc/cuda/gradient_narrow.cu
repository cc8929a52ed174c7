// Both Euclidean gradients of narrow rows, in one read of the upstream gradient. Distances are computed again.
//
//   term[i][j] = upstream[i][j] * (x[i] - y[j]) / |x[i] - y[j]|,   gradient of x[i] = sum over j,   of y[j] = -sum over
//   i
//
// A block owns a tile of pairs and leaves both partial gradients in the workspace. A thread keeps a few rows of y and
// their sums in registers and walks down the tile; the sums for x go across the warp by shuffles. A tile that meets
// the edge of the range is done again with every pair rescaled.
// Error: at most kGradientRun + 20 roundings of the sum of the terms' sizes.
#include "cuda/grid.cuh"
#include "cuda/launchers.cuh"
#include "cuda/memory.cuh"
#include "cuda/sums.cuh"
#include "norms.h"

namespace cdist::cuda {
namespace {

// Right if every coordinate serves and the sums come out finite. Then a nonzero sum of squares dwarfs the constant
// that keeps equal rows finite, and the weights, lifted by 2^32, cannot underflow.
template <class T>
struct QuickTerm {
  static constexpr int kRowsAtOnce = 4;
  static constexpr T kLift = 0x1p32, kSmallest = sizeof(T) == 4 ? 0x1p-26 : 0x1p-400, kLargest = 0x1p30;
  T slope, offset, unit;

  __device__ __forceinline__ explicit QuickTerm(bool squared)
      : slope(squared ? 0 : kLift), offset(squared ? 2 : 0), unit(squared ? 1 : 1 / kLift) {}
  static __device__ __forceinline__ bool serves(T coordinate) {
    return coordinate == 0 || (magnitude(coordinate) >= kSmallest && magnitude(coordinate) <= kLargest);
  }

  // The term is the result times t, which may be changed.
  template <int kWidth>
  __device__ __forceinline__ T weigh(T upstream, T (&t)[kWidth]) const {
    T sum = RealTraits<T>::kMinNormal;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) sum += t[k] * t[k];
    return upstream * (reciprocal_root(sum) * slope + offset);
  }
};

template <class T>
struct CarefulTerm {
  static constexpr int kRowsAtOnce = 1;
  bool squared;
  T unit = 1;

  static __device__ __forceinline__ bool serves(T) { return true; }

  template <int kWidth>
  __device__ __forceinline__ T weigh(T upstream, T (&t)[kWidth]) const {
    T largest = 0, sum = 0;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) largest = Chebyshev<T>().step(largest, t[k]);
    const T factor = squared ? T(2) : Euclidean<T>::scale(largest).factor;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      t[k] *= factor;
      sum += t[k] * t[k];
    }
    const T inverse_length = squared ? T(1) : reciprocal_root(sum);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) t[k] = t[k] == 0 ? T(0) : upstream * (t[k] * inverse_length);
    return 1;
  }
};

// Halves the rows that a lane holds: it keeps one and adds its partner's share of that one.
template <class T>
__device__ __forceinline__ T exchange(T low, T high, int distance) {
  const bool upper = threadIdx.x & distance;
  return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
}

template <class T, int kWidth>
struct NarrowTile {
  static constexpr int kCols = plan::narrow_thread_cols(kWidth * sizeof(T));
  static constexpr int kPitch = round_up(kWidth, kVectorWidth<T>);
  static constexpr int kBand = kGradientRun;

  struct alignas(plan::kVectorBytes) Shared {
    T x[kBand][kPitch];
    T sums[plan::kNarrowThreads / kWarp][kBand * kWidth];
  };

  const Problem& problem;
  Shared& shared;
  BatchOffsets at;
  int64_t first_row, own_col;  // a thread's columns lie a warp apart
  int rows, own_cols, features;
  T *x_part, *y_part;  // null if not wanted

  // Pairs that do not exist get 0, and so add nothing.
  template <int kCount>
  __device__ __forceinline__ void load_upstream(T (&values)[kCount][kCols], int row) const {
    const PairMatrix& matrix = problem.upstream;
    const int64_t corner = at.upstream + (first_row + row) * matrix.row_stride + own_col * matrix.col_stride;
    if (matrix.dtype == RealTraits<T>::kDtype && matrix.col_stride == 1 && own_cols == kCols && row + kCount <= rows) {
      const T* source = static_cast<const T*>(matrix.data) + corner;
#pragma unroll
      for (int r = 0; r < kCount; ++r, source += matrix.row_stride) {
#pragma unroll
        for (int c = 0; c < kCols; ++c) values[r][c] = __ldcs(source + c * kWarp);
      }
      return;
    }
    with_elements<T>(matrix, [&](auto* source) {
      source += corner;
#pragma unroll
      for (int r = 0; r < kCount; ++r, source += matrix.row_stride) {
#pragma unroll
        for (int c = 0; c < kCols; ++c) {
          values[r][c] = row + r < rows && c < own_cols ? T(source[c * kWarp * matrix.col_stride]) : T(0);
        }
      }
    });
  }

  // Returns whether the term served everything that this thread saw.
  template <class Term>
  __device__ __forceinline__ bool run(const Term term) const {
    constexpr int kCount = Term::kRowsAtOnce;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    bool served = true;
    T y[kCols][kWidth], y_sums[kCols][kWidth] = {};
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const T* source = row_of<T>(problem.y, at.y, own_col + c * kWarp);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        y[c][k] = c < own_cols && k < features ? source[k] : T(0);
        served &= Term::serves(y[c][k]);
      }
    }

    const auto add_row = [&](int row, const T(&upstream)[kCols], T(&x_sums)[kWidth]) {
      T x[kPitch];
#pragma unroll
      for (int k = 0; k < kPitch; k += kVectorWidth<T>) load_vector<kVectorWidth<T>>(x + k, &shared.x[row][k]);
#pragma unroll
      for (int c = 0; c < kCols; ++c) {
        T t[kWidth];
#pragma unroll
        for (int k = 0; k < kWidth; ++k) t[k] = x[k] - y[c][k];
        const T weight = term.weigh(upstream[c], t);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          x_sums[k] = c == 0 ? weight * t[k] : x_sums[k] + weight * t[k];
          y_sums[c][k] -= weight * t[k];
        }
      }
    };
    const auto add_two_rows = [&](int row, const T(*upstream)[kCols], T(&x_sums)[kWidth]) {
      T second[kWidth];
      add_row(row, upstream[0], x_sums);
      add_row(row + 1, upstream[1], second);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) x_sums[k] = exchange(x_sums[k], second[k], 8);
    };

    Totals<T, kCols, kWidth> totals;
    T next[kCount][kCols];
    load_upstream(next, 0);
#pragma unroll 1
    for (int top = 0; top < rows; top += kBand) {
      const int band_rows = lesser(rows - top, +kBand);
      if (top > 0) totals.absorb(y_sums, top == kBand);
#pragma unroll 2
      for (int e = threadIdx.x; e < kBand * kPitch; e += blockDim.x) {
        const int row = e / kPitch, k = e % kPitch;
        const T value = row < band_rows && k < features ? row_of<T>(problem.x, at.x, first_row + top + row)[k] : T(0);
        shared.x[row][k] = value;
        served &= Term::serves(value);
      }
      __syncthreads();

#pragma unroll 1
      for (int row = 0; row < band_rows; row += kCount) {
        T upstream[kCount][kCols], x_sums[kWidth];
        memcpy(upstream, next, sizeof(next));
        load_upstream(next, top + row + kCount);
        if constexpr (kCount == 4) {
          T later[kWidth];
          add_two_rows(row, upstream, x_sums);
          add_two_rows(row + 2, upstream + 2, later);
#pragma unroll
          for (int k = 0; k < kWidth; ++k) x_sums[k] = exchange(x_sums[k], later[k], 16);
        } else {
          add_row(row, upstream[0], x_sums);
        }
        // Each row now belongs to its own group of adjacent lanes.
        constexpr int kLanes = kWarp / kCount;
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
#pragma unroll
          for (int distance = kLanes / 2; distance > 0; distance /= 2)
            x_sums[k] += __shfl_xor_sync(kAllLanes, x_sums[k], distance);
          if (lane % kLanes == 0) shared.sums[warp][(row + lane / kLanes) * kWidth + k] = x_sums[k];
        }
      }
      __syncthreads();

      for (int e = threadIdx.x; x_part && e < band_rows * kWidth; e += blockDim.x) {
        T sum = 0;
        for (int w = 0; w < blockDim.x / kWarp; ++w) sum += shared.sums[w][e];
        served &= is_finite(sum);
        if (e % kWidth < features) x_part[(top + e / kWidth) * features + e % kWidth] = sum * term.unit;
      }
    }

    if (rows > kBand) totals.add_to(y_sums);
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        if (y_part && c < own_cols && k < features) {
          served &= is_finite(y_sums[c][k]);
          y_part[c * kWarp * features + k] = y_sums[c][k] * term.unit;
        }
      }
    }
    return served;
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(plan::kNarrowThreads, plan::narrow_resident(kWidth * sizeof(T)))
    gradient_narrow(const __grid_constant__ Problem problem, const Launch launch, const Sink x_parts,
                    const Sink y_parts, int tile_rows) {
  using Tile = NarrowTile<T, kWidth>;
  __shared__ typename Tile::Shared shared;

  if (block_is_idle(launch)) return;
  const TilePlace place = TilePlace::of(launch);
  const int tile_cols = blockDim.x * Tile::kCols;
  const int64_t first_row = launch.origin.rows + place.row_tile * tile_rows;
  const int64_t first_col = launch.origin.cols + place.col_tile * tile_cols;
  const int64_t own_col = first_col + threadIdx.x / kWarp * kWarp * Tile::kCols + threadIdx.x % kWarp;
  const auto part = [&](const Sink& sink, int64_t index, int64_t row) {
    T* data = static_cast<T*>(sink.matrix.data);
    return data ? data + sink.base(index, place.batch) + row * sink.matrix.row_stride : nullptr;
  };
  const Tile tile{problem,
                  shared,
                  problem.batch.offsets(place.batch),
                  first_row,
                  own_col,
                  int(lesser<int64_t>(tile_rows, problem.rows - first_row)),
                  int(lesser<int64_t>(Tile::kCols, (problem.cols - own_col + kWarp - 1) / kWarp)),
                  int(problem.features),
                  part(x_parts, first_col / tile_cols, first_row),
                  part(y_parts, first_row / tile_rows, own_col)};

  const bool squared = problem.metric.squared;
  if (!__syncthreads_and(tile.run(QuickTerm<T>(squared)))) tile.run(CarefulTerm<T>{squared});
}

}  // namespace

void launch_gradient_narrow(const Job& job, const Sink& x_parts, const Sink& y_parts) {
  const auto launch = [&](auto real) {
    using T = decltype(real);
    with_index<plan::kNarrowWidthCount>(job.pass.variant, [&](auto variant) {
      constexpr int kWidth = plan::narrow_width(decltype(variant)::value);
      if constexpr (kWidth * sizeof(T) <= plan::kNarrowMostBytes) {
        start(gradient_narrow<T, kWidth>, job, 0, job.task.problem, job.launch, x_parts, y_parts,
              int(job.pass.tile.rows));
      }
    });
  };
  job.task.problem.real == Dtype::float64 ? launch(double()) : launch(float());
}

}  // namespace cdist::cuda
