// Chooses the points on which the GEMM's rows are centred, and gives each row the nearest one.
//
// Pivot 0 is a robust centre of the data, and the others are sampled rows. Any choice gives correct results. A good one
// keeps the centred rows short relative to their distances, so that few pairs fail the guard. The sampled pivots are
// used only if enough of their own pairs would fail the guard with the centre alone.
#include "core/search.h"
#include "cuda/layout/source_rows.cuh"
#include "cuda/mainloop/pivot_tables.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

constexpr int kWarps = plan::kFlatThreads / kWarp;

// A warp samples one feature of 32 rows, and takes their interquartile mean, which is robust to outliers, NaN and inf.
// A median that many rows share is taken exactly, so that padding needs no pivots. The warp also copies its feature of
// the sampled pivots.
template <class T>
__global__ void __launch_bounds__(plan::kFlatThreads)
    find_centres(const __grid_constant__ Vjp vjp, const Launch launch, const Centres<T> centres, bool samples_x) {
  const Problem& problem = vjp.problem;
  const int lane = threadIdx.x % kWarp;
  const int64_t feature = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (feature >= problem.features) return;
  const int64_t batch = (launch.origin.batches + blockIdx.z) * vjp.summed;
  const BatchOffsets at = problem.batch.offsets(batch);
  const int64_t rows = problem.x.segments.real_rows(batch, 0, problem.rows);
  const int64_t cols = problem.y.segments.real_rows(batch, 0, problem.cols);
  // Samples alternate between x and y, and lie `numerator / denominator` of the way through them.
  const auto sample = [&](int64_t numerator, int64_t denominator, T otherwise) {
    if (rows <= 0 || cols <= 0) return otherwise;
    const bool is_of_y = lane % 2 || !samples_x;
    const Points& side = is_of_y ? problem.y : problem.x;
    const int64_t row = (is_of_y ? cols : rows) * numerator / denominator;
    const T value = coordinate_of<T>(side, (is_of_y ? at.y : at.x) + row * side.row_stride + feature,
                                     is_of_y ? problem.y_scaling(at, row) : nullptr);
    return is_finite(value) ? value : otherwise;
  };

  // Inner products depend on the origin, so their rows are not moved.
  const T value = problem.metric.form == Form::product ? T(0) : sample(2 * lane + 1, 2 * kWarp, 0);
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < kWarp; ++other) {
    const T theirs = __shfl_sync(kAllLanes, value, other);
    rank += theirs < value || (theirs == value && other < lane);
  }
  const T median = __shfl_sync(kAllLanes, value, __ffs(__ballot_sync(kAllLanes, rank == kWarp / 2)) - 1);
  T shift[1] = {rank >= kWarp / 4 && rank < 3 * kWarp / 4 ? (value - median) / (kWarp / 2) : T(0)};
  merge_lanes<true>(shift, kWarp);
  const bool is_common = __popc(__ballot_sync(kAllLanes, value == median)) > kWarp / 4;
  const T centre = is_common || !is_finite(median + shift[0]) ? median : median + shift[0];
  if (lane == 0) centres.row(blockIdx.z, 0)[feature] = centre;
  if (!centres.close_pairs) return;

  if (feature == 0 && lane == 0) centres.close_pairs[blockIdx.z] = 0;
#pragma unroll
  for (unsigned pivot = lane; pivot < kPivots; pivot += kWarp) {
    // The jitter keeps the samples from following a period in the data, such as the width of an image.
    constexpr int kJitterBits = 10;
    const unsigned jitter = pivot * pivot * 0x9e3779b9u >> (32 - kJitterBits);
    if (pivot > 0)
      centres.row(blockIdx.z, pivot)[feature] = sample(pivot << kJitterBits | jitter, kPivots << kJitterBits, centre);
  }
}

// A warp computes the squared distance of two pivots in float64, and counts them as a close pair if it is under
// `close_share` of their squared distances to the centre. One so small that a table's entry could underflow is NaN.
template <class T>
__global__ void __launch_bounds__(plan::kFlatThreads)
    compare_pivots(const Centres<T> centres, double* squares, T close_share) {
  const int lane = threadIdx.x % kWarp, i = blockIdx.y, j = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (j > i) return;
  const T *a = centres.row(blockIdx.z, i), *b = centres.row(blockIdx.z, j), *centre = centres.row(blockIdx.z, 0);
  double square[1] = {};
  T norms[1] = {};
  bool differs = false;
#pragma unroll 8
  for (int k = lane; k < centres.features; k += kWarp) {
    const double difference = double(a[k]) - double(b[k]);
    square[0] += difference * difference;
    norms[0] += (a[k] - centre[k]) * (a[k] - centre[k]) + (b[k] - centre[k]) * (b[k] - centre[k]);
    differs |= a[k] != b[k];
  }
  merge_lanes<true>(square, kWarp);
  merge_lanes<true>(norms, kWarp);
  const bool is_tiny = __any_sync(kAllLanes, differs) && square[0] < 1 / (double(kModerate<T>) * kModerate<T>);
  if (lane != 0) return;
  squares += int64_t{blockIdx.z} * kPivots * kPivots;
  squares[i * kPivots + j] = squares[j * kPivots + i] = is_tiny ? NAN : square[0];
  if (j < i && square[0] < close_share * norms[0]) atomicAdd(centres.close_pairs + blockIdx.z, 1);
}

constexpr int kGroup = 8;  // the features whose squares are added as a tree
using plan::kAssignedRows;
// A thread has kOwn rows by kOwn pivots. The block's features are split kSplits ways, so that few rows fill the device.
constexpr int kOwn = 4, kSide = kPivots / kOwn, kSplitThreads = kAssignedRows / kOwn * kSide;
constexpr int kSplits = plan::kFlatThreads / kSplitThreads;
static_assert(kAssignedRows * kSide == plan::kFlatThreads);

// Adds two numbers that are not negative, and returns the exact rounding error.
template <class T>
__device__ __forceinline__ T add_exactly(T& total, T addend) {
  const T smaller = fmin(total, addend), larger = fmax(total, addend);
  total += addend;
  return smaller - (total - larger);
}

// Adds the squared differences of a group to total + error, with a relative error of at most 6 roundings overall.
template <class T>
__device__ __forceinline__ void add_squares(T& total, T& error, const T (&a)[kGroup], const T (&b)[kGroup]) {
  T pairs[kGroup / 2];
#pragma unroll
  for (int k = 0; k < kGroup; k += 2) {
    const T first = a[k] - b[k], second = a[k + 1] - b[k + 1];
    pairs[k / 2] = fma(second, second, k == 0 ? fma(first, first, error) : first * first);
  }
  error = add_exactly(total, (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]));
}

// A block computes the squared distances of its rows to all pivots, and writes each row's nearest pivot. In forward it
// also writes the pivot tables, and only they need accurate sums.
template <Format kFormat, bool kWritesTables, class T>
__global__ void __launch_bounds__(plan::kFlatThreads, sizeof(T) == 4 ? 2 : 1)
    assign_rows(const __grid_constant__ Vjp vjp, const Launch launch, const Centres<T> centres, const double* squares,
                const Operand<T> operand, Side side, bool for_group_min) {
  constexpr int kWidth = kVectorWidth<T>, kStep = 256 / sizeof(T), kRowsAtOnce = plan::kFlatThreads / kStep;
  constexpr int kRowLoads = kAssignedRows / kRowsAtOnce, kLoads = kRowLoads + kPivots / kRowsAtOnce;
  __shared__ __align__(16) union {
    T staged[kAssignedRows + kPivots][kStep + kWidth];  // the rows, and then the pivots
    T partials[kSplits][kAssignedRows][kPivots];
  } shared;
  __shared__ const T* rows[kAssignedRows];
  if (!centres.uses_pivots(blockIdx.z)) return;
  const int64_t first_slot = int64_t{blockIdx.x} * kAssignedRows;
  if (threadIdx.x < kAssignedRows) rows[threadIdx.x] = source_row<kFormat>(vjp, launch, side, first_slot + threadIdx.x);
  __syncthreads();

  T next[kLoads];
  const T* const pivots = centres.row(blockIdx.z, threadIdx.x / kStep);
  const auto load_step = [&](int first) {
    const int k = first + threadIdx.x % kStep;
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const T* row = u < kRowLoads ? rows[u * kRowsAtOnce + threadIdx.x / kStep]
                                   : pivots + (u - kRowLoads) * kRowsAtOnce * centres.features;
      next[u] = k < centres.features && (u >= kRowLoads || row) ? __ldg(row + k) : T(0);
    }
  };
  const auto read_group = [](T(&to)[kGroup], const T* from) {
#pragma unroll
    for (int k = 0; k < kGroup; k += kWidth) load_vector<kWidth>(to + k, from + k);
  };

  const int split = threadIdx.x / kSplitThreads, own_rows = threadIdx.x % kSplitThreads / kSide * kOwn;
  const int own_pivot = threadIdx.x % kSide;
  T totals[kOwn][kOwn] = {}, errors[kOwn][kOwn] = {};
  load_step(0);
#pragma unroll 1
  for (int first = 0; first < centres.features; first += kStep) {
#pragma unroll
    for (int u = 0; u < kLoads; ++u)
      shared.staged[u * kRowsAtOnce + threadIdx.x / kStep][threadIdx.x % kStep] = next[u];
    __syncthreads();
    load_step(first + kStep);
#pragma unroll 1
    for (int k = split * kGroup; k < min(kStep, centres.features - first); k += kSplits * kGroup) {
      T a[kGroup], b[kOwn][kGroup];
#pragma unroll
      for (int c = 0; c < kOwn; ++c) read_group(b[c], &shared.staged[kAssignedRows + c * kSide + own_pivot][k]);
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
        read_group(a, &shared.staged[own_rows + r][k]);
#pragma unroll
        for (int c = 0; c < kOwn; ++c) {
          if constexpr (kWritesTables) {
            add_squares(totals[r][c], errors[r][c], a, b[c]);
          } else {
#pragma unroll
            for (int e = 0; e < kGroup; ++e) totals[r][c] += (a[e] - b[c][e]) * (a[e] - b[c][e]);
          }
        }
      }
    }
    __syncthreads();
  }

  // From here on, a thread has kOwn pivots of one row.
  const int row = threadIdx.x / kSide;
  const auto merge_splits = [&](const T(&own)[kOwn][kOwn], auto add) {
#pragma unroll
    for (int e = 0; e < kOwn * kOwn; ++e)
      shared.partials[split][own_rows + e / kOwn][e % kOwn * kSide + own_pivot] = own[e / kOwn][e % kOwn];
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kSplits * kOwn; ++e)
      add(e % kOwn, shared.partials[e / kOwn][row][e % kOwn * kSide + own_pivot]);
  };
  T total[kOwn] = {}, error[kOwn] = {};
  merge_splits(totals, [&](int c, T partial) { error[c] += add_exactly(total[c], partial); });

  Neighbour<T> nearest{sort_key_of(total[0]), own_pivot};
  const auto offer = [&](Neighbour<T> other) { nearest = other.before(nearest) ? other : nearest; };
#pragma unroll
  for (int c = 1; c < kOwn; ++c) offer({sort_key_of(total[c]), c * kSide + own_pivot});
#pragma unroll
  for (int distance = kSide / 2; distance > 0; distance /= 2)
    offer(
        {__shfl_xor_sync(kAllLanes, nearest.key, distance), __shfl_xor_sync(kAllLanes, int(nearest.index), distance)});
  const int64_t slot = first_slot + row;
  if (own_pivot == 0) operand.cells[blockIdx.z * operand.slots + slot] = nearest.index;

  if constexpr (kWritesTables) {
    __syncthreads();
    merge_splits(errors, [&](int c, T partial) { error[c] += partial; });
    const double* between = squares + (int64_t{blockIdx.z} * kPivots + nearest.index) * kPivots;
    T* table = reinterpret_cast<T*>(operand.tiles_of(blockIdx.z, slot) +
                                    (operand.tile_steps - kTableSteps<T>)*plan::kPackedTileBytes);
    const int in_tile = int(slot % plan::kGemmTile),
              as_col = for_group_min ? packed_row_for_adjacent(in_tile) : in_tile;
    const int place = side == Side::x ? table_place_of_row(in_tile) : as_col;
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const int pivot = c * kSide + own_pivot;
      const T entry = T(double(total[c]) - between[pivot] / 2 + double(error[c]));
      table[table_line(pivot) ^ place] = magnitude(entry) < RealTraits<T>::kMax / 8 ? entry : T(NAN);
    }
  }
}

}  // namespace

void launch_pivots(const Job& job) {
  with_format(job, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using T = RealOf<kFormat>;
    const Operands<T> operands = operands_of<T>(job);
    const Side side = side_of(job);
    if (job.launch.kernel == plan::Kernel::find_centres)
      return start(find_centres<T>, job, 0, job.task(), job.launch, operands.centres, side != Side::y_in_steps);
    const plan::Pivots& pivots = *job.pass.gemm()->pivots;
    double* squares = pivots.squares.in<double>(storage_of_centres(job));
    if (job.launch.kernel == plan::Kernel::compare_pivots)
      return start(compare_pivots<T>, job, 0, operands.centres, squares, T(pivots.close_share));
    // The two float32 formats give the same tables and steps.
    constexpr Format kShared = kFormat == Format::fp16 ? Format::fp16x3 : kFormat;
    start(side == Side::y_in_steps ? assign_rows<kShared, false, T> : assign_rows<kShared, true, T>, job, 0, job.task(),
          job.launch, operands.centres, squares, side == Side::x ? operands.x : operands.y, side,
          std::holds_alternative<Search>(job.plan.job));
  });
}

}  // namespace cdist::cuda
