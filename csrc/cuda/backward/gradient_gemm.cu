// The Euclidean gradient of one side by a guarded GEMM. With a and b the centred rows, and w = grad_output / distance:
//
//   gradient[i] = a[i] * (sum over j of w[i][j]) - sum over j of w[i][j] * b[j]
//
// A block owns 128 rows by one tile of features, and loops over one split of the rows of y. A warp owns 16 of the
// block's rows. The weights are computed in registers, scaled per row, and passed to the MMAs as the A operand. Pairs
// that fail the guard, or whose weight is near overflow or underflow, are left out of the GEMM and added directly.
// docs/accuracy.md derives the error bound.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/pipeline.cuh"
#include "cuda/backward/direct_sums.cuh"
#include "cuda/backward/pair_reader.cuh"
#include "cuda/backward/pair_weights.cuh"
#include "cuda/backward/weighted_sums.cuh"
#include "cuda/mainloop/operands.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kWarpRows;

template <Format kFormat, class Layout, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, 1)
    gradient_gemm(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output,
                  const Operands<T> operands, T guard_share, int stages, int planned_window_stages) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStep = plan::step_rows(kFormat), kOwn = kStep / 4, kFeatures = plan::tile_features(kFormat);
  constexpr int kRun = WeightedSums<kFormat>::kStepsInRun;
  extern __shared__ __align__(plan::kPackedTileAlignment) char shared[];
  // The barriers lie in the padding between two stages, since a separate variable would leave no room for a third.
  static_assert(plan::kStepBytes + sizeof(PipelineBarriers) <= plan::kGradientStageBytes);
  auto& barriers = *reinterpret_cast<PipelineBarriers*>(shared + plan::direct_sums_bytes(kFormat) + plan::kStepBytes);

  const Problem& problem = vjp.problem;
  const TilePlace place = TilePlace::of(launch);
  const int warp = uniform(threadIdx.x / kWarp), steps = place.split.length;
  const int64_t top = place.row_tile * plan::kGemmTile + warp * kWarpRows, first_feature = place.col_tile * kFeatures;
  const int64_t feature_tiles = (problem.features + kFeatures - 1) / kFeatures;
  const int64_t first_tile = (blockIdx.z * feature_tiles + place.col_tile) * (operands.y.slots / kStep) +
                             place.split.index * launch.split_length;
  Pipeline<1, plan::kStepBytes, plan::kGradientStageBytes> pipeline(
      shared + plan::direct_sums_bytes(kFormat), barriers, stages, steps,
      {operands.y.packed_tiles + first_tile * plan::kStepBytes});
  DirectSums<T, kFeatures> direct(reinterpret_cast<T*>(shared) + warp * kWarpRows * kFeatures);

  StepPlace at(vjp, place.batch, place.split.begin, kStep);
  Window window{launch.origin.rows + top, at.col, int(min<int64_t>(launch.size.rows - top, kWarpRows)),
                problem.batch.offsets(at.batch)};
  const RowStats<T>* x_stats = operands.x.stats + blockIdx.z * operands.x.slots + top + sum_row(0);
  const Guard<T> guard{guard_share,
                       {guard_share * x_stats[0].norm, guard_share * x_stats[8].norm},
                       {sum_row(0) < window.rows, sum_row(2) < window.rows}};

  const int window_stages = Layout::stages(planned_window_stages);
  const int grad_output_bytes = window_stages * plan::window_bytes(kStep, size_of(problem.grad_output.dtype));
  const int distance_bytes = window_stages * plan::window_bytes(kStep, size_of(problem.distances.dtype));
  char* windows = shared + plan::direct_sums_bytes(kFormat) + (stages - 1) * plan::kGradientStageBytes +
                  plan::kStepBytes + warp * (grad_output_bytes + distance_bytes);
  PairReader<T, kOwn, Layout> grad_output_reader(problem.grad_output, windows, window_stages);
  PairReader<T, kOwn, Layout> distance_reader(problem.distances, windows + grad_output_bytes, window_stages);
  const auto copy_next = [&] {
    grad_output_reader.copy();
    distance_reader.copy();
    commit_copies();
  };

  WeightedSums<kFormat> weighted_sums;
  [[maybe_unused]] Totals<T, 1, kRun ? kWarpSums : 1> totals;
  std::conditional_t<kFormat == Format::fp16, float, double> weight_sums[2] = {};
  const auto take_step = [&](int step) {
    window_stages > 1 ? wait_for_all_groups_but<1>() : wait_for_all_groups_but<0>();
    __syncwarp();
    pipeline.refill(step);
    const char* stage = pipeline.acquire(step);
    Pairs<T, kOwn> pairs;
    const auto read = [&] {
#pragma unroll
      for (int e = 0; e < kOwn; ++e)
        pairs.y_stats[e] = reinterpret_cast<const RowStats<T>*>(stage + plan::kPackedTileBytes)[own_column(e)];
      grad_output_reader.read(pairs.grad_outputs, window, problem.cols);
      distance_reader.read(pairs.distances, window, problem.cols);
    };
    const bool squared = problem.metric.squared;
    bool all_pass;
    // The common case is a separate copy of the code, so that it has no branches.
    if (Layout::kIsKnown && grad_output_reader.is_staged() & distance_reader.is_staged() & !squared) {
      read();
      all_pass = compute_weights<false>(pairs, guard);
    } else {
      read();
      all_pass = squared ? compute_weights<true>(pairs, guard) : compute_weights<false>(pairs, guard);
    }
    const auto take = [&] {
      sum_and_scale(pairs, weight_sums);
      weighted_sums.take(pairs.weights);
    };
    if (__all_sync(kAllLanes, all_pass)) {
      take();
    } else {
      unsigned flagged[2] = {flag_pairs(pairs, guard, 0, squared), flag_pairs(pairs, guard, 1, squared)};
      take();  // goes first, to free the pairs' registers
      if (__any_sync(kAllLanes, flagged[0] | flagged[1]))
        direct.add(flagged, grad_output_reader, distance_reader, problem, window, first_feature);
    }
    weighted_sums.add(shared_address(stage), [&] {
      __syncwarp();
      copy_next();
      grad_output_reader.advance();
      distance_reader.advance();
      window.first_col += kStep;
    });
    pipeline.release();
  };

  // The inner loop stops at the end of a summation run or of a matrix.
#pragma unroll 1
  for (int step = 0; step < steps;) {
    if (step == 0 || window.first_col >= problem.cols) {
      if (step > 0) {
        window.first_col = 0;
        window.at = problem.batch.offsets(++at.batch);
      }
      grad_output_reader.seek(window.at.grad_output, window, problem.cols, steps - step);
      distance_reader.seek(window.at.distances, window, problem.cols, steps - step);
#pragma unroll 1
      for (int ahead = 0; ahead < window_stages; ++ahead) copy_next();
    }
    int end = step + int(min<int64_t>(steps - step, (problem.cols - window.first_col + kStep - 1) / kStep));
    if constexpr (kRun > 0) {
      if (step > 0 && step % kRun == 0) {
        direct.move_into(weighted_sums.sums);
        totals.absorb(weighted_sums.sums, step == kRun);
      }
      end = min(end, (step / kRun + 1) * kRun);
    }
#pragma unroll 1
    do take_step(step);
    while (++step < end);
  }
  weighted_sums.finalize();
  direct.move_into(weighted_sums.sums);
  if constexpr (kRun > 0) {
    if (steps > kRun) totals.add_to(weighted_sums.sums);
  }
  merge_lanes<true>(weight_sums, 4);

  // The epilogue goes through shared memory, so that lanes run along the features.
  const int lane = threadIdx.x % kWarp, features = int(min<int64_t>(kFeatures, problem.features - first_feature));
  const T* negative = direct.hold(weighted_sums.sums);
  const T* centre = operands.centres + blockIdx.z * problem.features + first_feature;
#pragma unroll 2
  for (int row = 0; row < window.rows; ++row) {
    const T weight = __shfl_sync(kAllLanes, T(row < 8 ? weight_sums[0] : weight_sums[1]), row % 8 * 4);
    const T* x = row_of<T>(problem.x, window.at.x, window.first_row + row) + first_feature;
    const int64_t start = output.offset(place.split.index, place.batch, window.first_row + row, first_feature);
    T centred[kFeatures / kWarp];
#pragma unroll
    for (int k = 0; k < kFeatures; k += kWarp) {
      // A row whose pairs were all recomputed has zero weight here, and its coordinates may not be finite.
      centred[k / kWarp] = k + lane < features && weight != 0 ? __ldg(x + k + lane) - __ldg(centre + k + lane) : T(0);
    }
    with_elements<T>(output.matrix, [&](auto* out) {
#pragma unroll
      for (int k = 0; k < kFeatures; k += kWarp) {
        if (k + lane < features)
          out[start + k + lane] = centred[k / kWarp] * weight - negative[row * kFeatures + k + lane];
      }
    });
  }
#endif
}

// The common case, a dense grad_output of the distances' dtype, gets kernels specialized for its layout.
template <Format kFormat, class T>
auto kernel_for(const Job& job, const plan::GradientGemm& config) {
  if constexpr (kFormat != Format::fp64) {
    using Stored = std::conditional_t<kFormat == Format::fp16x3, float, __nv_bfloat16>;
    constexpr Dtype kDtype = kFormat == Format::fp16x3 ? Dtype::float32 : Dtype::bfloat16;
    const PairMatrix &grad_output = job.problem().grad_output, &distances = job.problem().distances;
    if (grad_output.dtype == kDtype && distances.dtype == kDtype &&
        config.window_stages == KnownLayout<Stored, true>::kStages) {
      if (grad_output.col_stride == 1 && distances.col_stride == 1)
        return gradient_gemm<kFormat, KnownLayout<Stored, true>, T>;
      if (grad_output.row_stride == 1 && distances.row_stride == 1)
        return gradient_gemm<kFormat, KnownLayout<Stored, false>, T>;
    }
  }
  return gradient_gemm<kFormat, AnyLayout, T>;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientGemm& config) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(kernel_for<decltype(format)::value, T>(job, config), job, job.pass.shared_bytes, job.task(), job.launch,
          job.output(), operands_of<T>(job), T(config.guard), config.stages, config.window_stages);
  });
}

}  // namespace cdist::cuda
