// gradient[i][k] = sum over j of pull(x[i][k], y[j][k], weigh(upstream[i][j], distance[i][j])), for any norm.
//
// A block owns a tile of the gradient and walks one slice of the other side, a step at a time: it stages the step's
// weights and rows of y in shared memory, and each thread adds their terms to its 8 rows of a few features. The tile's
// shape is a run-time choice, so no width wastes more than a few lanes.
// Error: at most kGradientRun + 6 roundings of the sum of the terms' sizes, plus that of the distances.
#include "cuda/arch/memory.cuh"
#include "cuda/backward/cursor.cuh"
#include "cuda/backward/fast_paths.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/sums.cuh"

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

// Returns whether the rule serves all of this thread's pairs.
template <bool kQuick, class Rule, class T>
__device__ __forceinline__ bool stage_weights(const Rule& rule, const Problem& problem, const Window& window,
                                              const Staged<T>& staged) {
  constexpr int kParts = Rule::PairWeight::kSize, kWidth = kVectorWidth<T>;
  // A thread takes one column of one group of rows. Lanes run along whichever axis is adjacent in memory.
  const bool along_cols =
      llabs(problem.upstream.col_stride) <= llabs(problem.upstream.row_stride) || problem.upstream.condensed_rows;
  const int groups = (window.rows + kRows - 1) / kRows, items = (along_cols ? groups : (groups + 3) / 4 * 4) * kStep<T>;
  bool serves = true;
#pragma unroll 1
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    const int col = (along_cols ? item : item / 4) % kStep<T>;
    const int row = kRows * (along_cols ? item / kStep<T> : item / (4 * kStep<T>)*4 + item % 4);
    if (col >= window.count || row >= window.rows) continue;
    T upstream[kRows], distances[kRows];
    const int64_t i = window.first_row + row, j = window.first_col + col;
    load_column(upstream, problem.upstream, window.at.upstream, i, j, window.rows - row);
    if (problem.distances.data) {
      load_column(distances, problem.distances, window.at.distances, i, j, window.rows - row);
    } else {
#pragma unroll
      for (T& distance : distances) distance = 1;
    }
    // The items of a step between them touch every sector of the next one. float64 is slower for it.
    if (kQuick && sizeof(T) == 4 && j + kStep<T> < problem.cols && !problem.upstream.condensed_rows) {
      const int64_t next_row = i + (along_cols ? lesser(col % kRows, window.rows - row - 1) : 0);
      prefetch(problem.upstream, window.at.upstream, next_row, j + kStep<T>);
      if (problem.distances.data) prefetch(problem.distances, window.at.distances, next_row, j + kStep<T>);
    }

    T parts[kParts][kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto weight = rule.weigh(upstream[r], distances[r]);
      if constexpr (kQuick) serves &= rule.serves(weight, upstream[r], distances[r]);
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
  return serves;
}

// A thread copies its own features of every layout.groups-th row, of the `rows` that start at `source`. The tile's last
// feature stands in for those past it.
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
      copy_async(address + k * sizeof(T), source + lesser(vector + k * layout.vectors, features - 1));
  }
}

// Whether the rule serves all that this thread's stage_others has brought.
template <class Rule, class T>
__device__ __forceinline__ bool serves_others(const T* staged, Layout layout, int rows) {
  constexpr int kWidth = kVectorWidth<T>;
#pragma unroll 1
  for (; rows > 0; rows -= layout.groups, staged += layout.groups * layout.vectors * kWidth) {
    T y[kWidth];
    load_vector<kWidth>(y, staged);
    bool serves = true;
#pragma unroll
    for (const T coordinate : y) serves &= Rule::serves_y(coordinate);
    if (!serves) return false;
  }
  return true;
}

// Adds the terms of `count` columns. The pointers are the thread's own rows and features.
template <int kUnroll, class Rule, class T, int kWidth>
__device__ __forceinline__ void add_terms(const Rule& rule, const T (&x)[kRows][kWidth], T (&sums)[kRows][kWidth],
                                          const T* weights, int weight_pitch, const T* others, int other_pitch,
                                          int count) {
  constexpr int kParts = Rule::PairWeight::kSize;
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
        typename Rule::PairWeight weight;
#pragma unroll
        for (int part = 0; part < kParts; ++part) weight.part[part] = parts[part][r];
#pragma unroll
        for (int k = 0; k < kWidth; ++k)
          sums[first + r][k] = rule.pull(sums[first + r][k], x[first + r][k], y[k], weight);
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

template <class Norm>
__global__ void __launch_bounds__(plan::kGradientThreads, 2)
    gradient_tiles(const __grid_constant__ Pull pull, const Launch launch, const Sink sink, const Norm norm,
                   const Layout layout) {
  using T = typename Norm::Real;
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kUnroll = Norm::kKind == NormKind::euclidean ? 8 : Norm::kKind == NormKind::minkowski ? 1 : 4;
  extern __shared__ __align__(plan::kVectorBytes) char shared[];

  if (block_is_idle(launch)) return;
  admit_next_launch(launch);
  const Problem& problem = pull.problem;
  const TilePlace place = TilePlace::of(launch);
  const int tile_rows = layout.groups * kRows, tile_features = layout.vectors * kWidth;
  const int64_t top = place.row_tile * tile_rows, left = place.col_tile * tile_features;
  const int rows = int(lesser<int64_t>(tile_rows, launch.size.rows - top));
  const int features = int(lesser<int64_t>(tile_features, launch.size.cols - left));
  T* const others = reinterpret_cast<T*>(shared);
  const Staged<T> staged{others + kStep<T> * tile_features, others, tile_rows + kWidth};

  // A thread's features lie `vectors` apart, so that global memory is read and written along rows at any alignment.
  // In shared memory they are adjacent.
  const int group = threadIdx.x / layout.vectors, vector = threadIdx.x - group * layout.vectors;
  const int own_rows = rows - group * kRows;
  const int own_features = (features - vector + layout.vectors - 1) / layout.vectors;
  const int64_t first_row = launch.origin.rows + top, own_feature = launch.origin.cols + left + vector;

  Walk walk(pull, place.batch, place.slice.begin);
  T x[kRows][kWidth], sums[kRows][kWidth] = {};
  const T* own = row_of<T>(problem.x, walk.at.x, first_row + group * kRows) + own_feature;
#pragma unroll
  for (int r = 0; r < kRows; ++r, own += problem.x.row_stride) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k)
      x[r][k] = r < own_rows && k < own_features ? __ldg(own + k * layout.vectors) : T(0);
  }

  const Quick<Norm> quick{norm};
  bool may_be_quick = quick.applies();
  if constexpr (kLimitsCoordinates<Quick<Norm>>) {
#pragma unroll
    for (int e = 0; e < kRows * kWidth; ++e) may_be_quick &= quick.serves_x(x[e / kWidth][e % kWidth]);
  }

  const auto add = [&](auto unroll, const auto& rule, int first, int count) {
    if (own_rows <= 0) return;
    add_terms<decltype(unroll)::value>(rule, x, sums, staged.weights + group * kRows, staged.pitch,
                                       staged.others + first * tile_features + vector * kWidth, tile_features, count);
  };
  Totals<T, kRows, kWidth> totals;
  bool folded = false;
#pragma unroll 1
  for (int remaining = place.slice.length, run = 0; remaining > 0;) {
    const int count = int(lesser<int64_t>(lesser(remaining, +kStep<T>), problem.cols - walk.col));
    const Window window{first_row, walk.col, rows, count, walk.at};
    if (run + count > kGradientRun) {
      totals.absorb(sums, !folded);
      folded = true;
      run = 0;
    }
    __syncthreads();
    if (group < layout.groups) {
      const T* y = row_of<T>(problem.y, walk.at.y, walk.col + group) + launch.origin.cols + left;
      stage_others(others + threadIdx.x * kWidth, y, problem.y.row_stride, layout, count - group, vector, features);
    }

    bool serves = may_be_quick && stage_weights<true>(quick, problem, window, staged);
    wait_for_copies();
    if constexpr (kLimitsCoordinates<Quick<Norm>>) {
      if (group < layout.groups)
        serves &= serves_others<Quick<Norm>>(others + threadIdx.x * kWidth, layout, count - group);
    }
    if (__syncthreads_and(serves)) {
      add(std::integral_constant<int, kUnroll>(), quick, 0, count);
    } else {
      // The norm's own weights have up to twice the parts, so half a step fills their room.
      static_assert(Norm::PairWeight::kSize <= 2 * Quick<Norm>::PairWeight::kSize);
#pragma unroll 1
      for (int first = 0; first < count; first += kStep<T> / 2) {
        const Window half{first_row, walk.col + first, rows, lesser(count - first, kStep<T> / 2), walk.at};
        __syncthreads();
        stage_weights<false>(norm, problem, half, staged);
        __syncthreads();
        add(std::integral_constant<int, 1>(), norm, first, half.count);
      }
    }
    run += count;
    remaining -= count;
    walk.advance(problem, count);
  }
  if (folded) totals.add_to(sums);
  outlast_previous_launch(launch);

  with_elements<T>(sink.matrix, [&](auto* out) {
    out +=
        sink.base(place.slice.index, place.batch) + (first_row + group * kRows) * sink.matrix.row_stride + own_feature;
#pragma unroll
    for (int r = 0; r < kRows; ++r, out += sink.matrix.row_stride) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        if (r < own_rows && k < own_features) out[k * layout.vectors] = sums[r][k];
      }
    }
  });
}

}  // namespace

void launch_gradient_tiles(const Job& job, const Sink& sink) {
  with_gradient_norm(job.task.problem, [&](auto norm) {
    using Norm = decltype(norm);
    const Layout layout{int(job.pass.tile.rows / kRows), int(job.pass.tile.cols / kVectorWidth<typename Norm::Real>)};
    start(gradient_tiles<Norm>, job, job.pass.shared_bytes, job.task, job.launch, sink, norm, layout);
  });
}

}  // namespace cdist::cuda
