// output[batch, i, j] = a PairMap (see core/reduction.h): a sum over features or values, and a function of it.
//
// A block owns kMapRows x kMapCols pairs. A warp takes four rows, and a lane every 32nd column, so that it reads and
// writes whole lines of the matrices.
// Error: runs of kRun terms are added to a compensated total, so kRun + 3 roundings of the terms' sizes.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/epilogue/profiles.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/reduction_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kMapCols;
using plan::kMapRows;
using plan::kMapStep;

constexpr int kRun = 64;
constexpr int kRows = kMapRows / (plan::kFlatThreads / kWarp), kCols = kMapCols / kWarp;

// staged[k][n] = element(first_row + n, k). Rows past the end repeat the last one.
template <class T, int kPitch, class Element>
__device__ __forceinline__ void stage_rows(T (&staged)[kMapStep][kPitch], int64_t first_row, int64_t rows, int k_size,
                                           Element element) {
  const int k = threadIdx.x % kMapStep;
  if (k >= k_size) return;
#pragma unroll
  for (int n = 0; n < kPitch - 1; n += plan::kFlatThreads / kMapStep) {
    const int place = n + threadIdx.x / kMapStep;
    staged[k][place] = element(min(first_row + place, rows - 1), k);
  }
}

template <class T, bool kMakesWeights>
__global__ void __launch_bounds__(plan::kFlatThreads, plan::kMapBlocksPerSm)
    map_pairs(const __grid_constant__ PairTerms terms, const Launch launch, const OutputView output) {
  __shared__ T staged_own[kMapStep][kMapRows + 1], staged_other[kMapStep][kMapCols + 1], weights[kMapStep];
  if (block_is_idle(launch)) return;
  const TilePlace place = TilePlace::of(launch);
  const int64_t top = launch.origin.rows + place.row_tile * kMapRows;
  const int64_t left = launch.origin.cols + place.col_tile * kMapCols;
  const int warp_row = threadIdx.x / kWarp * kRows, lane = threadIdx.x % kWarp;
  const SideRows<T> own = terms.rows_of<T>(terms.own, place.batch), other = terms.rows_of<T>(terms.other, place.batch);
  const ProfileConstants<T> profile(terms, place.batch, true);

  T sums[kRows][kCols] = {};
  Totals<T, kRows, kCols> totals;
#pragma unroll 1
  for (int done = 0; done < place.split.length; done += kMapStep) {
    const int k_size = min(place.split.length - done, +kMapStep);
    const int64_t first = place.split.begin + done;
    const auto element_of = [&](const SideRows<T>& side) {
      return [&](int64_t row, int k) {
        return kMakesWeights ? side.value(row, first + k) : side.coordinate(row, first + k);
      };
    };
    __syncthreads();
    stage_rows(staged_own, top, terms.rows, k_size, element_of(own));
    stage_rows(staged_other, left, terms.cols, k_size, element_of(other));
    if (!kMakesWeights && int(threadIdx.x) < k_size) weights[threadIdx.x] = profile.weight(first + threadIdx.x);
    __syncthreads();
    if (done > 0 && done % kRun == 0) totals.absorb(sums, done == kRun);
#pragma unroll 2
    for (int k = 0; k < k_size; ++k) {
      for_each_pair<kRows, kCols>([&](int r, int c) {
        const T a = staged_own[k][warp_row + r], b = staged_other[k][lane + c * kWarp];
        if constexpr (kMakesWeights) {
          sums[r][c] = fma(a, b, sums[r][c]);
        } else {
          const T t = (a - b) * weights[k];
          sums[r][c] = fma(t, t, sums[r][c]);
        }
      });
    }
  }
  if (place.split.length > kRun) totals.add_to(sums);

  const auto row_at = [&](int r) { return top + warp_row + r; };
  const auto col_at = [&](int c) { return left + lane + c * kWarp; };
  const auto exists = [&](int r, int c) { return row_at(r) < terms.rows && col_at(c) < terms.cols; };
  if constexpr (kMakesWeights) {
    // Only the exponential profile's distances are written, and its sum over one value is never split.
    T* const matrix = const_cast<T*>(terms.start<T>(terms.matrix, place.batch));
    const auto stored = [&](int r, int c) -> T& { return matrix[row_at(r) * terms.matrix.row_stride + col_at(c)]; };
    T distances[kRows][kCols], q[kRows][kCols], slopes[kRows][kCols], own_offsets[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) own_offsets[r] = own.offset(min(row_at(r), terms.rows - 1));
    for_each_pair<kRows, kCols>([&](int r, int c) {
      distances[r][c] = exists(r, c) ? stored(r, c) : 0;
      const T scaled = distances[r][c] * profile.inverse_lengthscale;
      q[r][c] = profile.squares_matrix() ? scaled * scaled : distances[r][c];
    });
    apply_profile(profile, profile.form, q, slopes, true, own_offsets,
                  [&](int c) { return other.offset(min(col_at(c), terms.cols - 1)); });
    for_each_pair<kRows, kCols>([&](int r, int c) {
      if (terms.squared && exists(r, c)) stored(r, c) = distances[r][c] = root(distances[r][c]);
      sums[r][c] *= terms.per_feature ? slopes[r][c]
                                      : profile.template distance_derivative<ScalarMath<T>>(
                                            slopes[r][c], distances[r][c], terms.squared);
    });
  }
  T* const out = static_cast<T*>(output.matrix.data) + output.base(place.split.index, place.batch);
  for_each_pair<kRows, kCols>([&](int r, int c) {
    if (exists(r, c)) out[row_at(r) * output.matrix.row_stride + col_at(c)] = sums[r][c];
  });
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::MapPairs&) {
  const PairTerms& terms = std::get<PairMap>(job.plan.job).terms;
  const auto kernel = terms.real == Dtype::float64
                          ? (terms.matrix.data ? map_pairs<double, true> : map_pairs<double, false>)
                          : (terms.matrix.data ? map_pairs<float, true> : map_pairs<float, false>);
  start(kernel, job, 0, terms, job.launch, job.output());
}

}  // namespace cdist::cuda
