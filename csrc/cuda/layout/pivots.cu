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
    const T* row = lane % 2 || !samples_x ? row_of<T>(problem.y, at.y, cols * numerator / denominator)
                                          : row_of<T>(problem.x, at.x, rows * numerator / denominator);
    return rows > 0 && cols > 0 && is_finite(row[feature]) ? row[feature] : otherwise;
  };

  const T value = sample(2 * lane + 1, 2 * kWarp, 0);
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
constexpr int kSide = 16, kOwn = kPivots / kSide;
static_assert(plan::kAssignedRows == kPivots && kSide * kSide == plan::kFlatThreads);

// Adds the squared differences of a group to total + error, with a relative error of at most 6 roundings overall.
template <class T>
__device__ __forceinline__ void add_squares(T& total, T& error, const T (&a)[kGroup], const T (&b)[kGroup]) {
  T pairs[kGroup / 2];
#pragma unroll
  for (int k = 0; k < kGroup; k += 2) {
    const T first = a[k] - b[k], second = a[k + 1] - b[k + 1];
    pairs[k / 2] = fma(second, second, k == 0 ? fma(first, first, error) : first * first);
  }
  const T sum = (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]);
  // The rounding error is found exactly only if the larger number comes first.
  error = fmin(total, sum);
  const T larger = fmax(total, sum);
  total += sum;
  error -= total - larger;
}

// A block computes the squared distances of 64 rows to all pivots, and a thread 4 x 4 of them. It writes each row's
// nearest pivot and, in forward, the row's entries in the pivot tables.
template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::kFlatThreads, sizeof(T) == 4 ? 2 : 1)
    assign_rows(const __grid_constant__ Vjp vjp, const Launch launch, const Centres<T> centres, const double* squares,
                const Operand<T> operand, Side side) {
  constexpr int kWidth = kVectorWidth<T>, kStep = 128 / sizeof(T), kRowsAtOnce = plan::kFlatThreads / kStep;
  constexpr int kLoads = kPivots / kRowsAtOnce;
  __shared__ __align__(16) T staged[2][kPivots][kStep + kWidth];
  __shared__ const T* rows[kPivots];
  if (!centres.uses_pivots(blockIdx.z)) return;
  const int64_t first_slot = int64_t{blockIdx.x} * kPivots;
  if (threadIdx.x < kPivots) rows[threadIdx.x] = source_row<kFormat>(vjp, launch, side, first_slot + threadIdx.x);
  __syncthreads();

  T next[2][kLoads];
  const auto load_step = [&](int first) {
    const int k = first + threadIdx.x % kStep;
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const int r = u * kRowsAtOnce + threadIdx.x / kStep;
      next[0][u] = k < centres.features && rows[r] ? __ldg(rows[r] + k) : T(0);
      next[1][u] = k < centres.features ? __ldg(centres.row(blockIdx.z, r) + k) : T(0);
    }
  };
  const auto read_group = [](T(&to)[kGroup], const T* from) {
#pragma unroll
    for (int k = 0; k < kGroup; k += kWidth) load_vector<kWidth>(to + k, from + k);
  };

  const int own_row = threadIdx.x / kSide, own_pivot = threadIdx.x % kSide;
  T totals[kOwn][kOwn] = {}, errors[kOwn][kOwn] = {};
  load_step(0);
#pragma unroll 1
  for (int first = 0; first < centres.features; first += kStep) {
    __syncthreads();
#pragma unroll
    for (int e = 0; e < 2 * kLoads; ++e)
      staged[e % 2][e / 2 * kRowsAtOnce + threadIdx.x / kStep][threadIdx.x % kStep] = next[e % 2][e / 2];
    __syncthreads();
    load_step(first + kStep);
#pragma unroll 1
    for (int k = 0; k < min(kStep, centres.features - first); k += kGroup) {
      T a[kGroup], b[kOwn][kGroup];
#pragma unroll
      for (int c = 0; c < kOwn; ++c) read_group(b[c], &staged[1][c * kSide + own_pivot][k]);
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
        read_group(a, &staged[0][r * kSide + own_row][k]);
#pragma unroll
        for (int c = 0; c < kOwn; ++c) add_squares(totals[r][c], errors[r][c], a, b[c]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    Neighbour<T> nearest{sort_key_of(totals[r][0]), own_pivot};
    const auto offer = [&](Neighbour<T> other) { nearest = other.before(nearest) ? other : nearest; };
#pragma unroll
    for (int c = 1; c < kOwn; ++c) offer({sort_key_of(totals[r][c]), c * kSide + own_pivot});
#pragma unroll
    for (int distance = kSide / 2; distance > 0; distance /= 2) {
      offer({__shfl_xor_sync(kAllLanes, nearest.key, distance),
             __shfl_xor_sync(kAllLanes, int(nearest.index), distance)});
    }
    const int64_t slot = first_slot + r * kSide + own_row;
    if (own_pivot == 0 && slot < operand.slots) operand.cells[blockIdx.z * operand.slots + slot] = nearest.index;
    if (side == Side::y_in_steps) continue;

    const double* between = squares + (int64_t{blockIdx.z} * kPivots + nearest.index) * kPivots;
    T* table = reinterpret_cast<T*>(operand.tiles_of(blockIdx.z, slot) +
                                    (operand.tile_steps - kTableSteps<T>)*plan::kPackedTileBytes);
    const int in_tile = int(slot % plan::kGemmTile), place = side == Side::x ? table_place_of_row(in_tile) : in_tile;
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const int pivot = c * kSide + own_pivot;
      const T entry = T(double(totals[r][c]) - between[pivot] / 2 + double(errors[r][c]));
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
    double* squares = pivots.squares.in<double>(job.workspace);
    if (job.launch.kernel == plan::Kernel::compare_pivots)
      return start(compare_pivots<T>, job, 0, operands.centres, squares, T(pivots.close_share));
    // The two float32 formats give the same tables and steps.
    constexpr Format kShared = kFormat == Format::fp16 ? Format::fp16x3 : kFormat;
    start(assign_rows<kShared, T>, job, 0, job.task(), job.launch, operands.centres, squares,
          side == Side::x ? operands.x : operands.y, side);
  });
}

}  // namespace cdist::cuda
