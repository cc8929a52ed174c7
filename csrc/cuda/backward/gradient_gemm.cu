// The Euclidean gradient of one side by a guarded matrix product. With a and b the centred rows, and w = upstream / d:
//
//   gradient[i] = a[i] * (sum over j of w[i][j]) - sum over j of w[i][j] * b[j]
//
// A block owns 128 rows of a tile of features and walks one slice of the other side; a warp owns 16 of the rows. The
// weights are made in the registers from which the tensor cores take them, scaled for each row. Pairs in doubt, and
// weights near the edge of the range, are left out and added directly. docs/accuracy.md derives the error bound.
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
__global__ void __launch_bounds__(plan::kProductThreads, 1)
    gradient_product(const __grid_constant__ Pull pull, const Launch launch, const Sink sink,
                     const Operands<T> operands, T guard_share, int stages, int planned_window_stages) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStep = plan::step_rows(kFormat), kOwn = kStep / 4, kFeatures = plan::tile_features(kFormat);
  constexpr int kRun = Products<kFormat>::kStepsInRun;
  extern __shared__ __align__(plan::kImageAlignment) char shared[];
  // The signals lie between two stages, since a variable of their own would cost the room of a third.
  static_assert(plan::kStepBytes + sizeof(RingSignals) <= plan::kGradientStageBytes);
  auto& signals = *reinterpret_cast<RingSignals*>(shared + plan::direct_sums_bytes(kFormat) + plan::kStepBytes);

  const Problem& problem = pull.problem;
  const TilePlace place = TilePlace::of(launch);
  const int warp = uniform(threadIdx.x / kWarp), steps = place.slice.length;
  const int64_t top = place.row_tile * plan::kProductTile + warp * kWarpRows,
                first_feature = place.col_tile * kFeatures;
  const int64_t feature_tiles = (problem.features + kFeatures - 1) / kFeatures;
  const int64_t first_image = (blockIdx.z * feature_tiles + place.col_tile) * (operands.y.slots / kStep) +
                              place.slice.index * launch.slice_length;
  Ring<1, plan::kStepBytes, plan::kGradientStageBytes> ring(shared + plan::direct_sums_bytes(kFormat), signals, stages,
                                                            steps,
                                                            {operands.y.images + first_image * plan::kStepBytes});
  DirectSums<T, kFeatures> direct(reinterpret_cast<T*>(shared) + warp * kWarpRows * kFeatures);

  StepPlace at(pull, place.batch, place.slice.begin, kStep);
  Window window{launch.origin.rows + top, at.col, int(lesser<int64_t>(launch.size.rows - top, kWarpRows)),
                problem.batch.offsets(at.batch)};
  const RowFacts<T>* x_facts = operands.x.facts + blockIdx.z * operands.x.slots + top + sum_row(0);
  const Guard<T> guard{guard_share,
                       {guard_share * x_facts[0].norm, guard_share * x_facts[8].norm},
                       {sum_row(0) < window.rows, sum_row(2) < window.rows}};

  const int window_stages = Layout::stages(planned_window_stages);
  const int upstream_bytes = window_stages * plan::window_bytes(kStep, size_of(problem.upstream.dtype));
  const int distance_bytes = window_stages * plan::window_bytes(kStep, size_of(problem.distances.dtype));
  char* windows = shared + plan::direct_sums_bytes(kFormat) + (stages - 1) * plan::kGradientStageBytes +
                  plan::kStepBytes + warp * (upstream_bytes + distance_bytes);
  PairReader<T, kOwn, Layout> upstream_reader(problem.upstream, windows, window_stages);
  PairReader<T, kOwn, Layout> distance_reader(problem.distances, windows + upstream_bytes, window_stages);
  const auto copy_next = [&] {
    upstream_reader.copy();
    distance_reader.copy();
    commit_copies();
  };

  Products<kFormat> products;
  [[maybe_unused]] Totals<T, 1, kRun ? kWarpSums : 1> totals;
  std::conditional_t<kFormat == Format::single, float, double> weight_sums[2] = {};
  const auto take_step = [&](int step) {
    window_stages > 1 ? wait_for_all_groups_but<1>() : wait_for_all_groups_but<0>();
    __syncwarp();
    ring.refill(step);
    const char* stage = ring.acquire(step);
    Pairs<T, kOwn> pairs;
    const auto read = [&] {
#pragma unroll
      for (int e = 0; e < kOwn; ++e)
        pairs.y_facts[e] = reinterpret_cast<const RowFacts<T>*>(stage + plan::kImageBytes)[own_column(e)];
      upstream_reader.read(pairs.upstreams, window, problem.cols);
      distance_reader.read(pairs.distances, window, problem.cols);
    };
    const bool squared = problem.metric.squared;
    bool trusts_all;
    // The usual case has a copy of its own, which is free of branches.
    if (Layout::kIsKnown && upstream_reader.is_staged() & distance_reader.is_staged() & !squared) {
      read();
      trusts_all = weigh_all<false>(pairs, guard);
    } else {
      read();
      trusts_all = squared ? weigh_all<true>(pairs, guard) : weigh_all<false>(pairs, guard);
    }
    const auto take = [&] {
      sum_and_scale(pairs, weight_sums);
      products.take(pairs.weights);
    };
    if (__all_sync(kAllLanes, trusts_all)) {
      take();
    } else {
      unsigned doubted[2] = {doubt(pairs, guard, 0, squared), doubt(pairs, guard, 1, squared)};
      take();  // first, which frees the pairs' registers
      if (__any_sync(kAllLanes, doubted[0] | doubted[1]))
        direct.add(doubted, upstream_reader, distance_reader, problem, window, first_feature);
    }
    products.add(shared_address(stage), [&] {
      __syncwarp();
      copy_next();
      upstream_reader.advance();
      distance_reader.advance();
      window.first_col += kStep;
    });
    ring.release();
  };

  // A stretch of steps ends with its run or its matrix.
#pragma unroll 1
  for (int step = 0; step < steps;) {
    if (step == 0 || window.first_col >= problem.cols) {
      if (step > 0) {
        window.first_col = 0;
        window.at = problem.batch.offsets(++at.batch);
      }
      upstream_reader.seek(window.at.upstream, window, problem.cols, steps - step);
      distance_reader.seek(window.at.distances, window, problem.cols, steps - step);
#pragma unroll 1
      for (int ahead = 0; ahead < window_stages; ++ahead) copy_next();
    }
    int end = step + int(lesser<int64_t>(steps - step, (problem.cols - window.first_col + kStep - 1) / kStep));
    if constexpr (kRun > 0) {
      if (step > 0 && step % kRun == 0) {
        direct.move_into(products.sums);
        totals.absorb(products.sums, step == kRun);
      }
      end = lesser(end, (step / kRun + 1) * kRun);
    }
#pragma unroll 1
    do take_step(step);
    while (++step < end);
  }
  products.finish();
  direct.move_into(products.sums);
  if constexpr (kRun > 0) {
    if (steps > kRun) totals.add_to(products.sums);
  }
  merge_lanes<true>(weight_sums, 4);

  // Through shared memory, so that lanes run along the features.
  const int lane = threadIdx.x % kWarp, features = int(lesser<int64_t>(kFeatures, problem.features - first_feature));
  const T* negative = direct.hold(products.sums);
  const T* centre = operands.centres + blockIdx.z * problem.features + first_feature;
#pragma unroll 2
  for (int row = 0; row < window.rows; ++row) {
    const T weight = __shfl_sync(kAllLanes, T(row < 8 ? weight_sums[0] : weight_sums[1]), row % 8 * 4);
    const T* x = row_of<T>(problem.x, window.at.x, window.first_row + row) + first_feature;
    const int64_t start = sink.offset(place.slice.index, place.batch, window.first_row + row, first_feature);
    T centred[kFeatures / kWarp];
#pragma unroll
    for (int k = 0; k < kFeatures; k += kWarp) {
      // A row that is all in doubt has no weight here, and may not be finite.
      centred[k / kWarp] = k + lane < features && weight != 0 ? __ldg(x + k + lane) - __ldg(centre + k + lane) : T(0);
    }
    with_elements<T>(sink.matrix, [&](auto* out) {
#pragma unroll
      for (int k = 0; k < kFeatures; k += kWarp) {
        if (k + lane < features)
          out[start + k + lane] = centred[k / kWarp] * weight - negative[row * kFeatures + k + lane];
      }
    });
  }
#endif
}

// The usual calls, with a dense upstream gradient of the distances' type, get kernels that know their layout.
template <Format kFormat, class T>
auto kernel_for(const Job& job) {
  if constexpr (kFormat != Format::wide) {
    using Stored = std::conditional_t<kFormat == Format::split, float, __nv_bfloat16>;
    constexpr Dtype kDtype = kFormat == Format::split ? Dtype::float32 : Dtype::bfloat16;
    const PairMatrix &upstream = job.task.problem.upstream, &distances = job.task.problem.distances;
    if (upstream.dtype == kDtype && distances.dtype == kDtype &&
        job.pass.product.window_stages == KnownLayout<Stored, true>::kStages) {
      if (upstream.col_stride == 1 && distances.col_stride == 1)
        return gradient_product<kFormat, KnownLayout<Stored, true>, T>;
      if (upstream.row_stride == 1 && distances.row_stride == 1)
        return gradient_product<kFormat, KnownLayout<Stored, false>, T>;
    }
  }
  return gradient_product<kFormat, AnyLayout, T>;
}

}  // namespace

void launch_gradient_product(const Job& job, const Sink& sink) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(kernel_for<decltype(format)::value, T>(job), job, job.pass.shared_bytes, job.task, job.launch, sink,
          operands_of<T>(job), T(job.pass.product.guard), job.pass.product.stages, job.pass.product.window_stages);
  });
}

}  // namespace cdist::cuda
