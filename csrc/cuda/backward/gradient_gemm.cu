// The Euclidean gradient of one side by a guarded GEMM. With a and b the centred rows, and w = grad_output / distance:
//
//   gradient[i] = a[i] * (sum over j of w[i][j]) - sum over j of w[i][j] * b[j]
//
// If the rows of y are centred on different pivots, only the second sum is made here. pivot_terms then adds the
// first. recompute_gradient adds the pairs that fail the guard or whose weight is near overflow or underflow.
//
// A block owns 128 rows by up to 256 features, and loops over one split of the rows of y. A warp owns 16 of the
// block's rows. The weights are computed in registers, scaled per row, and passed to the MMAs as the A operand.
// In a reduction, grad_output itself is computed there too. docs/accuracy.md derives the error bound.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/pipeline.cuh"
#include "cuda/backward/computed_grad_output.cuh"
#include "cuda/backward/left_out_terms.cuh"
#include "cuda/backward/pair_weights.cuh"
#include "cuda/backward/weighted_sums.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kWarpRows;

template <Format kFormat, class Layout, class DistanceLayout, class T, class Source = StoredGradOutput,
          int kSubtiles = plan::max_subtiles(kFormat)>
__global__ void __launch_bounds__(plan::kGemmThreads, kSubtiles == 1 ? 2 : 1)
    gradient_gemm(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output,
                  const OutputView rounded, const Operands<T> operands, const LeftOutTerms left_out, int tile_subtiles,
                  int stages, int planned_window_stages, const __grid_constant__ Source source) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStep = plan::step_rows(kFormat), kOwn = kStep / 4;
  constexpr int kRun = WeightedSums<kFormat, kSubtiles>::kStepsInRun;
  extern __shared__ __align__(plan::kPackedTileAlignment) char shared[];
  __shared__ PipelineBarriers barriers;

  const Problem& problem = vjp.problem;
  const TilePlace place = TilePlace::of(launch);
  const int warp = uniform(threadIdx.x / kWarp), steps = place.split.length;
  const int tile_features = tile_subtiles * plan::kSubtileFeatures, first_feature = int(place.col_tile) * tile_features;
  const int features = min(tile_features, int(problem.features) - first_feature);
  const int subtiles = (features + plan::kSubtileFeatures - 1) / plan::kSubtileFeatures;
  const int step_bytes = plan::step_bytes(kFormat, tile_subtiles), stage_bytes = plan::kStepPadding + step_bytes;
  const int64_t top = place.row_tile * plan::kGemmTile + warp * kWarpRows;
  const int64_t feature_tiles = (int(problem.features) + tile_features - 1) / tile_features;
  const int64_t first_step = (blockIdx.z * feature_tiles + place.col_tile) * (operands.y.slots / kStep) +
                             place.split.index * launch.split_length;
  Pipeline<1> pipeline(shared + plan::kStepPadding, barriers, stages, steps,
                       {operands.y.packed_tiles + first_step * step_bytes}, step_bytes, step_bytes, stage_bytes);

  StepPlace at(vjp, place.batch, place.split.begin, kStep);
  Window window{launch.origin.rows + top, at.col, int(min<int64_t>(launch.size.rows - top, kWarpRows)),
                problem.batch.offsets(at.batch)};
  const bool has_row[2] = {sum_row(0) < window.rows, sum_row(2) < window.rows};
  // Every feature tile finds the same flags. In the first, two lanes of each quad write those of its two rows.
  const bool is_odd = threadIdx.x % 2,
             writes_flags = place.col_tile == 0 && threadIdx.x % 4 < 2 && (is_odd ? has_row[1] : has_row[0]);
  const int64_t flag_item = left_out.item(place.split.index, blockIdx.z, top + sum_row(2 * is_odd));
  uint32_t* const masks = left_out.masks + flag_item * left_out.mask_pitch;
  int first_flagged = left_out.kNoStep;

  const int window_stages = Layout::stages(planned_window_stages);
  const int grad_output_bytes =
      window_stages * (Source::kIsComputed ? plan::kComputedWindowBytes
                                           : plan::window_bytes(kStep, size_of(problem.grad_output.dtype)));
  const int distance_bytes = window_stages * plan::window_bytes(kStep, size_of(problem.distances.dtype));
  char* windows = shared + stages * stage_bytes + warp * (grad_output_bytes + distance_bytes);
  auto grad_output_reader = [&] {
    if constexpr (Source::kIsComputed) {
      __shared__ ComputedGradOutput computed;  // the loop has no registers to spare
      if (threadIdx.x == 0) computed = source.of_matrix(problem.batch, place.batch);
      __syncthreads();
      return GradOutputComputer(computed, windows);
    } else {
      return PairReader<T, kOwn, Layout>(problem.grad_output, windows, window_stages);
    }
  }();
  PairReader<T, kOwn, DistanceLayout> distance_reader(problem.distances, windows + grad_output_bytes, window_stages);
  const auto copy_next = [&] {
    grad_output_reader.copy();
    distance_reader.copy();
    commit_copies();
  };

  WeightedSums<kFormat, kSubtiles> weighted_sums;
  [[maybe_unused]] Totals<T, kSubtiles, kRun ? kSubtileSums : 1> totals;
  std::conditional_t<kFormat == Format::fp16, float, double> weight_sums[2] = {};
  const auto take_step = [&](int step) {
    window_stages > 1 ? wait_for_all_groups_but<1>() : wait_for_all_groups_but<0>();
    __syncwarp();
    pipeline.refill(step);
    const char* stage = pipeline.acquire(step);
    Pairs<T, kOwn> pairs;
    const auto read = [&] {
#pragma unroll
      for (int e = 0; e < kOwn; ++e) pairs.columns[e] = reinterpret_cast<const ColumnStats<T>*>(stage)[own_column(e)];
      if constexpr (!Source::kIsComputed) grad_output_reader.read(pairs.grad_outputs, window, problem.cols);
      distance_reader.read(pairs.distances, window, problem.cols);
      if constexpr (Source::kIsComputed) grad_output_reader.compute(pairs.grad_outputs, pairs.distances, window);
    };
    const bool squared = problem.metric.squared;
    Verdict verdict;
    // The common case is a separate copy of the code, so that it has no branches.
    bool is_common = false;
    if constexpr (Layout::kIsKnown && !Source::kIsComputed)
      is_common = grad_output_reader.is_staged() & distance_reader.is_staged() & !squared;
    if (is_common) {
      read();
      verdict = try_weights<false>(pairs, has_row);
    } else {
      read();
      verdict = squared ? try_weights<true>(pairs, has_row) : try_weights<false>(pairs, has_row);
    }
    unsigned flagged[2] = {};
    const bool all_pass = __all_sync(kAllLanes, verdict.are_in_range & verdict.are_far);
    if (!all_pass)
      __all_sync(kAllLanes, verdict.are_in_range) ? flag_close_pairs(pairs, flagged)
                                                  : flag_any_pairs(pairs, squared, flagged);
    sum_and_scale(pairs, weight_sums);
    weighted_sums.take(pairs.weights);
    weighted_sums.add(shared_address(stage) + plan::kColumnStatsBytes, subtiles, [&] {
      __syncwarp();
      copy_next();
      grad_output_reader.advance();
      distance_reader.advance();
      window.first_col += kStep;
      if (place.col_tile > 0) return;
      const uint32_t mask = all_pass ? 0 : gather_row_mask(flagged);
      if (mask) first_flagged = min(first_flagged, step);
      if (writes_flags && step >= first_flagged) masks[step] = mask;
    });
    pipeline.release();
  };

  // The inner loop stops at the end of a summation run or of a matrix. A computed grad_output has only one matrix.
#pragma unroll 1
  for (int step = 0; step < steps;) {
    if (step == 0 || (!Source::kIsComputed && window.first_col >= problem.cols)) {
      if (!Source::kIsComputed && step > 0) {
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
      if (step > 0 && step % kRun == 0) totals.absorb(weighted_sums.sums, step == kRun, subtiles);
      end = min(end, (step / kRun + 1) * kRun);
    }
#pragma unroll 1
    do take_step(step);
    while (++step < end);
  }
  if constexpr (Source::kIsComputed) wait_for_copies();  // those past the last step
  weighted_sums.finalize();
  if constexpr (kRun > 0) {
    if (steps > kRun) totals.add_to(weighted_sums.sums, subtiles);
  }
  merge_lanes<true>(weight_sums, 4);

  if (writes_flags) left_out.first_steps[flag_item] = first_flagged;

  const T* centre = operands.centres.row(blockIdx.z, 0) + first_feature;
  const bool uses_pivots = operands.centres.uses_pivots(blockIdx.z);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (!has_row[h]) continue;
    const int64_t row = window.first_row + sum_row(2 * h);
    const T weight = uses_pivots ? T(0) : T(weight_sums[h]);
    const T* x = row_of<T>(problem.x, window.at.x, row) + first_feature;
    T* out = static_cast<T*>(output.matrix.data) + output.offset(place.split.index, place.batch, row, first_feature);
    // The loop over a subtile has no branches, so that its loads overlap. Features past the end read the last one.
    const auto for_each_sum = [&](auto visit) {
#pragma unroll
      for (int s = 0; s < kSubtiles; ++s) {
        if (s > 0 && s >= subtiles) break;
#pragma unroll
        for (int e = 0; e < kSubtileSums; ++e) {
          if (e / 2 % 2 == h) visit(weighted_sums.sums[s][e], s * plan::kSubtileFeatures + sum_col(e));
        }
      }
    };
    for_each_sum([&](T& sum, int k) {
      const T centred = __ldg(x + min(k, features - 1)) - __ldg(centre + min(k, features - 1));
      // A row whose pairs were all flagged has zero weight here, and its coordinates may not be finite.
      sum = (weight != 0 ? centred : T(0)) * weight - sum;
    });
    for_each_sum([&](T sum, int k) {
      if (k < features) out[k] = sum;
    });
    if (Source::kIsComputed || !rounded.matrix.data) continue;
    with_elements<T>(rounded.matrix, [&](auto* result) {
      result += rounded.offset(0, place.batch, row, first_feature);
      for_each_sum([&](T sum, int k) {
        if (k < features) result[k] = sum;
      });
    });
  }
#endif
}

// Null unless both matrices are dense along the same axis, and have these element types.
template <Format kFormat, class GradOutput, class Distance, class T>
auto kernel_for_dense(const Problem& problem) -> decltype(&gradient_gemm<kFormat, AnyLayout, AnyLayout, T>) {
  const PairMatrix &grad_output = problem.grad_output, &distances = problem.distances;
  if (grad_output.dtype != kDtypeOf<GradOutput> || distances.dtype != kDtypeOf<Distance>) return nullptr;
  if (grad_output.col_stride == 1 && distances.col_stride == 1)
    return gradient_gemm<kFormat, KnownLayout<GradOutput, true>, KnownLayout<Distance, true>, T>;
  if (grad_output.row_stride == 1 && distances.row_stride == 1)
    return gradient_gemm<kFormat, KnownLayout<GradOutput, false>, KnownLayout<Distance, false>, T>;
  return nullptr;
}

// The common case of each dtype gets kernels specialized for its layout.
template <Format kFormat, class T>
auto kernel_for(const Job& job, const plan::GradientGemm& config) {
  using Stored = std::conditional_t<kFormat == Format::fp16, __nv_bfloat16, T>;
  auto kernel = kernel_for_dense<kFormat, Stored, Stored, T>(job.problem());
  if constexpr (kFormat == Format::fp16x3) {
    if (!kernel) kernel = kernel_for_dense<kFormat, __half, float, T>(job.problem());
  }
  const bool is_known = kernel && config.window_stages == KnownLayout<Stored, true>::kStages;
  return is_known ? kernel : gradient_gemm<kFormat, AnyLayout, AnyLayout, T>;
}

// For a grad_output that is computed from dense distances.
template <int kSubtiles>
auto computing_kernel(bool along_cols) {
  using AlongCols = KnownLayout<float, true>;
  using AlongRows = KnownLayout<float, false>;
  return along_cols ? gradient_gemm<Format::fp16x3, AlongCols, AlongCols, float, GradOutputTerms, kSubtiles>
                    : gradient_gemm<Format::fp16x3, AlongRows, AlongRows, float, GradOutputTerms, kSubtiles>;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientGemm& config) {
  const auto start_with = [&](auto kernel, const auto& operands, const auto& source) {
    start(kernel, job, job.pass.shared_bytes, job.task(), job.launch, job.output(), job.rounded(), operands,
          LeftOutTerms(job, config), config.subtiles, config.stages, config.window_stages, source);
  };
  if (const PairTerms* terms = grad_output_terms(job)) {
    const bool along_cols = job.problem().distances.col_stride == 1;
    return start_with(job.pass.blocks_per_sm == 2 ? computing_kernel<1>(along_cols)
                                                  : computing_kernel<plan::max_subtiles(Format::fp16x3)>(along_cols),
                      operands_of<float>(job), GradOutputTerms(*terms));
  }
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start_with(kernel_for<decltype(format)::value, T>(job, config), operands_of<T>(job), StoredGradOutput());
  });
}

}  // namespace cdist::cuda
