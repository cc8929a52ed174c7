// The group bounds of a search by cosine with a few queries, and the scalings of y, in one read of y:
//
//   bound[i][j] = 2 - 2 x[i].(y[j] - mean) / |y[j] - mean| - error,   or 0 if that length is not moderate
//
// Some lanes of a warp own a row of y. They find its scaling as layout/normalize.cu does, with the same bits, and
// meanwhile its product with the first query. For each other query, they read it again from the cache.
//
// Error: a product has n + 6 roundings of terms whose sizes add up to at most sqrt(2) lengths, where a lane takes n
// features. The scaling, and the roundings within both unit rows, change a bound by at most 24 roundings of 1.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/row_norms.cuh"

namespace cdist::cuda {
namespace {

constexpr int kWidth = kVectorWidth<float>;
constexpr float kModerateLength = 0x1p90f;  // within this factor of 1, a product neither overflows nor underflows

template <class Source, bool kIsAligned>
__global__ void __launch_bounds__(plan::kFlatThreads, 4)
    cosine_bounds(const Normalization job, const Points x, const Launch launch, const OutputView bounds, float error) {
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t col = launch.origin.cols + group_index(launch);
  const bool exists = col < launch.origin.cols + launch.size.cols;
  const LanePart<Source, kIsAligned> part{row_of<Source>(job.source, 0, exists ? col : 0), job.source.dtype,
                                          exists ? job.features : 0, lane, lanes};
  const float* query = row_of<float>(x, 0, launch.origin.rows);
  float mean = 0, product[1] = {};
  const auto multiply = [&](int64_t k, const float (&coordinates)[kWidth], int count) {
    float own[kWidth];
    if (kIsAligned) load_vector<kWidth>(own, query + k);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (e < count) product[0] = fmaf(kIsAligned ? own[e] : query[k + e], coordinates[e] - mean, product[0]);
    }
  };
  const RowScaling scaling = find_scaling(job, col, part, mean, multiply);
  const float inverse = scaling.scale * scaling.factor;
  // The distance of a zero row is 2 in the end.
  const bool is_bounded = scaling.factor == 0 || (inverse < kModerateLength && inverse > 1 / kModerateLength);

  float* bound = static_cast<float*>(bounds.matrix.data) + bounds.offset(0, 0, launch.origin.rows, col);
#pragma unroll 1
  for (int left = int(launch.size.rows);; query += x.row_stride, bound += bounds.matrix.row_stride) {
    if (left < launch.size.rows) part.for_each_vector(multiply);
    merge_lanes<true>(product, lanes);
    if (exists && lane == 0) *bound = is_bounded ? fmaxf(2 - 2 * inverse * product[0] - error, 0) : 0;  // NaN gives 0
    if (--left == 0) return;
    product[0] = 0;
  }
}

template <class Source>
auto kernel_for(const Problem& problem) {
  const bool is_aligned = are_aligned(problem.x, problem.features) && are_aligned(problem.y, problem.features);
  return is_aligned ? cosine_bounds<Source, true> : cosine_bounds<Source, false>;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::CosineBounds&) {
  const Problem& problem = job.problem();
  const int64_t lane_features = round_up(ceil_div(problem.features, job.pass.lanes), kWidth);
  start(problem.y.is_half() ? kernel_for<HalfBits>(problem) : kernel_for<float>(problem), job, 0,
        Normalization::of_y(problem), problem.x, job.launch, job.output(),
        float(3 * (lane_features + 6) + 24) * 0x1p-24f);
}

}  // namespace cdist::cuda
