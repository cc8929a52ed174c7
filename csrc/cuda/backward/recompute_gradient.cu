// Adds to the output of gradient_gemm the pairs that failed its guard:
//
//   gradient[i] += sum over the flagged j of w[i][j] * (x[i] - y[j])
//
// A warp owns 1 KiB of one row, over one group of splits. row_sums.cuh gives the error.
#include "cuda/arch/grid.cuh"
#include "cuda/backward/computed_grad_output.cuh"
#include "cuda/backward/left_out_terms.cuh"
#include "cuda/backward/row_sums.cuh"
#include "cuda/mainloop/operands.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kTermWarps;
// Terms are looked up this many at a time. One more round of masks may add a full word for each lane.
constexpr int kLookUps = 4, kFullList = kWarp * kLookUps, kListLength = kFullList + kWarp * 32;

// Lists the flagged pairs of one row in a group of splits, by their positions in that group.
class FlagScanner {
 public:
  // Lane s holds the first flagged step of split s.
  __device__ __forceinline__ FlagScanner(const uint32_t* masks, int64_t split_pitch, int first_step, int split_length,
                                         int group_length)
      : masks_(masks),
        split_pitch_(split_pitch),
        first_step_(first_step),
        split_length_(split_length),
        group_length_(group_length),
        splits_left_(__ballot_sync(kAllLanes, first_step < split_length)) {}

  // Fills the list until it has kFullList pairs or there are no more, and returns their number.
  __device__ __forceinline__ int fill(int* list, int step_rows) {
    int count = 0;
#pragma unroll 1
    while (count < kFullList && (rounds_left_ > 0 || load_masks())) {
      uint32_t mask = words_[0];
#pragma unroll
      for (int e = 1; e < kOwn; ++e) words_[e - 1] = words_[e];
      const int step = split_ * split_length_ + next_step_ - rounds_left_-- * kWarp + threadIdx.x % kWarp;
      if (!__any_sync(kAllLanes, mask)) continue;
      const Scan scan = warp_scan(__popc(mask));
      for (int place = count + scan.before; mask; mask &= mask - 1)
        list[place++] = step * step_rows + column_of_flag(__ffs(mask) - 1);
      count += scan.total;
    }
    __syncwarp();
    return count;
  }

 private:
  static constexpr int kOwn = 8;

  __device__ __forceinline__ int end_step() const { return min(split_length_, group_length_ - split_ * split_length_); }

  __device__ __forceinline__ bool load_masks() {
    if (next_step_ >= end_step()) {
      if (!splits_left_) return false;
      split_ = __ffs(splits_left_) - 1;
      splits_left_ &= splits_left_ - 1;
      next_step_ = __shfl_sync(kAllLanes, first_step_, split_);
    }
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const int step = next_step_ + e * kWarp + threadIdx.x % kWarp;
      words_[e] = step < end_step() ? __ldg(masks_ + split_ * split_pitch_ + step) : 0;
    }
    rounds_left_ = min((end_step() - next_step_ + kWarp - 1) / kWarp, +kOwn);
    next_step_ += rounds_left_ * kWarp;
    return true;
  }

  const uint32_t* masks_;
  int64_t split_pitch_;
  int first_step_, split_length_, group_length_;
  unsigned splits_left_;
  int split_ = 0, next_step_ = INT_MAX, rounds_left_ = 0;
  uint32_t words_[kOwn];
};

// Writes kFullList terms, of which the first `count` are those of the listed pairs.
template <class T, class Source>
__device__ __forceinline__ void look_up_pairs(Term<Euclidean<T>>* terms, const int* list, int count, const Vjp& vjp,
                                              int64_t kept, int64_t row, int64_t first_step, int step_rows,
                                              const Source& source) {
  const Problem& problem = vjp.problem;
  [[maybe_unused]] ComputedGradOutput computed;
  [[maybe_unused]] SideTerms<1> own_terms, col_terms;
  if constexpr (Source::kIsComputed) {
    computed = source.of_matrix(problem.batch, kept);
    own_terms.load(computed.own, [&](int) { return row; });
  }
#pragma unroll 2
  for (int n = threadIdx.x % kWarp; n < kFullList; n += kWarp) {
    terms[n] = Term<Euclidean<T>>::none();
    if (n >= count) continue;
    const int step = list[n] >> (__ffs(step_rows) - 1);
    const StepPlace place(vjp, kept, first_step + step, step_rows);
    const int64_t col = place.col + list[n] - step * step_rows;
    const BatchOffsets at = problem.batch.offsets(place.batch);
    const auto value_in = [&](const PairMatrix& matrix, int64_t base) {
      return load<T>(matrix, base + row * matrix.row_stride + col * matrix.col_stride);
    };
    T grad_output[1][1], distance[1][1] = {{value_in(problem.distances, at.distances)}};
    if constexpr (Source::kIsComputed) {
      col_terms.load(computed.other, [&](int) { return col; });
      computed.fill(grad_output, distance, own_terms, col_terms);
    } else {
      grad_output[0][0] = value_in(problem.grad_output, at.grad_output);
    }
    terms[n] = {at.y + col * problem.y.row_stride,
                Euclidean<T>(problem.metric).grad_coefficient(grad_output[0][0], distance[0][0])};
  }
  __syncwarp();
}

template <class T, class Source>
__global__ void __launch_bounds__(kTermWarps* kWarp, plan::kTermBlocksPerSm)
    recompute_gradient(const __grid_constant__ Vjp vjp, const Launch launch, const OutputView output,
                       const OutputView rounded, const LeftOutTerms left_out, int step_rows,
                       const __grid_constant__ Source source) {
  using Metric = Euclidean<T>;
  constexpr int kCount = plan::kTermBytes / sizeof(T) / kWarp;
  __shared__ int lists[kTermWarps][kListLength];
  __shared__ Term<Metric> all_terms[kTermWarps][kFullList];
  static_assert(sizeof(lists) + sizeof(all_terms) <= plan::kTermSharedBytes);
  const Problem& problem = vjp.problem;
  const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x / kWarp);
  // Blocks that run together share their features, which keeps that part of y in the L2 cache.
  const unsigned block = unsigned(launch.first_block) + blockIdx.x, down = launch.items_down;
  const unsigned across = launch.items_across, matrix = block / down / across;
  const unsigned groups = (unsigned(launch.splits) + left_out.group_splits - 1) / left_out.group_splits;
  const int64_t in_box = int64_t{block % down} * kTermWarps + warp, in_chunk = matrix / groups;
  if (in_chunk >= launch.size.batches || in_box >= launch.size.rows) return;
  const SplitGroup group(launch, left_out.group_splits, matrix % groups);
  const int64_t item = left_out.item(group.first, in_chunk, in_box), split_items = left_out.item(1, 0, 0);
  const int first_step = lane < group.count ? left_out.first_steps[item + lane * split_items] : left_out.kNoStep;
  if (__all_sync(kAllLanes, first_step == left_out.kNoStep)) return;

  const int64_t kept = launch.origin.batches + in_chunk, row = launch.origin.rows + in_box;
  const int feature = block / down % across * (kWarp * kCount) + lane;
  const OwnFeatures<kCount> own{kWarp, int(problem.features) - feature};
  T* const gradient = static_cast<T*>(output.matrix.data) + output.offset(group.first, kept, row, feature);
  T x[kCount];
  own.load(x, row_of<T>(problem.x, problem.batch.offsets(kept * vjp.summed).x, row) + feature);
  RowSums<T, kCount> sums;
  own.for_each([&](int k, int at) { sums.totals[k] = gradient[at]; });

  FlagScanner scanner(left_out.masks + item * left_out.mask_pitch, split_items * left_out.mask_pitch, first_step,
                      int(launch.split_length), group.length);
#pragma unroll 1
  while (const int count = scanner.fill(lists[warp], step_rows)) {
#pragma unroll 1
    for (int first = 0; first < count; first += kFullList) {
      look_up_pairs(all_terms[warp], lists[warp] + first, count - first, vjp, kept, row, group.begin, step_rows,
                    source);
#pragma unroll 1
      for (int n = 0; n < min(count - first, +kFullList); n += kEdgesInFlight) {
        sums.add_run(Metric(problem.metric), x, PlainRows<T>{static_cast<const T*>(problem.y.data) + feature}, own,
                     reinterpret_cast<const Term<Metric>(&)[kEdgesInFlight]>(all_terms[warp][n]));
      }
      __syncwarp();
    }
  }

  own.for_each([&](int k, int at) { gradient[at] = sums.sum(k); });
  if (rounded.matrix.data)
    own.for_each(
        [&](int k, int at) { store(rounded.matrix, rounded.offset(0, kept, row, feature + at), sums.sum(k)); });
}

}  // namespace

void launch_recompute_gradient(const Job& job) {
  const auto& config = std::get<plan::GradientGemm>(job.pass.config);
  with_grad_output(job, [&](auto real, const auto& source) {
    start(recompute_gradient<decltype(real), std::decay_t<decltype(source)>>, job, 0, job.task(), job.launch,
          job.output(), job.rounded(), LeftOutTerms(job, config), plan::step_rows(config.format), source);
  });
}

}  // namespace cdist::cuda
