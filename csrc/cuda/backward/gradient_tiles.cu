// The gradient of one side, for any metric. With c[i][j] = grad_coefficient(grad_output[i][j], distance[i][j]):
//
//   gradient[i][k] = sum over j of accumulate_gradient(x[i][k], y[j][k], c[i][j])
//
// A block owns a tile of the gradient and loops over one split of the rows of y. In each step it stages the
// coefficients (the weights) and the rows of y in shared memory, and each thread adds their terms to its 8 rows of a
// few features. The tile's shape is chosen at run time, so no number of features wastes more than a few lanes.
// Error: at most kGradientRun + 6 roundings of the sum of the terms' magnitudes, plus the error of the distances.
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/backward/cursor.cuh"
#include "cuda/backward/staged_weights.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using namespace tiles;

// A block is `groups` groups of rows by `vectors` threads along the features.
struct Layout {
  int groups, vectors;
};

// Stages the `rows` rows of y that start at `source`. A thread copies its own features of every layout.groups-th row.
// Features past the end of the tile repeat its last one.
template <class T>
__device__ __forceinline__ void stage_others(T* destination, const T* source, int64_t row_stride, Layout layout,
                                             int rows, int vector, int features) {
  const int64_t source_step = layout.groups * row_stride;
  const uint32_t step = layout.groups * layout.vectors * plan::kVectorBytes;
  uint32_t address = shared_address(destination);
#pragma unroll 1
  for (; rows > 0; rows -= layout.groups, address += step, source = opaque(source + source_step)) {
#pragma unroll
    for (int k = 0; k < kVectorWidth<T>; ++k)
      copy_async(address + k * sizeof(T), source + min(vector + k * layout.vectors, features - 1));
  }
}

// Whether the rule is valid for all the coordinates that this thread copied in stage_others.
template <class Rule, class T>
__device__ __forceinline__ bool others_are_valid(const T* staged, Layout layout, int rows) {
  constexpr int kWidth = kVectorWidth<T>;
#pragma unroll 1
  for (; rows > 0; rows -= layout.groups, staged += layout.groups * layout.vectors * kWidth) {
    T y[kWidth];
    load_vector<kWidth>(y, staged);
    bool is_valid = true;
#pragma unroll
    for (const T coordinate : y) is_valid &= Rule::is_valid_y(coordinate);
    if (!is_valid) return false;
  }
  return true;
}

// Adds the terms of `count` columns. The pointers are already offset to the thread's own rows and features.
template <int kUnroll, class Rule, class T, int kWidth>
__device__ __forceinline__ void add_terms(const Rule& rule, const T (&x)[kRows][kWidth], T (&sums)[kRows][kWidth],
                                          const T* weights, int weight_pitch, const T* others, int other_pitch,
                                          int count) {
  constexpr int kParts = Rule::Coefficient::kSize;
  const auto add_column = [&] {
    T y[kWidth];
    load_vector<kWidth>(y, others);
#pragma unroll
    for (int first = 0; first < kRows; first += kWidth) {
      T parts[kParts][kWidth];
#pragma unroll
      for (int part = 0; part < kParts; ++part) load_vector<kWidth>(parts[part], weights + part * weight_pitch + first);
#pragma unroll
      for (int r = 0; r < kWidth; ++r) {
        typename Rule::Coefficient weight;
#pragma unroll
        for (int part = 0; part < kParts; ++part) weight.part[part] = parts[part][r];
#pragma unroll
        for (int k = 0; k < kWidth; ++k)
          sums[first + r][k] = rule.accumulate_gradient(sums[first + r][k], x[first + r][k], y[k], weight);
      }
    }
    weights += kParts * weight_pitch;
    others += other_pitch;
  };
  if constexpr (kUnroll > 1) {
#pragma unroll 1
    for (; count >= kUnroll; count -= kUnroll) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) add_column();
    }
  }
#pragma unroll 1
  for (; count > 0; --count) add_column();
}

template <class Metric>
__global__ void __launch_bounds__(plan::kGradientThreads, 2)
    gradient_tiles(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output, const Metric metric,
                   const Layout layout, const DenseLayout dense) {
  using T = typename Metric::Real;
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kUnroll = Metric::kGradientUnroll;
  extern __shared__ __align__(plan::kVectorBytes) char shared[];

  if (block_is_idle(launch)) return;
  launch_dependents(launch);
  const Problem& problem = vjp.problem;
  const TilePlace place = TilePlace::of(launch);
  const int tile_rows = layout.groups * kRows, tile_features = layout.vectors * kWidth;
  const int64_t top = place.row_tile * tile_rows, left = place.col_tile * tile_features;
  const int rows = int(min<int64_t>(tile_rows, launch.size.rows - top));
  const int features = int(min<int64_t>(tile_features, launch.size.cols - left));
  T* const others = reinterpret_cast<T*>(shared);
  const Staged<T> staged{others + kStep<T> * tile_features, others, tile_rows + kWidth};

  // A thread's features lie `vectors` apart, so that global accesses are coalesced at any alignment. In shared memory
  // they are adjacent.
  const int group = threadIdx.x / layout.vectors, vector = threadIdx.x - group * layout.vectors;
  const int own_rows = rows - group * kRows;
  const int own_features = (features - vector + layout.vectors - 1) / layout.vectors;
  const int64_t first_row = launch.origin.rows + top, own_feature = launch.origin.cols + left + vector;

  Cursor cursor(vjp, place.batch, place.split.begin);
  T x[kRows][kWidth], sums[kRows][kWidth] = {};
  const T* own = row_of<T>(problem.x, cursor.at.x, first_row + group * kRows) + own_feature;
#pragma unroll
  for (int r = 0; r < kRows; ++r, own += problem.x.row_stride) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k)
      x[r][k] = r < own_rows && k < own_features ? __ldg(own + k * layout.vectors) : T(0);
  }

  const FastPath<Metric> fast{metric};
  bool may_be_fast = fast.applies();
  if constexpr (kLimitsCoordinates<FastPath<Metric>>) {
#pragma unroll
    for (int e = 0; e < kRows * kWidth; ++e) may_be_fast &= fast.is_valid_x(x[e / kWidth][e % kWidth]);
  }

  const auto add = [&](auto unroll, const auto& rule, int first, int count) {
    if (own_rows <= 0) return;
    add_terms<decltype(unroll)::value>(rule, x, sums, staged.weights + group * kRows, staged.pitch,
                                       staged.others + first * tile_features + vector * kWidth, tile_features, count);
  };
  Totals<T, kRows, kWidth> totals;
  bool has_totals = false;
#pragma unroll 1
  for (int remaining = place.split.length, run = 0; remaining > 0;) {
    const int count = int(min<int64_t>(min(remaining, +kStep<T>), problem.cols - cursor.col));
    const Window window{first_row, cursor.col, rows, count, cursor.at};
    if (run + count > kGradientRun) {
      totals.absorb(sums, !has_totals);
      has_totals = true;
      run = 0;
    }
    __syncthreads();
    if (group < layout.groups) {
      const T* y = row_of<T>(problem.y, cursor.at.y, cursor.col + group) + launch.origin.cols + left;
      stage_others(others + threadIdx.x * kWidth, y, problem.y.row_stride, layout, count - group, vector, features);
    }

    // float64 has too few registers left to gain from the dense form.
    const bool is_dense = sizeof(T) == 4 && dense.line_stride && count == kStep<T>;
    bool is_valid = may_be_fast && (is_dense ? stage_dense_weights(fast, problem, dense, window, staged)
                                             : stage_weights<true>(fast, problem, window, staged));
    wait_for_copies();
    if constexpr (kLimitsCoordinates<FastPath<Metric>>) {
      if (group < layout.groups)
        is_valid &= others_are_valid<FastPath<Metric>>(others + threadIdx.x * kWidth, layout, count - group);
    }
    if (__syncthreads_and(is_valid)) {
      add(std::integral_constant<int, kUnroll>(), fast, 0, count);
    } else {
      // The metric's general coefficients are up to twice as large, so only half a step is staged at a time.
      static_assert(FastPath<Metric>::Coefficient::kSize <= Metric::kStagedValues &&
                    Metric::Coefficient::kSize <= 2 * Metric::kStagedValues);
#pragma unroll 1
      for (int first = 0; first < count; first += kStep<T> / 2) {
        const Window half{first_row, cursor.col + first, rows, min(count - first, kStep<T> / 2), cursor.at};
        __syncthreads();
        stage_weights<false>(metric, problem, half, staged);
        __syncthreads();
        add(std::integral_constant<int, 1>(), metric, first, half.count);
      }
    }
    run += count;
    remaining -= count;
    cursor.advance(problem, count);
  }
  if (has_totals) totals.add_to(sums);
  wait_for_previous_grid(launch);

  with_elements<T>(output.matrix, [&](auto* out) {
    out += output.base(place.split.index, place.batch) + (first_row + group * kRows) * output.matrix.row_stride +
           own_feature;
#pragma unroll
    for (int r = 0; r < kRows; ++r, out += output.matrix.row_stride) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        if (r < own_rows && k < own_features) out[k * layout.vectors] = sums[r][k];
      }
    }
  });
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientTiles& config) {
  with_gradient_metric(job.problem(), [&](auto metric) {
    using Metric = decltype(metric);
    const Layout layout{config.groups, config.vectors};
    start(gradient_tiles<Metric>, job, job.pass.shared_bytes, job.task(), job.launch, job.output(), metric, layout,
          DenseLayout::of(job.problem()));
  });
}

}  // namespace cdist::cuda
