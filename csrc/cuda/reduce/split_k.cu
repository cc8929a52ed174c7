// Joins the partial results that slices left in the workspace, in float64 and in a fixed order.
//
// Parts of a gradient add up. Parts of a distance are distances over some of the features, and the whole is their
// norm, so no part has to hold a sum that could leave the range. The lanes of an entry take its parts in turn.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

struct Addition {
  static constexpr bool kAdds = true, kRescales = false;
  __device__ __forceinline__ double step(double sum, double part) const { return sum + part; }
};

template <class T, class Rule>
__global__ void __launch_bounds__(plan::kFlatThreads) combine(const Launch launch, const Sink parts, int part_count,
                                                              const Carry carry, const Sink result, const Rule rule) {
  __shared__ double shared[plan::kFlatThreads];
  // Adjacent threads take adjacent entries, so the lanes of one entry lie apart.
  const int entries = plan::kFlatThreads / launch.lanes, lane = threadIdx.x / entries;
  const unsigned entry = blockIdx.x * entries + threadIdx.x % entries;
  const ItemPlace<1> item(launch, entry);
  const bool wanted = item.exists && result.keeps(item.row, item.col);
  const T* first = static_cast<const T*>(parts.matrix.data) + parts.offset(0, item.batch, item.row, item.col);

  const auto reduce = [&](auto adds, auto step) {
    double value = 0;
    if (wanted) {
      if (carry.read && lane == 0) value = step(value, carry.values[entry]);
#pragma unroll 8
      for (int part = lane; part < part_count; part += launch.lanes)
        value = step(value, first[part * parts.slice_stride]);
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
        reduce(std::false_type(), [](double most, double part) { return max_keeping_nan(most, part); });
    const auto scale = Rule::scale(largest);
    const double sum =
        reduce(std::true_type(), [&](double sum, double part) { return rule.scaled_step(sum, part, scale); });
    value = rescaled_distance(rule, largest, sum);
  } else {
    value = reduce(std::bool_constant<Rule::kAdds>(), [&](double sum, double part) { return rule.step(sum, part); });
  }

  if (!wanted || lane != 0) return;
  if (carry.write) {
    carry.values[entry] = value;
  } else {
    store(result.matrix, result.offset(0, item.batch, item.row, item.col), T(value));
  }
}

}  // namespace

void launch_combine(const Job& job, const Sink& parts, int64_t part_count, Carry carry, const Sink& result) {
  const auto launch = [&](auto rule) {
    using Rule = decltype(rule);
    const auto kernel = job.task.problem.real == Dtype::float64 ? combine<double, Rule> : combine<float, Rule>;
    start(kernel, job, 0, job.launch, parts, int(part_count), carry, result, rule);
  };
  const Metric& metric = job.task.problem.metric;
  if (job.launch.kernel == plan::Kernel::combine_sums || metric.squared) return launch(Addition());
  switch (metric.kind) {
    case NormKind::hamming:
    case NormKind::manhattan: return launch(Addition());
    case NormKind::euclidean: return launch(Euclidean<double>(metric));
    case NormKind::chebyshev: return launch(Chebyshev<double>(metric));
    case NormKind::minkowski: return launch(Minkowski<double>(metric));
  }
}

}  // namespace cdist::cuda
