// Turns the counts of a radius search into offsets. A block owns a range of rows. The first launch sums each range, and
// the second scans it, starting from the sums of the ranges before it.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {
namespace {

using plan::CountSums;
using plan::kFlatThreads;

__device__ __forceinline__ CountSums merged(CountSums a, CountSums b) {
  return {a.total + b.total, max(a.longest, b.longest)};
}

// Merges the values of this thread and those before it. `all` gets those of the whole block.
__device__ __forceinline__ CountSums inclusive_scan(CountSums own, CountSums& all) {
  __shared__ CountSums warp_sums[kFlatThreads / kWarp];
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const CountSums earlier{__shfl_up_sync(kAllLanes, own.total, distance),
                            __shfl_up_sync(kAllLanes, own.longest, distance)};
    if (threadIdx.x % kWarp >= distance) own = merged(own, earlier);
  }
  __syncthreads();
  if (threadIdx.x % kWarp == kWarp - 1) warp_sums[threadIdx.x / kWarp] = own;
  __syncthreads();
  all = {0, 0};
  for (unsigned warp = 0; warp < kFlatThreads / kWarp; ++warp) {
    if (warp < threadIdx.x / kWarp) own = merged(own, warp_sums[warp]);
    all = merged(all, warp_sums[warp]);
  }
  return own;
}

template <class ValueAt>
__device__ __forceinline__ CountSums merge_all(Range range, ValueAt value_at) {
  CountSums own{0, 0}, all;
  for (int64_t n = range.begin + threadIdx.x; n < range.end; n += kFlatThreads) own = merged(own, value_at(n));
  inclusive_scan(own, all);
  return all;
}

__global__ void __launch_bounds__(kFlatThreads)
    sum_counts(const PairList pairs, int64_t first_block, int64_t block_rows, CountSums* sums, bool scans) {
  const int64_t block = first_block + blockIdx.x;
  const Range rows{block * block_rows, min((block + 1) * block_rows, pairs.rows)};
  const auto count_at = [&](int64_t row) { return CountSums{pairs.offsets[row], pairs.offsets[row]}; };
  if (!scans) {
    const CountSums all = merge_all(rows, count_at);
    if (threadIdx.x == 0) sums[block] = all;
    return;
  }

  CountSums before = merge_all({0, block}, [&](int64_t earlier) { return sums[earlier]; });
  for (int64_t first = rows.begin; first < rows.end; first += kFlatThreads) {
    const int64_t row = first + threadIdx.x;
    const CountSums own = row < rows.end ? count_at(row) : CountSums{0, 0};
    CountSums all;
    const int64_t through = inclusive_scan(own, all).total;
    if (row < rows.end) pairs.offsets[row] = before.total + through - own.total;
    before = merged(before, all);
  }
  if (rows.end < pairs.rows) return;

  // Clouds are counted from the end here, so that the maximum is the first whose cell has a fault.
  const int64_t from_end =
      merge_all({0, pairs.lattices ? pairs.clouds : 0}, [&](int64_t cloud) {
        return CountSums{0, pairs.lattices[cloud].fault == CellFault::none ? 0 : pairs.clouds - cloud};
      }).longest;
  if (threadIdx.x == 0) pairs.set_totals({before.total, before.longest, from_end > 0 ? pairs.clouds - from_end : -1});
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SumCounts& config) {
  const int64_t block_rows = job.pass.tile.cols;
  start(sum_counts, job, 0, std::get<PairList>(job.plan.job), job.launch.origin.cols / block_rows, block_rows,
        config.sums.in<CountSums>(job.workspace), config.scans);
}

}  // namespace cdist::cuda
