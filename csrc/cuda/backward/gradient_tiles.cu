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
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

constexpr int kRows = plan::kGradientRows;

template <class T>
inline constexpr int kStep = plan::kGradientStepBytes / sizeof(T);

// A block is `groups` groups of rows by `vectors` threads along the features.
struct Layout {
  int groups, vectors;
};

// The pairs of one step: the block's rows by `count` columns.
struct Window {
  int64_t first_row, first_col;
  int rows, count;
  BatchOffsets at;
};

// Weights are staged as [column][part][row].
template <class T>
struct Staged {
  T *weights, *others;
  int pitch;
};

// Loads the first `rows` of a group's rows in one column. The others get 0.
template <class T>
__device__ __forceinline__ void load_column(T (&values)[kRows], const PairMatrix& matrix, int64_t base, int64_t row,
                                            int64_t col, int rows) {
  if (matrix.condensed_rows) {
    T gathered[kRows];
#pragma unroll 1
    for (int r = 0; r < kRows; ++r) {
      gathered[r] = r < rows && row + r != col ? load<T>(matrix, base + matrix.offset(row + r, col)) : T(0);
    }
    memcpy(values, gathered, sizeof(values));
    return;
  }
  with_elements<T>(matrix, [&](const auto* source) {
    source += base + row * matrix.row_stride + col * matrix.col_stride;
#pragma unroll
    for (int r = 0; r < kRows; ++r, source += matrix.row_stride) values[r] = r < rows ? T(__ldg(source)) : T(0);
  });
}

__device__ __forceinline__ void prefetch(const PairMatrix& matrix, int64_t base, int64_t row, int64_t col) {
  const int64_t offset = base + row * matrix.row_stride + col * matrix.col_stride;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(matrix.data) + offset * size_of(matrix.dtype)));
}

// Returns whether the rule is valid for all of this thread's pairs.
template <bool kFast, class Rule, class T>
__device__ __forceinline__ bool stage_weights(const Rule& rule, const Problem& problem, const Window& window,
                                              const Staged<T>& staged) {
  constexpr int kParts = Rule::Coefficient::kSize, kWidth = kVectorWidth<T>;
  // A thread takes one column of one group of rows. Lanes run along whichever axis is adjacent in memory.
  const bool along_cols = llabs(problem.grad_output.col_stride) <= llabs(problem.grad_output.row_stride) ||
                          problem.grad_output.condensed_rows;
  const int groups = (window.rows + kRows - 1) / kRows, items = (along_cols ? groups : (groups + 3) / 4 * 4) * kStep<T>;
  bool is_valid = true;
#pragma unroll 1
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    const int col = (along_cols ? item : item / 4) % kStep<T>;
    const int row = kRows * (along_cols ? item / kStep<T> : item / (4 * kStep<T>)*4 + item % 4);
    if (col >= window.count || row >= window.rows) continue;
    T grad_output[kRows], distances[kRows];
    const int64_t i = window.first_row + row, j = window.first_col + col;
    load_column(grad_output, problem.grad_output, window.at.grad_output, i, j, window.rows - row);
    if (problem.distances.data) {
      load_column(distances, problem.distances, window.at.distances, i, j, window.rows - row);
    } else {
#pragma unroll
      for (T& distance : distances) distance = 1;
    }
    // Together, the items of a step prefetch every sector of the next step. In float64 this prefetch is a slowdown.
    if (kFast && sizeof(T) == 4 && j + kStep<T> < problem.cols && !problem.grad_output.condensed_rows) {
      const int64_t next_row = i + (along_cols ? min(col % kRows, window.rows - row - 1) : 0);
      prefetch(problem.grad_output, window.at.grad_output, next_row, j + kStep<T>);
      if (problem.distances.data) prefetch(problem.distances, window.at.distances, next_row, j + kStep<T>);
    }

    T parts[kParts][kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto weight = rule.grad_coefficient(grad_output[r], distances[r]);
      if constexpr (kFast) is_valid &= rule.is_valid(weight, grad_output[r], distances[r]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) parts[part][r] = weight.part[part];
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int r = 0; r < kRows; r += kWidth) {
        store_vector<kWidth>(staged.weights + (col * kParts + part) * staged.pitch + row + r, parts[part] + r);
      }
    }
  }
  return is_valid;
}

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
                   const Layout layout) {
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

    bool is_valid = may_be_fast && stage_weights<true>(fast, problem, window, staged);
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
    start(gradient_tiles<Metric>, job, job.pass.shared_bytes, job.task(), job.launch, job.output(), metric, layout);
  });
}

}  // namespace cdist::cuda
