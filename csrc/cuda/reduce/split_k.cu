// The split-K reduce: merges the partials in the workspace, in float64 and in a fixed order.
//
// The partials of a gradient are added. The partials of a distance are distances over some of the features, and the
// result is their p-norm, so no partial holds a sum that could overflow or underflow. The lanes that share an entry
// stride over its partials.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// The running results that pass from one launch to the next when a chunk's splits take several launches.
struct Carry {
  double* values;
  bool read, write;
};

template <class T, class Rule>
__global__ void __launch_bounds__(plan::kFlatThreads)
    reduce_splits(const Launch launch, const OutputView partials, int partial_count, const Carry carry,
                  const OutputView result, const Rule rule) {
  __shared__ double shared[plan::kFlatThreads];
  // Adjacent threads take adjacent entries, so the lanes of one entry are `entries` threads apart.
  const int entries = plan::kFlatThreads / launch.lanes, lane = threadIdx.x / entries;
  const unsigned entry = blockIdx.x * entries + threadIdx.x % entries;
  const ItemPlace<1> item(launch, entry);
  const bool wanted = item.exists && result.keeps(item.row, item.col);
  const T* first = static_cast<const T*>(partials.matrix.data) + partials.offset(0, item.batch, item.row, item.col);

  const auto reduce = [&](auto adds, auto step) {
    double value = 0;
    if (wanted) {
      if (carry.read && lane == 0) value = step(value, carry.values[entry]);
#pragma unroll 8
      for (int partial = lane; partial < partial_count; partial += launch.lanes)
        value = step(value, first[partial * partials.split_stride]);
    }
    if (launch.lanes == 1) return value;
    __syncthreads();
    shared[threadIdx.x] = value;
    for (int distance = plan::kFlatThreads / 2; distance >= entries; distance /= 2) {
      __syncthreads();
      if (threadIdx.x < distance)
        shared[threadIdx.x] = merge<decltype(adds)::value>(shared[threadIdx.x], shared[threadIdx.x + distance]);
    }
    __syncthreads();
    return shared[threadIdx.x % entries];
  };

  double value;
  if constexpr (Rule::kRescales) {
    const double largest =
        reduce(std::false_type(), [](double maximum, double partial) { return max_keeping_nan(maximum, partial); });
    const auto scale = Rule::scale(largest);
    const double sum = reduce(
        std::true_type(), [&](double sum, double partial) { return rule.scaled_accumulate(sum, partial, 0, scale); });
    value = rescaled_distance(rule, largest, sum);
  } else {
    value = reduce(std::bool_constant<Rule::kAdds>(),
                   [&](double sum, double partial) { return rule.accumulate(sum, partial, 0); });
  }

  if (!wanted || lane != 0) return;
  if (carry.write) {
    carry.values[entry] = value;
  } else {
    store(result.matrix, result.offset(0, item.batch, item.row, item.col), T(value));
  }
}

}  // namespace

void launch_reduce(const Job& job) {
  const Problem& problem = job.problem();
  const Launch& launch = job.launch;
  OutputView partials = job.partials();
  int count = int(launch.splits);
  const Carry carry{job.pass.carry.in<double>(job.workspace), launch.first_split > 0,
                    launch.first_split + launch.splits < job.pass.splits};
  if (const auto* config = std::get_if<plan::ReduceSums>(&job.pass.config)) {
    partials = OutputView::of_box(config->partials.in<char>(job.workspace), problem.real, {}, job.pass.size);
    count = int(job.pass.k_size);
  }
  const auto launch_with = [&](auto rule) {
    using Rule = decltype(rule);
    const auto kernel = problem.real == Dtype::float64 ? reduce_splits<double, Rule> : reduce_splits<float, Rule>;
    start(kernel, job, 0, launch, partials, count, carry, job.result(), rule);
  };
  if (launch.kernel == plan::Kernel::reduce_sums || problem.metric.squared) return launch_with(Sum(problem.metric));
  with_metric(problem, [&](auto metric) { launch_with(typename decltype(metric)::Merge(problem.metric)); });
}

}  // namespace cdist::cuda
