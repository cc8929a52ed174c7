// Both Euclidean gradients of low-dimensional rows, in one read of grad_output. The distances are recomputed.
//
//   term[i][j] = grad_output[i][j] * (x[i] - y[j]) / |x[i] - y[j]|
//   gradient of x[i] = sum over j,   of y[j] = -sum over i
//
// A block owns a tile of pairs and writes both partial gradients to the workspace. A thread keeps a few rows of y and
// their sums in registers and loops over the tile's rows of x. The sums for x are reduced across the warp through
// shared memory. A tile that may have overflowed or underflowed is recomputed with every pair rescaled.
// Error: at most kGradientRun + 30 roundings of the sum of the terms' magnitudes.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// The fast path, which is correct if every coordinate passes is_valid and the sums are finite. A nonzero sum of squares
// is then far above the constant that keeps equal rows finite, and the weights, scaled by 2^32, cannot underflow.
template <class T>
struct FastTerm {
  static constexpr int kRowsAtOnce = 4;
  static constexpr T kLift = 0x1p32, kSmallest = sizeof(T) == 4 ? 0x1p-26 : 0x1p-400, kLargest = 0x1p30;
  T slope, offset, unit;

  __device__ __forceinline__ explicit FastTerm(bool squared)
      : slope(squared ? 0 : kLift), offset(squared ? 2 : 0), unit(squared ? 1 : 1 / kLift) {}
  static __device__ __forceinline__ bool is_valid(T coordinate) {
    return coordinate == 0 || (magnitude(coordinate) >= kSmallest && magnitude(coordinate) <= kLargest);
  }

  // The term is the returned value times the difference t, which a Term may modify.
  template <int kWidth>
  __device__ __forceinline__ T grad_coefficient(T grad_output, T (&t)[kWidth]) const {
    T sum = RealTraits<T>::kMinNormal;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) sum += t[k] * t[k];
    return grad_output * (reciprocal_root(sum) * slope + offset);
  }
};

template <class T>
struct RescaledTerm {
  static constexpr int kRowsAtOnce = 1;
  bool squared;
  T unit = 1;

  static __device__ __forceinline__ bool is_valid(T) { return true; }

  template <int kWidth>
  __device__ __forceinline__ T grad_coefficient(T grad_output, T (&t)[kWidth]) const {
    T largest = 0, sum = 0;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) largest = Chebyshev<T>().accumulate(largest, t[k], T(0));
    const T factor = squared ? T(2) : Euclidean<T>::scale(largest).factor;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      t[k] *= factor;
      sum += t[k] * t[k];
    }
    const T inverse_length = squared ? T(1) : reciprocal_root(sum);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) t[k] = t[k] == 0 ? T(0) : grad_output * (t[k] * inverse_length);
    return 1;
  }
};

template <class T>
__device__ __forceinline__ T sum_of_lanes(const T* values) {
  constexpr int kWidth = kVectorWidth<T>;
  T sums[kWidth], next[kWidth];
  load_vector<kWidth>(sums, values);
#pragma unroll
  for (int first = kWidth; first < kWarp; first += kWidth) {
    load_vector<kWidth>(next, values + first);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] += next[e];
  }
#pragma unroll
  for (int e = 1; e < kWidth; ++e) sums[0] += sums[e];
  return sums[0];
}

template <class T, int kWidth, int kCols>
struct LowDimTile {
  static constexpr int kPitch = round_up(kWidth, kVectorWidth<T>);
  // Wider rows leave room for fewer of them in shared memory.
  static constexpr int kRowBytes = kWidth * sizeof(T);
  static constexpr int kBand = kGradientRun / (kRowBytes <= 48 ? 1 : kRowBytes <= 64 ? 2 : 4);
  static constexpr int kMaxRowsSummed = kRowBytes <= 64 ? 4 : 2;

  // Shared memory holds a band of rows of x, followed by one WarpSums for each warp.
  using Band = T[kBand][kPitch];
  struct alignas(plan::kVectorBytes) WarpSums {
    T by_lane[kMaxRowsSummed * kWidth][kWarp + kVectorWidth<T>];
    T of_band[kBand * kWidth];
  };
  static constexpr int shared_bytes(int warps) { return sizeof(Band) + warps * sizeof(WarpSums); }

  const Problem& problem;
  Band& band;
  WarpSums* warp_sums;
  BatchOffsets at;
  int64_t first_row, own_col;  // a thread's columns are kWarp apart
  int rows, own_cols, features;
  const OutputView &x_partials, &y_partials;  // with null data if not wanted
  int64_t x_offset, y_offset;

  // Out-of-bounds pairs get 0, and so add nothing.
  template <int kCount>
  __device__ __forceinline__ void load_grad_output(T (&values)[kCount][kCols], int row) const {
    const PairMatrix& matrix = problem.grad_output;
    const int64_t corner = at.grad_output + (first_row + row) * matrix.row_stride + own_col * matrix.col_stride;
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

  // Returns whether `term` was valid for all the values that this thread saw.
  template <class Term>
  __device__ __forceinline__ bool run(const Term term) const {
    constexpr int kCount = Term::kRowsAtOnce, kSummed = min(kCount, +kMaxRowsSummed);
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    bool valid = true;
    T y[kCols][kWidth], y_sums[kCols][kWidth] = {};
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const T* source = row_of<T>(problem.y, at.y, own_col + c * kWarp);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        y[c][k] = c < own_cols && k < features ? source[k] : T(0);
        valid &= Term::is_valid(y[c][k]);
      }
    }

    auto& lane_sums = warp_sums[warp].by_lane;
    const auto add_row = [&](int row, int slot, const T(&grad_output)[kCols]) {
      T x[kPitch], x_sums[kWidth];
#pragma unroll
      for (int k = 0; k < kPitch; k += kVectorWidth<T>) load_vector<kVectorWidth<T>>(x + k, &band[row][k]);
#pragma unroll
      for (int c = 0; c < kCols; ++c) {
        T t[kWidth];
#pragma unroll
        for (int k = 0; k < kWidth; ++k) t[k] = x[k] - y[c][k];
        const T weight = term.grad_coefficient(grad_output[c], t);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          x_sums[k] = c == 0 ? weight * t[k] : x_sums[k] + weight * t[k];
          y_sums[c][k] -= weight * t[k];
        }
      }
#pragma unroll
      for (int k = 0; k < kWidth; ++k) lane_sums[slot * kWidth + k][lane] = x_sums[k];
    };

    Totals<T, kCols, kWidth> totals;
    T next[kCount][kCols];
    load_grad_output(next, 0);
#pragma unroll 1
    for (int top = 0; top < rows; top += kBand) {
      const int band_rows = min(rows - top, +kBand);
      if (top > 0 && top % kGradientRun == 0) totals.absorb(y_sums, top == kGradientRun);
#pragma unroll 2
      for (int e = threadIdx.x; e < kBand * kPitch; e += blockDim.x) {
        const int row = e / kPitch, k = e % kPitch;
        const T value = row < band_rows && k < features ? row_of<T>(problem.x, at.x, first_row + top + row)[k] : T(0);
        band[row][k] = value;
        valid &= Term::is_valid(value);
      }
      __syncthreads();

#pragma unroll 1
      for (int row = 0; row < band_rows; row += kCount) {
        T grad_output[kCount][kCols];
        memcpy(grad_output, next, sizeof(next));
        load_grad_output(next, top + row + kCount);
#pragma unroll
        for (int done = 0; done < kCount; done += kSummed) {
          __syncwarp();
#pragma unroll
          for (int r = 0; r < kSummed; ++r) add_row(row + done + r, r, grad_output[done + r]);
          __syncwarp();
#pragma unroll
          for (int first = 0; first < kSummed * kWidth; first += kWarp) {
            if (first + lane < kSummed * kWidth)
              warp_sums[warp].of_band[(row + done) * kWidth + first + lane] = sum_of_lanes(lane_sums[first + lane]);
          }
        }
      }
      __syncthreads();

      for (int e = threadIdx.x; x_partials.matrix.data && e < band_rows * kWidth; e += blockDim.x) {
        T sum = 0;
#pragma unroll 1
        for (int w = 0; w < blockDim.x / kWarp; ++w) sum += warp_sums[w].of_band[e];
        valid &= is_finite(sum);
        if (e % kWidth < features)
          store(x_partials.matrix, x_offset + ((top + e / kWidth) * features + e % kWidth), sum * term.unit);
      }
    }

    if (rows > kGradientRun) totals.add_to(y_sums);
    if (!y_partials.matrix.data) return valid;
    with_elements<T>(y_partials.matrix, [&](auto* out) {
      out += y_offset;
#pragma unroll
      for (int e = 0; e < kCols * kWidth; ++e) {
        const int c = e / kWidth, k = e % kWidth;
        if (c >= own_cols || k >= features) continue;
        valid &= is_finite(y_sums[c][k]);
        out[c * kWarp * features + k] = y_sums[c][k] * term.unit;
      }
    });
    return valid;
  }
};

template <class T, int kWidth, int kCols>
__global__ void __launch_bounds__(plan::kLowDimThreads, plan::low_dim_blocks_per_sm(kWidth * sizeof(T), kCols))
    gradient_low_dim(const __grid_constant__ Problem problem, const Launch launch,
                     const __grid_constant__ OutputView x_partials, const __grid_constant__ OutputView y_partials,
                     int tile_rows) {
  using Tile = LowDimTile<T, kWidth, kCols>;
  extern __shared__ __align__(plan::kVectorBytes) char shared[];

  if (block_is_idle(launch)) return;
  const TilePlace place = TilePlace::of(launch);
  const int tile_cols = blockDim.x * kCols;
  const int64_t first_row = launch.origin.rows + place.row_tile * tile_rows;
  const int64_t first_col = launch.origin.cols + place.col_tile * tile_cols;
  const int64_t own_col = first_col + threadIdx.x / kWarp * kWarp * kCols + threadIdx.x % kWarp;
  const auto offset_in = [&](const OutputView& output, int64_t index, int64_t row) {
    return output.base(index, place.batch) + row * output.matrix.row_stride;
  };
  const Tile tile{problem,
                  *reinterpret_cast<typename Tile::Band*>(shared),
                  reinterpret_cast<typename Tile::WarpSums*>(shared + sizeof(typename Tile::Band)),
                  problem.batch.offsets(place.batch),
                  first_row,
                  own_col,
                  int(min<int64_t>(tile_rows, problem.rows - first_row)),
                  int(min<int64_t>(kCols, (problem.cols - own_col + kWarp - 1) / kWarp)),
                  int(problem.features),
                  x_partials,
                  y_partials,
                  offset_in(x_partials, first_col / tile_cols, first_row),
                  offset_in(y_partials, first_row / tile_rows, own_col)};

  const bool squared = problem.metric.squared;
  if (!__syncthreads_and(tile.run(FastTerm<T>(squared)))) tile.run(RescaledTerm<T>{squared});
}

OutputView partials_of(const Job& job, const plan::GradientLowDim& config, int side) {
  const Vjp& task = job.plan.tasks[side];
  const std::optional<Slot>& slot = config.partials[side];
  return OutputView::of_box(slot ? slot->in<char>(job.workspace) : task.gradient.data,
                            slot ? task.problem.real : task.gradient.dtype, {},
                            {task.problem.batch.count, task.problem.rows, task.problem.features});
}

template <class T, int kWidth, int kCols>
void launch_instance(const Job& job, const plan::GradientLowDim& config) {
  using Tile = LowDimTile<T, kWidth, kCols>;
  static_assert(Tile::shared_bytes(plan::kLowDimThreads / kWarp) <= plan::kDefaultSharedBytes);
  start(gradient_low_dim<T, kWidth, kCols>, job, Tile::shared_bytes(job.launch.threads / kWarp), job.problem(),
        job.launch, partials_of(job, config, 0), partials_of(job, config, 1), int(job.pass.tile.rows));
}

template <class T>
void launch_for(const Job& job, const plan::GradientLowDim& config) {
  with_index<plan::kLowDimWidthCount>(config.width_index, [&](auto index) {
    constexpr int kWidth = plan::low_dim_width(decltype(index)::value), kRowBytes = kWidth * sizeof(T);
    if constexpr (plan::low_dim_has_one_col(kRowBytes)) {
      if (config.thread_cols == 1) return launch_instance<T, kWidth, 1>(job, config);
    }
    launch_instance<T, kWidth, plan::low_dim_thread_cols(kRowBytes)>(job, config);
  });
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientLowDim& config) {
  if (job.problem().real == Dtype::float64) return launch_for<double>(job, config);
  launch_for<float>(job, config);
}

}  // namespace cdist::cuda
