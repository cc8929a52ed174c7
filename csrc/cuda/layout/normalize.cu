// Scales rows to unit length (see Normalization). A row belongs to some lanes of a warp or, if it is long, to a block.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/row_norms.cuh"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;

__global__ void __launch_bounds__(kFlatThreads) normalize_doubles(const Normalization job, const Launch launch) {
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t row = launch.origin.rows + group_index(launch);
  const int64_t features = row < launch.origin.rows + launch.size.rows ? job.features : 0;
  const double* const from = row_of<double>(job.source, 0, features > 0 ? row : 0);

  double largest = 0;
  for (int64_t k = lane; k < features; k += lanes) largest = max(largest, magnitude(from[k]));
  const double scale = Normalization::scale_for<double>(merge_row<false>(largest, lanes));

  // The second mean is the rounding error of the first.
  double mean = 0, second_mean = 0;
  const auto centred = [&](int64_t k) { return from[k] * scale - mean - second_mean; };
  const auto sum_over_row = [&](bool squares) {
    double total = 0, run = 0;
#pragma unroll 4
    for (int64_t k = lane; k < features; k += lanes) {
      run += squares ? centred(k) * centred(k) : centred(k);
      compensated_add(total, run);
    }
    return merge_row<true>(total + run, lanes);
  };
  if (job.centres) {
    mean = sum_over_row(false) / double(job.features);
    second_mean = sum_over_row(false) / double(job.features);
  }
  const double factor = job.factor_for<double>(row, sum_over_row(true), scale, features > 0 && lane == 0);
  double* const to = static_cast<double*>(job.unit_rows) + row * features;
#pragma unroll 4
  for (int64_t k = lane; k < features; k += lanes) {
    const double value = centred(k) * factor;
    to[k] = k == 0 ? Normalization::first_coordinate(value, factor) : value;
  }
}

// Only the first pass over a row reads it from memory, and the others find it in a cache.
template <class Source, bool kIsAligned>
__global__ void __launch_bounds__(kFlatThreads, 4) normalize_floats(const Normalization job, const Launch launch) {
  constexpr int kWidth = kVectorWidth<float>;
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t row = launch.origin.rows + group_index(launch);
  const bool exists = row < launch.origin.rows + launch.size.rows;
  const LanePart<Source, kIsAligned> part{row_of<Source>(job.source, 0, exists ? row : 0), job.source.dtype,
                                          exists ? job.features : 0, lane, lanes};
  float mean = 0;
  const RowScaling scaling = find_scaling(job, row, part, mean, [](const auto&...) {});
  if (!job.unit_rows) return;

  float* const to = static_cast<float*>(job.unit_rows) + row * part.features;
  part.for_each_vector([&](int64_t k, float (&coordinates)[kWidth], int count) {
#pragma unroll
    for (float& coordinate : coordinates) coordinate = scaling(coordinate);
    if (k == 0) coordinates[0] = Normalization::first_coordinate(coordinates[0], scaling.factor);
    if (kIsAligned) store_vector<kWidth>(to + k, coordinates);
#pragma unroll
    for (int e = 0; !kIsAligned && e < kWidth; ++e) {
      if (e < count) to[k + e] = coordinates[e];
    }
  });
}

template <class Source>
auto kernel_for(const Normalization& job) {
  return are_aligned(job.source, job.features) ? normalize_floats<Source, true> : normalize_floats<Source, false>;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::NormalizeRows&) {
  const Normalization& rows = std::get<Normalization>(job.plan.job);
  const auto of_floats = rows.source.is_half() ? kernel_for<HalfBits>(rows) : kernel_for<float>(rows);
  start(rows.real == Dtype::float64 ? normalize_doubles : of_floats, job, 0, rows, job.launch);
}

}  // namespace cdist::cuda
