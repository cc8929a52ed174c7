// Adds to the output of gradient_gemm the terms of the pivots:
//
//   gradient[i] += sum over the pivots c of W[i][c] * (x[i] - c)
//
// W[i][c] is the float64 sum of the weights of the pairs that pass the guard and whose row of y is centred on c.
//
// A block owns a few rows and one group of splits. Each thread first sums the weights of one row, over some of the
// columns, in its own slice of shared memory, and the block adds the slices in a fixed order. A thread then takes one
// feature of kTermRows rows at a time.
// Error: at most 10 roundings of the sum of the terms' magnitudes.
#include "cuda/arch/grid.cuh"
#include "cuda/backward/computed_grad_output.cuh"
#include "cuda/backward/left_out_terms.cuh"
#include "cuda/backward/pair_weights.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kPivots;
using plan::kTermRows;

// A warp reads `warp_rows` rows, so that adjacent lanes read adjacent distances. The block has `sets` such sets of
// rows, and its warps take turns among them.
struct RowSets {
  int warp_rows, sets;

  __device__ __forceinline__ int rows() const { return warp_rows * sets; }
  __device__ __forceinline__ int lanes_in_row() const { return kWarp / warp_rows; }
};

// Leaves each thread's sums in `sums`, as [pivot][thread].
template <class T, class Source>
__device__ __forceinline__ void sum_weights(double* sums, const Vjp& vjp, const Launch& launch, const Operand<T>& y,
                                            const SplitGroup& group, RowSets layout, int step_rows, T guard,
                                            const Source& source) {
  constexpr int kInFlight = 64 / sizeof(T);
  const Problem& problem = vjp.problem;
  const bool squared = problem.metric.squared;
  const int threads = blockDim.x, across = layout.lanes_in_row(), lane = threadIdx.x % kWarp,
            warp = threadIdx.x / kWarp;
  const int64_t in_box = int64_t{blockIdx.x} * layout.rows() + warp % layout.sets * layout.warp_rows + lane / across;
  const int64_t row = launch.origin.rows + min(in_box, launch.size.rows - 1);
  double* const own_sums = sums + threadIdx.x;
  for (int pivot = 0; pivot < kPivots; ++pivot) own_sums[pivot * threads] = 0;
  [[maybe_unused]] ComputedGradOutput computed;
  [[maybe_unused]] SideTerms<1> own_terms;
  if constexpr (Source::kIsComputed) {
    computed = source.of_matrix(problem.batch, launch.origin.batches + blockIdx.z);
    own_terms.load(computed.own, [&](int) { return row; });
  }

  // Each round of this loop covers the group's columns in one matrix.
#pragma unroll 1
  for (int step = 0; step < group.length;) {
    const StepPlace place(vjp, launch.origin.batches + blockIdx.z, group.begin + step, step_rows);
    const BatchOffsets at = problem.batch.offsets(place.batch);
    const int cols = int(min(problem.cols - place.col, int64_t{group.length - step} * step_rows));
    const int64_t slot = blockIdx.z * y.slots + (group.first * launch.split_length + step) * step_rows;
    step += (cols + step_rows - 1) / step_rows;
#pragma unroll 1
    for (int first = warp / layout.sets * kInFlight * across + lane % across; first < cols;
         first += threads / layout.rows() * kInFlight) {
      // Values are converted only after all loads have been issued.
      const auto load_pairs = [&](T(&values)[kInFlight], const PairMatrix& matrix, int64_t base) {
        with_elements<T>(matrix, [&](auto* elements) {
          std::remove_pointer_t<decltype(elements)> stored[kInFlight] = {};
          elements += base + row * matrix.row_stride + (place.col + first) * matrix.col_stride;
          const int jump = across * int(matrix.col_stride);
#pragma unroll
          for (int u = 0; u < kInFlight; ++u, elements += jump) {
            if (first + u * across < cols) stored[u] = __ldg(elements);
          }
#pragma unroll
          for (int u = 0; u < kInFlight; ++u) values[u] = T(stored[u]);
        });
      };
      T grad_outputs[1][kInFlight], distances[1][kInFlight], norms[kInFlight];
      int cells[kInFlight];
      const auto load_stats = [&] {
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          const int64_t own_slot = slot + min(first + u * across, cols - 1);
          norms[u] = __ldg(&y.stats[own_slot].norm);
          cells[u] = __ldg(y.cells + own_slot);
        }
      };
      if constexpr (Source::kIsComputed) {
        load_pairs(distances[0], problem.distances, at.distances);
        SideTerms<kInFlight> col_terms;
        col_terms.load(computed.other, [&](int u) { return place.col + min(first + u * across, cols - 1); });
        computed.fill(grad_outputs, distances, own_terms, col_terms);
        load_stats();  // there are no registers for these earlier
      } else {
        load_stats();
        load_pairs(grad_outputs[0], problem.grad_output, at.grad_output);
        load_pairs(distances[0], problem.distances, at.distances);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const T grad_output = Source::kIsComputed && first + u * across >= cols ? T(0) : grad_outputs[0][u];
        const T distance = distances[0][u];
        const T weight = squared ? weight_of<true>(grad_output, distance) : weight_of<false>(grad_output, distance);
        own_sums[cells[u] * threads] += guarded(weight, distance, min_distance(norms[u], guard, squared));
      }
    }
  }
}

// Replaces the start of each pivot's line of sums with W, as one T for each row of the block.
template <class T>
__device__ __forceinline__ void merge_slices(double* sums, RowSets layout) {
  const int lane = threadIdx.x % kWarp, across = layout.lanes_in_row();
#pragma unroll 1
  for (int pivot = threadIdx.x / kWarp; pivot < kPivots; pivot += blockDim.x / kWarp) {
    double* const line = sums + pivot * blockDim.x;
    double of_set[2] = {};
    for (int thread = lane; thread < blockDim.x; thread += layout.sets * kWarp) {
      of_set[0] += line[thread];
      if (layout.sets > 1) of_set[1] += line[thread + kWarp];
    }
    merge_lanes<true>(of_set, across);
    __syncwarp();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      if (set < layout.sets && lane % across == 0)
        reinterpret_cast<T*>(line)[set * layout.warp_rows + lane / across] = T(of_set[set]);
    }
  }
}

// Adds the terms of one feature to `totals`. With kIsFinite, the totals are right only if they come out finite.
// Otherwise a pivot without weight is skipped, since the coordinates of a row whose pairs were all flagged may be inf.
template <bool kIsFinite, class T>
__device__ __forceinline__ void add_terms(T (&totals)[kTermRows], const T (&x)[kTermRows], const T* weights,
                                          int weight_pitch, const T* pivots, int features) {
  constexpr int kRun = 4, kInFlight = kIsFinite ? 64 / sizeof(T) : kRun, kWidth = kVectorWidth<T>;
  T runs[kTermRows] = {};
#pragma unroll 1
  for (int first = 0; first < kPivots; first += kInFlight) {
    T coordinates[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n, pivots += features) coordinates[n] = __ldg(pivots);
#pragma unroll
    for (int n = 0; n < kInFlight; ++n, weights += weight_pitch) {
      T weight[kTermRows];
#pragma unroll
      for (int r = 0; r < kTermRows; r += kWidth) load_vector<kWidth>(weight + r, weights + r);
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) {
        if (kIsFinite || weight[r] != 0) runs[r] += weight[r] * (x[r] - coordinates[n]);
        if (n % kRun == kRun - 1)
          kIsFinite ? compensated_add_finite(totals[r], runs[r]) : compensated_add(totals[r], runs[r]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kTermRows; ++r) totals[r] += runs[r];
}

template <class T, class Source>
__global__ void __launch_bounds__(plan::kMaxWeightWarps* kWarp, 1)
    pivot_terms(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output, const OutputView rounded,
                const Operands<T> operands, RowSets layout, int group_splits, int step_rows, T guard,
                const __grid_constant__ Source source) {
  extern __shared__ __align__(plan::kVectorBytes) double sums[];
  if (!operands.centres.uses_pivots(blockIdx.z)) return;
  const Problem& problem = vjp.problem;
  const SplitGroup group(launch, group_splits, blockIdx.y);
  sum_weights(sums, vjp, launch, operands.y, group, layout, step_rows, guard, source);
  __syncthreads();
  merge_slices<T>(sums, layout);
  __syncthreads();

  const int64_t top = int64_t{blockIdx.x} * layout.rows(), kept = launch.origin.batches + blockIdx.z;
  const int64_t x_matrix = problem.batch.offsets(kept * vjp.summed).x;
  const int features = operands.centres.features, rows = int(min<int64_t>(layout.rows(), launch.size.rows - top));
#pragma unroll 1
  for (int item = threadIdx.x; item < (rows + kTermRows - 1) / kTermRows * features; item += blockDim.x) {
    const int first = item / features * kTermRows, feature = item % features;
    const int64_t row = launch.origin.rows + top + first;
    const T* const own = row_of<T>(problem.x, x_matrix, row) + feature;
    T* const gradient = static_cast<T*>(output.matrix.data) + output.offset(group.first, kept, row, feature);
    T x[kTermRows], totals[kTermRows];
    const auto add = [&](auto is_finite) {
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) {
        x[r] = first + r < rows ? __ldg(own + r * problem.x.row_stride) : T(0);
        totals[r] = first + r < rows ? gradient[r * features] : T(0);
      }
      add_terms<decltype(is_finite)::value>(totals, x, reinterpret_cast<const T*>(sums) + first,
                                            blockDim.x * sizeof(double) / sizeof(T),
                                            operands.centres.row(blockIdx.z, 0) + feature, features);
    };
    add(std::true_type());
    bool are_finite = true;
#pragma unroll
    for (const T total : totals) are_finite &= is_finite(total);
    if (!are_finite) add(std::false_type());
#pragma unroll
    for (int r = 0; r < kTermRows; ++r) {
      if (first + r >= rows) break;
      gradient[r * features] = totals[r];
      if (rounded.matrix.data) store(rounded.matrix, rounded.offset(0, kept, row + r, feature), totals[r]);
    }
  }
}

}  // namespace

void launch_pivot_terms(const Job& job) {
  const auto& config = std::get<plan::GradientGemm>(job.pass.config);
  const RowSets layout{config.warp_rows, max(kTermRows / config.warp_rows, 1)};
  with_grad_output(job, [&](auto real, const auto& source) {
    using T = decltype(real);
    start(pivot_terms<T, std::decay_t<decltype(source)>>, job, job.launch.threads * kPivots * sizeof(double),
          job.task(), job.launch, job.output(), job.rounded(), operands_of<T>(job), layout, config.pivot_splits,
          plan::step_rows(config.format), T(config.guard), source);
  });
}

}  // namespace cdist::cuda
