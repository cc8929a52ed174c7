// The direct mainloop for any metric: sum[i][j] = accumulate(sum[i][j], x[i][k], y[j][k]) for each feature k in order.
//
// It is register-tiled and double-buffered like a SIMT GEMM. The block stages a few features of its rows in shared
// memory, transposed, while it works on the previous few. A thread owns vector-wide groups of adjacent rows and
// columns.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"
#include "plan/shapes.h"

namespace cdist::cuda {

// One operand of a tile. Only the rows in [begin, end) are in bounds. The sums of the others are garbage.
template <class T>
struct TileRows {
  const T* first;
  int64_t stride;
  int begin, end;
  Dtype dtype = Dtype::other;            // of a half type
  const RowScaling* scalings = nullptr;  // of ScaledHalfBits

  __device__ __forceinline__ bool has(int row) const { return row >= begin && row < end; }
  __device__ __forceinline__ TileRows from(int row) const {
    return {first + row * stride, stride, begin - row, end - row, dtype, kIsScaled<T> ? scalings + row : nullptr};
  }
  __device__ __forceinline__ RowScaling scaling(int row) const {
    return kIsScaled<T> && has(row) ? load_scaling(scalings + row) : RowScaling{};
  }
};

// kMaxPerThread caps the register tile, for work that needs several registers per pair.
template <class Real, int kShape, int kMaxPerThread = 8>
struct Tile {
  using T = Real;
  static constexpr int kThreads = plan::tile_shape(kShape).threads();
  static constexpr int kRowThreads = plan::tile_shape(kShape).row_threads;
  static constexpr int kColThreads = plan::tile_shape(kShape).col_threads;
  static constexpr int kThreadRows = min(plan::tile_shape(kShape).thread_rows, kMaxPerThread);
  static constexpr int kThreadCols = min(plan::tile_shape(kShape).thread_cols, kMaxPerThread);
  static constexpr int kRows = kRowThreads * kThreadRows, kCols = kColThreads * kThreadCols;
  static constexpr int kRowGroup = min(kThreadRows, +kVectorWidth<T>), kColGroup = kVectorWidth<T>;
  static constexpr int kStep = plan::tile_shape(kShape).step_bytes / sizeof(T);

  // The padding spreads the transposing writes over all banks.
  struct alignas(plan::kVectorBytes) Stage {
    T x[kStep][kRows + kVectorWidth<T>], y[kStep][kCols + kVectorWidth<T>];
  };
  using Sums = T[kThreadRows][kThreadCols];

  // Warps whose rows are out of bounds sit idle, which is common in a short tile. So each block rotates its rows to
  // start on a different warp, which spreads the work over the warp schedulers.
  static constexpr bool kIsShort = plan::tile_shape(kShape).is_short();
  static __device__ __forceinline__ int row(int r) {
    const unsigned turn = kIsShort ? (blockIdx.x + blockIdx.z) * 0x9e3779b9u >> 29 : 0;
    const unsigned thread = (threadIdx.x + turn * plan::kWarp) % kThreads;
    return (r / kRowGroup * kRowThreads + thread / kColThreads) * kRowGroup + r % kRowGroup;
  }
  static __device__ __forceinline__ int col(int c) {
    return (c / kColGroup * kColThreads + threadIdx.x % kColThreads) * kColGroup + c % kColGroup;
  }
};

// Eight lanes copy eight adjacent features of a row.
template <int kThreads, int kRows, class T, int kStep, int kPitch>
__device__ __forceinline__ void stage_rows(T (&shared)[kStep][kPitch], const TileRows<T>& rows, int begin, int count) {
  constexpr int kLanes = 8, kRowsAtOnce = kThreads / kLanes;
  static_assert(kRows % kRowsAtOnce == 0 && kStep % kLanes == 0);
  const int lane = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes;
  const uint32_t corner = shared_address(&shared[lane][first_row]);
  const T* source = rows.first + first_row * rows.stride + begin + lane;
#pragma unroll
  for (int r = 0; r < kRows; r += kRowsAtOnce, source += kRowsAtOnce * rows.stride) {
    const int wanted = rows.has(first_row + r) ? count - lane : 0;
#pragma unroll
    for (int k = 0; k < kStep; k += kLanes) {
      if (k < wanted) copy_async(corner + (k * kPitch + r) * sizeof(T), source + k);
    }
  }
}

// Rows in a half type are widened on the way, so they pass through registers.
template <int kThreads, int kRows, class Bits, int kStep, int kPitch, std::enable_if_t<sizeof(Bits) == 2, int> = 0>
__device__ __forceinline__ void stage_rows(float (&shared)[kStep][kPitch], const TileRows<Bits>& rows, int begin,
                                           int count) {
  constexpr int kLanes = 8, kRowsAtOnce = kThreads / kLanes;
  const int lane = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes;
  const Bits* source = rows.first + first_row * rows.stride + begin + lane;
  Bits bits[kRows / kRowsAtOnce][kStep / kLanes];
#pragma unroll
  for (int r = 0; r < kRows; r += kRowsAtOnce, source += kRowsAtOnce * rows.stride) {
    const int wanted = rows.has(first_row + r) ? count - lane : 0;
#pragma unroll
    for (int k = 0; k < kStep; k += kLanes) bits[r / kRowsAtOnce][k / kLanes] = k < wanted ? __ldg(source + k) : 0;
  }
#pragma unroll
  for (int r = 0; r < kRows; r += kRowsAtOnce) {
    const RowScaling scaling = rows.scaling(first_row + r);
#pragma unroll
    for (int k = 0; k < kStep; k += kLanes)
      shared[k + lane][first_row + r] = widened(bits[r / kRowsAtOnce][k / kLanes], rows.dtype, scaling);
  }
}

// Y is the type in which y is stored: T, HalfBits or ScaledHalfBits.
template <class Tile, class T, class Y>
__device__ __forceinline__ void stage_tile(typename Tile::Stage& into, const TileRows<T>& x, const TileRows<Y>& y,
                                           int begin, int features) {
  stage_rows<Tile::kThreads, Tile::kRows>(into.x, x, begin, features - begin);
  stage_rows<Tile::kThreads, Tile::kCols>(into.y, y, begin, features - begin);
}

// Accumulates one staged feature into all of the thread's pairs.
template <class Tile, class T, class Accumulate>
__device__ __forceinline__ void advance(typename Tile::Sums& sums, const T* x, const T* y, Accumulate accumulate) {
  T a[Tile::kThreadRows], b[Tile::kThreadCols];
#pragma unroll
  for (int r = 0; r < Tile::kThreadRows; r += Tile::kRowGroup) load_vector<Tile::kRowGroup>(a + r, x + Tile::row(r));
#pragma unroll
  for (int c = 0; c < Tile::kThreadCols; c += Tile::kColGroup) load_vector<Tile::kColGroup>(b + c, y + Tile::col(c));
#pragma unroll
  for (int r = 0; r < Tile::kThreadRows; ++r) {
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; ++c) sums[r][c] = accumulate(sums[r][c], a[r], b[c], r, c);
  }
}

// The mainloop for one tile in a sequence. The copies of its first step into stages[current] must already be issued.
// During its last step, stage_next is called with the free stage to load the next tile's first step.
template <class Tile, int kRun, int kUnroll, class T, class Y, class Accumulate, class StageNext>
__device__ __forceinline__ void pipelined_mainloop(const TileRows<T>& x, const TileRows<Y>& y, int features,
                                                   typename Tile::Stage* stages, int& current,
                                                   typename Tile::Sums& sums, Accumulate accumulate,
                                                   StageNext stage_next) {
  static_assert(kRun % Tile::kStep == 0);
#pragma unroll
  for (auto& row : sums) {
#pragma unroll
    for (T& sum : row) sum = 0;
  }
  constexpr bool kCompensates = kRun < (1 << 30);
  Totals<T, Tile::kThreadRows, Tile::kThreadCols> totals;
#pragma unroll 1
  for (int begin = 0; begin < features; begin += Tile::kStep, current ^= 1) {
    wait_for_copies();
    __syncthreads();
    if (begin + Tile::kStep < features) {
      stage_tile<Tile>(stages[current ^ 1], x, y, begin + Tile::kStep, features);
    } else {
      stage_next(stages[current ^ 1]);
    }
    if (kCompensates && begin > 0 && begin % kRun == 0) totals.absorb(sums, begin == kRun);
    const int count = Tile::kIsShort && Tile::row(0) >= x.end ? 0 : min(features - begin, +Tile::kStep);
    int k = 0;
    if constexpr (kUnroll > 1) {
#pragma unroll 1
      for (; k + kUnroll <= count; k += kUnroll) {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u)
          advance<Tile>(sums, stages[current].x[k + u], stages[current].y[k + u], accumulate);
      }
    }
#pragma unroll 1
    for (; k < count; ++k) advance<Tile>(sums, stages[current].x[k], stages[current].y[k], accumulate);
  }
  if (kCompensates && features > kRun) totals.add_to(sums);
}

// accumulate(sum, x, y, r, c) returns the new sum of the thread's pair (r, c). Every kRun features, the sums move into
// compensated totals. The whole block must call this, and must synchronise before it reuses the stages.
template <class Tile, int kRun, int kUnroll, class T, class Y, class Accumulate>
__device__ __forceinline__ void mainloop(const TileRows<T>& x, const TileRows<Y>& y, int features,
                                         typename Tile::Stage* stages, typename Tile::Sums& sums,
                                         Accumulate accumulate) {
  int current = 0;
  stage_tile<Tile>(stages[0], x, y, 0, features);
  pipelined_mainloop<Tile, kRun, kUnroll>(x, y, features, stages, current, sums, accumulate,
                                          [](typename Tile::Stage&) {});
}

}  // namespace cdist::cuda
