// For each row of x and each pivot, sums the weights of the pairs that pass gradient_gemm's guard and whose row of y is
// centred on that pivot. The sums are in float64.
//
// A block owns a few rows and one group of splits. Each thread keeps the sums of one row, over some of the columns, in
// its own slice of shared memory, and the block adds the slices in a fixed order. Adjacent lanes read adjacent
// distances.
#include "cuda/arch/grid.cuh"
#include "cuda/backward/left_out_terms.cuh"
#include "cuda/backward/pair_weights.cuh"

namespace cdist::cuda {
namespace {

using plan::kPivots;

template <class T>
__global__ void __launch_bounds__(plan::kMaxWeightWarps* kWarp, 1)
    sum_weights(const __grid_constant__ Vjp vjp, const Launch launch, const Operands<T> operands,
                const LeftOutTerms<T> left_out, int block_rows, int step_rows, T guard) {
#if __CUDA_ARCH__ >= 800
  constexpr int kInFlight = plan::kWeightsInFlight;
  extern __shared__ double sums[];  // [pivot][thread]
  if (!operands.centres.uses_pivots(blockIdx.z)) return;
  const Problem& problem = vjp.problem;
  const bool squared = problem.metric.squared;
  const SplitGroup group(launch, left_out.group_splits, blockIdx.y);
  const int threads = blockDim.x, across = kWarp / block_rows, lane = threadIdx.x % kWarp;
  const int64_t top = int64_t{blockIdx.x} * block_rows;
  const int64_t row = launch.origin.rows + min(top + lane / across, launch.size.rows - 1);
  double* const own_sums = sums + threadIdx.x;
  for (int pivot = 0; pivot < kPivots; ++pivot) own_sums[pivot * threads] = 0;

  // Each round of this loop covers the group's columns in one matrix.
#pragma unroll 1
  for (int step = 0; step < group.length;) {
    const StepPlace place(vjp, launch.origin.batches + blockIdx.z, group.begin + step, step_rows);
    const BatchOffsets at = problem.batch.offsets(place.batch);
    const int cols = int(min(problem.cols - place.col, int64_t{group.length - step} * step_rows));
    const int64_t slot = blockIdx.z * operands.y.slots + (group.first * launch.split_length + step) * step_rows;
    step += (cols + step_rows - 1) / step_rows;
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * kInFlight * across + lane % across; first < cols;
         first += threads / block_rows * kInFlight) {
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
      T grad_outputs[kInFlight], distances[kInFlight], norms[kInFlight];
      int cells[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int64_t own_slot = slot + min(first + u * across, cols - 1);
        norms[u] = __ldg(&operands.y.stats[own_slot].norm);
        cells[u] = __ldg(operands.y.cells + own_slot);
      }
      load_pairs(grad_outputs, problem.grad_output, at.grad_output);
      load_pairs(distances, problem.distances, at.distances);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const T weight =
            squared ? weight_of<true>(grad_outputs[u], distances[u]) : weight_of<false>(grad_outputs[u], distances[u]);
        own_sums[cells[u] * threads] += guarded(weight, distances[u], min_distance(norms[u], guard, squared));
      }
    }
  }

  __syncthreads();
#pragma unroll 1
  for (int e = threadIdx.x; e < kPivots * block_rows; e += threads) {
    const int r = e % block_rows, pivot = e / block_rows;
    double sum = 0;
    for (int first = r * across; first < threads; first += kWarp) {
      for (int thread = first; thread < first + across; ++thread) sum += sums[pivot * threads + thread];
    }
    left_out.pivot_weights[left_out.item(group.first, blockIdx.z, top + r) * kPivots + pivot] = T(sum);
  }
#endif
}

}  // namespace

void launch_sum_weights(const Job& job) {
  const auto& config = std::get<plan::GradientGemm>(job.pass.config);
  const auto launch_in = [&](auto real) {
    using T = decltype(real);
    start(sum_weights<T>, job, job.launch.threads * kPivots * sizeof(double), job.task(), job.launch,
          operands_of<T>(job), LeftOutTerms<T>(job, config), config.weight_rows, plan::step_rows(config.format),
          T(config.guard));
  };
  job.problem().real == Dtype::float64 ? launch_in(0.0) : launch_in(0.0f);
}

}  // namespace cdist::cuda
