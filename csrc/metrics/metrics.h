// The list of metrics, and the dispatch from a call's options to one of them.
#pragma once

#include "metrics/chebyshev.h"
#include "metrics/euclidean.h"
#include "metrics/hamming.h"
#include "metrics/inner_product.h"
#include "metrics/manhattan.h"
#include "metrics/minkowski.h"

namespace cdist {

// The properties of a metric, in one computing type, that host code needs. MetricDefaults explains them.
struct MetricTraits {
  bool rescales, has_signed_sums, has_gradient, gradient_reads_distances, is_euclidean, has_gemm_bounds, has_large_tile;
  int staged_values, max_skinny_rows;
  Work typical, worst;
  double merge_instructions, cpu_cost;
};

template <class M>
inline constexpr MetricTraits kTraitsOf{
    M::kRescales,      M::kHasSignedSums,     M::kHasGradient,  M::kGradientReadsDistances, M::kIsEuclidean,
    M::kHasGemmBounds, M::kHasLargeTile,      M::kStagedValues, M::kMaxSkinnyRows,          M::kTypicalWork,
    M::kWorstWork,     M::kMergeInstructions, M::kCpuCost};

template <template <class> class... Metric>
struct MetricList {
  // The first metric that matches.
  static int index_for(double p) {
    int index = 0;
    static_cast<void>(((Metric<float>::matches(p) || (++index, false)) || ...));
    return index;
  }

  template <class T, class Visit>
  static void visit_one(const MetricSpec& spec, Visit& visit) {
    int index = 0;
    ((index++ == spec.index ? visit(Metric<T>(spec)) : void()), ...);
  }

  static constexpr const MetricTraits* kTraits[2][sizeof...(Metric)] = {{&kTraitsOf<Metric<float>>...},
                                                                        {&kTraitsOf<Metric<double>>...}};
};

using Metrics = MetricList<Hamming, Manhattan, Euclidean, Chebyshev, InnerProduct, Minkowski>;

// The functions below take a Problem, or any other job with a `metric` and a computing type `real`.

template <class Job>
const MetricTraits& traits_of(const Job& job) {
  return *Metrics::kTraits[job.real == Dtype::float64][job.metric.index];
}

template <class Job>
bool gradient_reads_distances(const Job& job) {
  return traits_of(job).gradient_reads_distances && !job.metric.squared;
}

inline bool lacks_distances(const Problem& problem) {
  return !problem.distances.data && gradient_reads_distances(problem) && problem.batch.count > 0 && problem.rows > 0 &&
         problem.cols > 0 && problem.grad_output.condensed_rows != 1;
}

// Calls visit with the job's metric.
template <class Job, class Visit>
void with_metric(const Job& job, Visit&& visit) {
  if (job.real == Dtype::float64) return Metrics::visit_one<double>(job.metric, visit);
  Metrics::visit_one<float>(job.metric, visit);
}

// The same for backward. A metric without a gradient is planned with no terms, so any metric can write its zeros.
template <class Job, class Visit>
void with_gradient_metric(const Job& job, Visit&& visit) {
  with_metric(job, [&](auto metric) {
    using Metric = decltype(metric);
    if constexpr (Metric::kHasGradient) {
      visit(metric);
    } else {
      visit(Manhattan<typename Metric::Real>(job.metric));
    }
  });
}

}  // namespace cdist
