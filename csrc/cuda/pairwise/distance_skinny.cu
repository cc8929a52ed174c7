// The same distances as distance_tiles, for when a tile would be mostly empty: one row of x, or many tiny matrices.
//
// A group of lanes owns a span of kSkinnyCols entries in one row. The lanes stride over the features, reading straight
// from global memory, and then reduce their sums.
// Error: at most Metric::kRun + 9 roundings of the sum.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kSkinnyCols;
constexpr int kTinyFeatures = plan::kSkinnyTinyFeatures, kHalfWidth = kVectorWidth<HalfBits>;

// Y is the type in which y is stored.
template <class T, class Y>
struct Span {
  const T* x;
  const Y* y[kSkinnyCols];
  Dtype y_dtype;
  RowScaling scalings[kSkinnyCols];  // of ScaledHalfBits
  int features, lane, lanes;
  bool is_aligned;  // for vectors of kHalfWidth
};

// Sums a lane's part of each entry in runs. It takes kAdjacent features at a time, and advance(k, count) adds that many
// such steps to the sums.
template <bool kAdds, int kUnroll, int kAdjacent, class T, class Y, class Advance>
__device__ __forceinline__ void sum_in_lane(const Span<T, Y>& span, T (&sums)[kSkinnyCols], Advance advance) {
  constexpr int kRun = 64;
  const int apart = kAdjacent * span.lanes;
  T totals[kSkinnyCols] = {};
#pragma unroll
  for (T& sum : sums) sum = 0;
#pragma unroll 1
  for (int k = kAdjacent * span.lane;;) {
    const int end = min(k + kRun * span.lanes, span.features);
    if constexpr (kUnroll > 1) {
#pragma unroll 1
      for (; k + (kUnroll - 1) * apart < end; k += kUnroll * apart) advance(k, std::integral_constant<int, kUnroll>());
    }
#pragma unroll 1
    for (; k < end; k += apart) advance(k, std::integral_constant<int, 1>());
    if (k >= span.features) break;
    if constexpr (kAdds) {
#pragma unroll
      for (int c = 0; c < kSkinnyCols; ++c) compensated_add(totals[c], sums[c]);
    }
  }
#pragma unroll
  for (int c = 0; c < kSkinnyCols; ++c) sums[c] += totals[c];
}

template <bool kAdds, int kUnroll, class T, class Y, class Accumulate>
__device__ __forceinline__ void sum_elements(const Span<T, Y>& span, T (&sums)[kSkinnyCols], Accumulate accumulate) {
  sum_in_lane<kAdds, kUnroll, 1>(span, sums, [&](int k, auto count) {
    constexpr int kCount = decltype(count)::value;
    T x[kCount];
    Y y[kCount][kSkinnyCols];
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      x[u] = __ldg(span.x + k + u * span.lanes);
#pragma unroll
      for (int c = 0; c < kSkinnyCols; ++c) y[u][c] = __ldg(span.y[c] + k + u * span.lanes);
    }
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
#pragma unroll
      for (int c = 0; c < kSkinnyCols; ++c)
        sums[c] = accumulate(sums[c], x[u], widened(y[u][c], span.y_dtype, span.scalings[c]), c);
    }
  });
}

// For aligned rows of a half type, whose single elements keep too few bytes in flight to use the memory's bandwidth.
template <bool kAdds, Dtype kDtype, class Y, class Accumulate>
__device__ __forceinline__ void sum_vectors(const Span<float, Y>& span, float (&sums)[kSkinnyCols],
                                            Accumulate accumulate) {
  sum_in_lane<kAdds, 1, kHalfWidth>(span, sums, [&](int k, auto) {
    uint32_t pairs[kSkinnyCols][kHalfWidth / 2];
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c)
      load_vector<kHalfWidth / 2>(pairs[c], reinterpret_cast<const uint32_t*>(span.y[c] + k));
    float x[kHalfWidth];
#pragma unroll
    for (int e = 0; e < kHalfWidth; e += kVectorWidth<float>) load_vector<kVectorWidth<float>>(x + e, span.x + k + e);
#pragma unroll
    for (int e = 0; e < kHalfWidth; ++e) {
#pragma unroll
      for (int c = 0; c < kSkinnyCols; ++c)
        sums[c] = accumulate(sums[c], x[e], widened(Y(pairs[c][e / 2] >> (e % 2 * 16)), kDtype, span.scalings[c]), c);
    }
  });
}

// accumulate(sum, x, y, c) returns the new sum of entry c. The whole warp must call this.
template <bool kAdds, int kUnroll, class T, class Y, class Accumulate>
__device__ __forceinline__ void mainloop(const Span<T, Y>& span, T (&sums)[kSkinnyCols], Accumulate accumulate) {
  // The loops that recompute a pair are seldom run, and are unrolled less.
  if constexpr (sizeof(Y) == 2 && kUnroll == kVectorWidth<T>) {
    if (!span.is_aligned) {
      sum_elements<kAdds, kUnroll>(span, sums, accumulate);
    } else if (span.y_dtype == Dtype::bfloat16) {
      sum_vectors<kAdds, Dtype::bfloat16>(span, sums, accumulate);
    } else {
      sum_vectors<kAdds, Dtype::float16>(span, sums, accumulate);
    }
  } else {
    sum_elements<kAdds, kUnroll>(span, sums, accumulate);
  }
  merge_lanes<kAdds>(sums, span.lanes);
}

// The rows of a span with at most kTinyFeatures features, padded with zeros.
template <class T>
struct TinySpan {
  T x[kTinyFeatures], y[kTinyFeatures][kSkinnyCols];
  int features;
};

template <bool kAdds, int kUnroll, class T, class Accumulate>
__device__ __forceinline__ void mainloop(const TinySpan<T>& span, T (&sums)[kSkinnyCols], Accumulate accumulate) {
#pragma unroll
  for (int k = 0; k < kTinyFeatures; ++k) {
    if (k >= 2 && k >= span.features) break;
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c) sums[c] = accumulate(k == 0 ? T(0) : sums[c], span.x[k], span.y[k][c], c);
  }
}

// Recomputes the distances whose sums left the safe range. Equal rows need only the first of the two mainloops.
template <class Metric, class AnySpan, class T>
__device__ __forceinline__ void recompute_rescaled(const Metric& metric, const AnySpan& span,
                                                   const T (&sums)[kSkinnyCols], T (&distances)[kSkinnyCols]) {
  const auto needs_recompute = [&](int c) { return sums[c] < metric.lowest || sums[c] > metric.highest; };
  bool wanted = false;
#pragma unroll
  for (int c = 0; c < kSkinnyCols; ++c) wanted |= needs_recompute(c);
  if (!__any_sync(kAllLanes, wanted)) return;

  T largest[kSkinnyCols], scaled[kSkinnyCols];
  mainloop<false, 2>(span, largest, [](T maximum, T a, T b, int) { return Chebyshev<T>().accumulate(maximum, a, b); });
  wanted = false;
#pragma unroll
  for (int c = 0; c < kSkinnyCols; ++c) wanted |= needs_recompute(c) && largest[c] != 0;
  if (!__any_sync(kAllLanes, wanted)) return;

  typename Metric::Scale scales[kSkinnyCols];
#pragma unroll
  for (int c = 0; c < kSkinnyCols; ++c) scales[c] = Metric::scale(largest[c]);
  mainloop<true, 1>(span, scaled,
                    [&](T sum, T a, T b, int c) { return metric.scaled_accumulate(sum, a, b, scales[c]); });
#pragma unroll
  for (int c = 0; c < kSkinnyCols; ++c) {
    if (needs_recompute(c)) distances[c] = rescaled_distance(metric, largest[c], scaled[c]);
  }
}

struct Columns {
  int64_t first;
  int step, count;
};

// Short rows that cannot be stored as vectors are assigned round-robin, so that the stores are coalesced.
__device__ __forceinline__ Columns columns_of(const ItemPlace<kSkinnyCols>& item, const Launch& launch, bool may_deal) {
  const int across = launch.items_across;
  if (!may_deal || launch.size.cols % kSkinnyCols == 0 || across > kWarp) return {item.col, 1, item.cols};
  const int span = int(item.col - launch.origin.cols) / kSkinnyCols;
  return {launch.origin.cols + span, across, (int(launch.size.cols) - span + across - 1) / across};
}

template <class T>
__device__ __forceinline__ void store_span(const OutputView& output, int64_t base, int64_t row, const Columns& cols,
                                           const T (&distances)[kSkinnyCols]) {
  constexpr int kWidth = kVectorWidth<T>;
  const PairMatrix& out = output.matrix;
  if (out.dtype != RealTraits<T>::kDtype || out.condensed_rows) {
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c) {
      const int64_t col = cols.first + c * cols.step;
      if (c < cols.count && output.keeps(row, col)) store(out, base + out.offset(row, col), distances[c]);
    }
    return;
  }
  T* first = static_cast<T*>(out.data) + base + row * out.row_stride + cols.first;
  if (cols.count == kSkinnyCols && cols.step == 1 && reinterpret_cast<uintptr_t>(first) % plan::kVectorBytes == 0) {
#pragma unroll
    for (int c = 0; c < kSkinnyCols; c += kWidth) store_vector<kWidth>(first + c, distances + c);
  } else {
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c) {
      if (c < cols.count) first[c * cols.step] = distances[c];
    }
  }
}

// With kTiny, rows have at most kSkinnyTinyFeatures features, and one lane keeps the span's rows of y in registers.
template <class Metric, bool kTiny, class Y = typename Metric::Real>
__global__ void __launch_bounds__(plan::kFlatThreads, plan::skinny_blocks_per_sm(kIsScaled<Y>))
    distance_skinny(const __grid_constant__ Problem problem, const Launch launch, const OutputView output,
                    const Metric metric, int item_rows) {
  using T = typename Metric::Real;
  const ItemPlace<kSkinnyCols> item(launch, group_index(launch));
  Columns cols = columns_of(item, launch, kTiny);
  const int64_t end_row = problem.x.segments.real_rows(item.batch, 0, launch.origin.rows + launch.size.rows);
  if (!problem.y.segments.is_dense()) {
    const int reach =
        int(max<int64_t>(problem.y.segments.real_rows(item.batch, cols.first, cols.count * cols.step), 0));
    cols.count = (reach + cols.step - 1) / cols.step;
  }
  // The lanes of a span exit together, and the shuffles of other spans do not wait for them.
  if (item.row >= end_row || cols.count <= 0) return;
  const Split split(launch, blockIdx.y);
  const BatchOffsets at = problem.batch.offsets(item.batch);
  Span<T, Y> span;
  span.x = row_of<T>(problem.x, at.x, item.row) + split.begin;
  span.y_dtype = problem.y.dtype;
  span.y[0] = row_of<Y>(problem.y, at.y, cols.first) + split.begin;
#pragma unroll
  for (int c = 1; c < kSkinnyCols; ++c)
    span.y[c] = span.y[c - 1] + (c < cols.count ? cols.step * problem.y.row_stride : 0);
#pragma unroll
  for (int c = 0; kIsScaled<Y> && c < kSkinnyCols; ++c)
    span.scalings[c] = load_scaling(problem.y_scaling(at, cols.first + min(c, cols.count - 1) * cols.step));
  span.features = split.length;
  span.is_aligned =
      (reinterpret_cast<uintptr_t>(span.x) | reinterpret_cast<uintptr_t>(span.y[0])) % plan::kVectorBytes == 0 &&
      (problem.y.row_stride | span.features) % kHalfWidth == 0;
  span.lanes = kTiny ? 1 : launch.lanes;
  span.lane = threadIdx.x & (span.lanes - 1);

  TinySpan<T> tiny;
  tiny.features = span.features;
#pragma unroll
  for (int k = 0; kTiny && k < kTinyFeatures; ++k) {
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c)
      tiny.y[k][c] = k < span.features ? widened(__ldg(span.y[c] + k), span.y_dtype, span.scalings[c]) : T(0);
  }

  const int64_t base = output.base(split.index, item.batch);
  int64_t row = item.row;
  bool exists = item.exists && span.lane == 0;
#pragma unroll 1
  for (int left = kTiny ? item_rows : 1; left > 0; --left) {
    T sums[kSkinnyCols] = {}, distances[kSkinnyCols];
    if constexpr (kTiny) {
#pragma unroll
      for (int k = 0; k < kTinyFeatures; ++k) tiny.x[k] = k < span.features ? __ldg(span.x + k) : T(0);
      mainloop<Metric::kAdds, 1>(tiny, sums, [&](T sum, T a, T b, int) { return metric.accumulate(sum, a, b); });
    } else if constexpr (Metric::kHasSignedSums) {
      // Only searches have signed sums. They refine these, and could not bound their error from the sums alone.
      mainloop<true, kVectorWidth<T>>(span, sums,
                                      [&](T sum, T a, T b, int) { return metric.accumulate_lower_bound(sum, a, b); });
    } else {
      mainloop<Metric::kAdds, kVectorWidth<T>>(span, sums,
                                               [&](T sum, T a, T b, int) { return metric.accumulate(sum, a, b); });
    }
#pragma unroll
    for (int c = 0; c < kSkinnyCols; ++c) distances[c] = metric.finalize(sums[c]);
    // Unit rows have squared distances, which are never computed again.
    if constexpr (Metric::kRescales && kTiny) {
      recompute_rescaled(metric, tiny, sums, distances);
    } else if constexpr (Metric::kRescales && !kIsScaled<Y>) {
      recompute_rescaled(metric, span, sums, distances);
    }
    if (exists) store_span(output, base, row, cols, distances);

    // A thread that has run out of rows repeats its last one without storing it.
    if (row + item.row_step < end_row) {
      row += item.row_step;
      span.x += item.row_step * problem.x.row_stride;
    } else {
      exists = false;
    }
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::DistanceSkinny& config) {
  with_metric(job.problem(), [&](auto metric) {
    using Metric = decltype(metric);
    auto kernel = config.has_tiny_rows ? distance_skinny<Metric, true> : distance_skinny<Metric, false>;
    if constexpr (!Metric::kIsDouble) {
      if (job.problem().y.is_half()) kernel = distance_skinny<Metric, false, HalfBits>;
      if constexpr (Metric::kIsEuclidean) {
        if (job.problem().y.scalings) kernel = distance_skinny<Metric, false, ScaledHalfBits>;
      }
    }
    start(kernel, job, 0, job.problem(), job.launch, job.output(), metric, int(job.pass.tile.rows));
  });
}

}  // namespace cdist::cuda
