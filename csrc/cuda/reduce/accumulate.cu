// Adds the partial results of a reduction to its totals, in float64 and in a fixed order (see Accumulation).
//
// The lanes that share an entry stride over its terms, and then merge their totals in a tree.
#include "core/reduction.h"
#include "cuda/arch/launch.cuh"

namespace cdist::cuda {
namespace {

template <class T, class Total>
__global__ void __launch_bounds__(plan::kFlatThreads)
    accumulate(const __grid_constant__ Accumulation job, const Launch launch, int64_t first_term) {
  __shared__ double shared[plan::kFlatThreads][sizeof(Total) / sizeof(double)];
  // Adjacent threads take adjacent entries, so the lanes of one entry are `entries` threads apart.
  const int entries = plan::kFlatThreads / launch.lanes, lane = threadIdx.x / entries;
  const int64_t entry = int64_t{blockIdx.x} * entries + threadIdx.x % entries;
  const bool exists = entry < launch.size.cols;
  const Accumulation::Place place = job.place_of(launch.origin.cols + (exists ? entry : 0));
  const int64_t end_term = first_term + launch.k_size;

  Total total;
  if (exists) {
    if (lane == 0 && !(job.is_first && first_term == 0)) total = Total::at(job.totals + place.total);
    const T* const partials = static_cast<const T*>(job.partials) + place.partial;
#pragma unroll 4
    for (int64_t term = first_term + lane; term < end_term; term += launch.lanes)
      total.add(Total::at(partials + job.offset_of(term)));
  }
  for (int distance = plan::kFlatThreads / 2; distance >= entries; distance /= 2) {
    // Each round writes a part of the array that no earlier round reads.
    if (int(threadIdx.x) >= distance && int(threadIdx.x) < 2 * distance) total.keep(shared[threadIdx.x]);
    __syncthreads();
    if (int(threadIdx.x) < distance) total.add(Total::at(shared[threadIdx.x + distance]));
  }
  if (!exists || lane != 0) return;
  if (job.is_last && end_term == job.terms) {
    total.template finish<T>(job, place.output);
  } else {
    total.keep(job.totals + place.total);
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::AccumulateEntries& config) {
  const Accumulation& sums = std::get<Accumulation>(job.plan.job);
  const auto kernel = sums.real == Dtype::float64
                          ? (sums.is_logsumexp ? accumulate<double, LogTotal> : accumulate<double, PlainTotal>)
                          : (sums.is_logsumexp ? accumulate<float, LogTotal> : accumulate<float, PlainTotal>);
  start(kernel, job, 0, sums, job.launch, config.first_term);
}

}  // namespace cdist::cuda
