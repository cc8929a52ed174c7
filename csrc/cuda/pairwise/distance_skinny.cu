// The same distances as distance_tiles, where a tile would be mostly empty: one row of x, or many tiny matrices.
//
// A group of lanes owns a strip of adjacent entries in one row. Its lanes take the features in turn, straight from
// global memory, and then merge their sums. Error: at most Norm::kRun + 9 roundings of the sum.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kStripCols;
constexpr int kTinyFeatures = plan::kStripTinyFeatures;

template <class T>
struct Strip {
  const T* x;
  const T* y[kStripCols];
  int features, lane, lanes;
};

// step(sum, difference, c) advances entry c. The whole warp must call this.
template <bool kAdds, int kUnroll, class T, class Step>
__device__ __forceinline__ void sweep(const Strip<T>& strip, T (&sums)[kStripCols], Step step) {
  constexpr int kRun = 64;
  const auto advance = [&](int k, auto count) {
    constexpr int kCount = decltype(count)::value;
    T x[kCount], y[kCount][kStripCols];
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      x[u] = __ldg(strip.x + k + u * strip.lanes);
#pragma unroll
      for (int c = 0; c < kStripCols; ++c) y[u][c] = __ldg(strip.y[c] + k + u * strip.lanes);
    }
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
#pragma unroll
      for (int c = 0; c < kStripCols; ++c) sums[c] = step(sums[c], x[u] - y[u][c], c);
    }
  };

  T totals[kStripCols] = {};
#pragma unroll
  for (T& sum : sums) sum = 0;
#pragma unroll 1
  for (int k = strip.lane;;) {
    const int end = lesser(k + kRun * strip.lanes, strip.features);
    if constexpr (kUnroll > 1) {
#pragma unroll 1
      for (; k + (kUnroll - 1) * strip.lanes < end; k += kUnroll * strip.lanes)
        advance(k, std::integral_constant<int, kUnroll>());
    }
#pragma unroll 1
    for (; k < end; k += strip.lanes) advance(k, std::integral_constant<int, 1>());
    if (k >= strip.features) break;
    if constexpr (kAdds) {
#pragma unroll
      for (int c = 0; c < kStripCols; ++c) fold(totals[c], sums[c]);
    }
  }
#pragma unroll
  for (int c = 0; c < kStripCols; ++c) sums[c] += totals[c];
  merge_lanes<kAdds>(sums, strip.lanes);
}

// Replaces the distances whose sums left the safe range. Equal rows cost only the first of the two sweeps.
template <class Norm, class T>
__device__ __forceinline__ void redo_rescaled(const Norm& norm, const Strip<T>& strip, const T (&sums)[kStripCols],
                                              T (&distances)[kStripCols]) {
  const auto is_doubted = [&](int c) { return sums[c] < norm.lowest || sums[c] > norm.highest; };
  bool wanted = false;
#pragma unroll
  for (int c = 0; c < kStripCols; ++c) wanted |= is_doubted(c);
  if (!__any_sync(kAllLanes, wanted)) return;

  T largest[kStripCols], scaled[kStripCols];
  sweep<false, 2>(strip, largest, [](T most, T t, int) { return Chebyshev<T>().step(most, t); });
  wanted = false;
#pragma unroll
  for (int c = 0; c < kStripCols; ++c) wanted |= is_doubted(c) && largest[c] != 0;
  if (!__any_sync(kAllLanes, wanted)) return;

  typename Norm::Scale scales[kStripCols];
#pragma unroll
  for (int c = 0; c < kStripCols; ++c) scales[c] = Norm::scale(largest[c]);
  sweep<true, 1>(strip, scaled, [&](T sum, T t, int c) { return norm.scaled_step(sum, t, scales[c]); });
#pragma unroll
  for (int c = 0; c < kStripCols; ++c) {
    if (is_doubted(c)) distances[c] = rescaled_distance(norm, largest[c], scaled[c]);
  }
}

struct Columns {
  int64_t first;
  int step, count;
};

// Short rows that cannot be stored as vectors are dealt out in turn, so that adjacent lanes store adjacent entries.
__device__ __forceinline__ Columns columns_of(const ItemPlace<kStripCols>& item, const Launch& launch, bool may_deal) {
  const int across = launch.items_across;
  if (!may_deal || launch.size.cols % kStripCols == 0 || across > kWarp) return {item.col, 1, item.cols};
  const int strip = int(item.col - launch.origin.cols) / kStripCols;
  return {launch.origin.cols + strip, across, (int(launch.size.cols) - strip + across - 1) / across};
}

template <class T>
__device__ __forceinline__ void store_strip(const Sink& sink, int64_t base, int64_t row, const Columns& cols,
                                            const T (&distances)[kStripCols]) {
  constexpr int kWidth = kVectorWidth<T>;
  const PairMatrix& out = sink.matrix;
  if (out.dtype != RealTraits<T>::kDtype || out.condensed_rows) {
#pragma unroll
    for (int c = 0; c < kStripCols; ++c) {
      const int64_t col = cols.first + c * cols.step;
      if (c < cols.count && sink.keeps(row, col)) store(out, base + out.offset(row, col), distances[c]);
    }
    return;
  }
  T* first = static_cast<T*>(out.data) + base + row * out.row_stride + cols.first;
  if (cols.count == kStripCols && cols.step == 1 && reinterpret_cast<uintptr_t>(first) % plan::kVectorBytes == 0) {
#pragma unroll
    for (int c = 0; c < kStripCols; c += kWidth) store_vector<kWidth>(first + c, distances + c);
  } else {
#pragma unroll
    for (int c = 0; c < kStripCols; ++c) {
      if (c < cols.count) first[c * cols.step] = distances[c];
    }
  }
}

// With kTiny, the rows have at most kStripTinyFeatures features, and one lane keeps the strip's rows of y in registers.
template <class Norm, bool kTiny>
__global__ void __launch_bounds__(plan::kFlatThreads, 4)
    distance_strips(const __grid_constant__ Problem problem, const Launch launch, const Sink sink, const Norm norm,
                    int item_rows) {
  using T = typename Norm::Real;
  const ItemPlace<kStripCols> item(launch, group_index(launch));
  const Columns cols = columns_of(item, launch, kTiny);
  const Slice slice(launch, blockIdx.y);
  const BatchOffsets at = problem.batch.offsets(item.batch);
  Strip<T> strip;
  strip.x = row_of<T>(problem.x, at.x, item.row) + slice.begin;
  strip.y[0] = row_of<T>(problem.y, at.y, cols.first) + slice.begin;
#pragma unroll
  for (int c = 1; c < kStripCols; ++c)
    strip.y[c] = strip.y[c - 1] + (c < cols.count ? cols.step * problem.y.row_stride : 0);
  strip.features = slice.length;
  strip.lanes = kTiny ? 1 : launch.lanes;
  strip.lane = threadIdx.x & (strip.lanes - 1);

  T y[kTinyFeatures][kStripCols];
#pragma unroll
  for (int k = 0; kTiny && k < kTinyFeatures; ++k) {
#pragma unroll
    for (int c = 0; c < kStripCols; ++c) y[k][c] = k < strip.features ? __ldg(strip.y[c] + k) : T(0);
  }

  const int64_t base = sink.base(slice.index, item.batch);
  int64_t row = item.row;
  bool exists = item.exists && strip.lane == 0;
#pragma unroll 1
  for (int left = kTiny ? item_rows : 1; left > 0; --left) {
    T sums[kStripCols] = {}, distances[kStripCols];
    if constexpr (kTiny) {
      T x[kTinyFeatures];
#pragma unroll
      for (int k = 0; k < kTinyFeatures; ++k) x[k] = k < strip.features ? __ldg(strip.x + k) : T(0);
#pragma unroll
      for (int k = 0; k < kTinyFeatures; ++k) {
        if (k >= 2 && k >= strip.features) break;
#pragma unroll
        for (int c = 0; c < kStripCols; ++c) sums[c] = norm.step(sums[c], x[k] - y[k][c]);
      }
    } else {
      sweep<Norm::kAdds, kVectorWidth<T>>(strip, sums, [&](T sum, T t, int) { return norm.step(sum, t); });
    }
#pragma unroll
    for (int c = 0; c < kStripCols; ++c) distances[c] = norm.finish(sums[c]);
    if constexpr (Norm::kRescales) redo_rescaled(norm, strip, sums, distances);
    if (exists) store_strip(sink, base, row, cols, distances);

    // Past the last row, a thread repeats it.
    if (row + item.row_step < launch.origin.rows + launch.size.rows) {
      row += item.row_step;
      strip.x += item.row_step * problem.x.row_stride;
    } else {
      exists = false;
    }
  }
}

}  // namespace

void launch_distance_strips(const Job& job, const Sink& sink) {
  with_norm(job.task.problem, [&](auto norm) {
    using Norm = decltype(norm);
    const auto kernel = job.pass.variant ? distance_strips<Norm, true> : distance_strips<Norm, false>;
    start(kernel, job, 0, job.task.problem, job.launch, sink, norm, int(job.pass.tile.rows));
  });
}

}  // namespace cdist::cuda
