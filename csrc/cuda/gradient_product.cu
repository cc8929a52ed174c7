// The Euclidean gradient of one side by a guarded matrix product. With a and b the centred rows, and w = upstream / d:
//
//   gradient[i] = a[i] * (sum over j of w[i][j]) - sum over j of w[i][j] * b[j]
//
// A block owns 128 rows of a tile of features and walks one slice of the other side; a warp owns 16 of the rows. The
// weights are made in the registers from which the tensor cores take them, scaled for each row. Pairs in doubt, and
// weights near the edge of the range, are left out and added directly. docs/accuracy.md derives the error bound.
#include "cuda/grid.cuh"
#include "cuda/operands.cuh"
#include "cuda/ring.cuh"
#include "cuda/sums.cuh"
#include "cuda/tensor_cores.cuh"
#include "norms.h"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

using plan::kWarpRows;

// The pairs of one step of a warp.
struct Window {
  int64_t first_row, first_col;
  int rows, cols;
  BatchOffsets at;
};

// A thread has rows g and g + 8 of the window, and columns t, t + 4, ...
template <class T, int kOwn>
using OwnPairs = T[2][kOwn];

// Pairs that do not exist get 0. The planner has checked that offsets within a window fit an int.
template <class Stored, class T, int kOwn>
__device__ __forceinline__ void load_pairs(OwnPairs<T, kOwn>& values, const PairMatrix& matrix, int64_t base,
                                           const Window& window) {
  const int g = sum_row(0), t = threadIdx.x % 4, col_step = 4 * int(matrix.col_stride);
  const Stored* first = static_cast<const Stored*>(matrix.data) + base + (window.first_row + g) * matrix.row_stride +
                        (window.first_col + t) * matrix.col_stride;
  const auto for_each = [&](auto load_one) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int e = 0; e < kOwn; ++e) values[h][e] = load_one(first + 8 * h * matrix.row_stride, h, e);
    }
  };
  // Numbers stay as raw bits until they are used, so that nothing waits for the loads here.
  const auto raw = [](const Stored* source) {
    if constexpr (sizeof(Stored) == 2) {
      return __uint_as_float(__ldg(source));
    } else {
      return __ldg(source);
    }
  };
  if (window.rows == kWarpRows && window.cols == 4 * kOwn) {
    if (col_step == 4) return for_each([&](const Stored* row, int, int e) { return raw(row + 4 * e); });
    return for_each([&](const Stored* row, int, int e) { return raw(row + e * col_step); });
  }
  for_each([&](const Stored* row, int h, int e) {
    return g + 8 * h < window.rows && t + 4 * e < window.cols ? raw(row + e * col_step) : T(0);
  });
}

template <class T, int kOwn>
__device__ __forceinline__ void start_loading(OwnPairs<T, kOwn>& values, const PairMatrix& matrix, int64_t base,
                                              const Window& window) {
  if constexpr (sizeof(T) == 4) {
    if (size_of(matrix.dtype) == 2) return load_pairs<uint16_t>(values, matrix, base, window);
  }
  load_pairs<T>(values, matrix, base, window);
}

template <class T, int kOwn>
__device__ __forceinline__ void finish_loading(OwnPairs<T, kOwn>& values, Dtype dtype) {
  if constexpr (sizeof(T) == 4) {
    const auto convert = [&](auto from_bits) {
#pragma unroll
      for (auto& row : values) {
#pragma unroll
        for (float& value : row) value = from_bits(__float_as_uint(value));
      }
    };
    if (dtype == Dtype::bfloat16) convert([](uint32_t bits) { return __uint_as_float(bits << 16); });
    if (dtype == Dtype::float16) convert([](uint32_t bits) { return float(__ushort_as_half(bits)); });
  }
}

// Asks the L2 cache for the window a few steps on. Between them the lanes touch each of its sectors.
template <int kStep>
__device__ __forceinline__ void prefetch_window(const Problem& problem, const Window& window) {
  constexpr int kStepsAhead = 2;
  const int lane = threadIdx.x % kWarp;
  const int64_t left = window.first_col + kStepsAhead * kStep;
  if (left + kStep > problem.cols || window.rows < kWarpRows) return;
  const bool along_cols = problem.distances.col_stride == 1;
#pragma unroll
  for (int index = lane; index < 2 * kWarp; index += kWarp) {
    const int row = along_cols ? index / 4 : index / kStep * (kStep / 4),
              col = along_cols ? index % 4 * (kStep / 4) : index % kStep;
    prefetch(problem.upstream, window.at.upstream, window.first_row + row, left + col);
    prefetch(problem.distances, window.at.distances, window.first_row + row, left + col);
  }
}

// The terms of doubted pairs, summed in shared memory. Lanes run along the features.
template <class T, int kFeatures>
class DirectSums {
 public:
  __device__ __forceinline__ explicit DirectSums(T* values) : values_(values) {}

  // doubted[h] has a bit for each of the thread's own columns of row g + 8 * h.
  __device__ __forceinline__ void add(unsigned (&doubted)[2], const Problem& problem, const Window& window,
                                      int64_t first_feature) {
    const int lane = threadIdx.x % kWarp, features = int(lesser<int64_t>(kFeatures, problem.features - first_feature));
    if (!used_) {
#pragma unroll 4
      for (int e = lane; e < kWarpRows * kFeatures; e += kWarp) values_[e] = 0;
      used_ = true;
    }
#pragma unroll
    for (unsigned& columns : doubted) {
      columns |= __shfl_xor_sync(kAllLanes, columns, 1);
      columns |= __shfl_xor_sync(kAllLanes, columns, 2);
    }
    const Euclidean<T> norm(problem.metric);
    const T* others = row_of<T>(problem.y, window.at.y, window.first_col) + first_feature + lane;
#pragma unroll 1
    for (int row = 0; row < window.rows; ++row) {
      unsigned columns = __shfl_sync(kAllLanes, row < 8 ? doubted[0] : doubted[1], row % 8 * 4);
      if (!columns) continue;
      const int64_t i = window.first_row + row, j = window.first_col + lesser(lane, window.cols - 1);
      const T upstream = load<T>(
          problem.upstream, window.at.upstream + i * problem.upstream.row_stride + j * problem.upstream.col_stride);
      const T distance = load<T>(
          problem.distances, window.at.distances + i * problem.distances.row_stride + j * problem.distances.col_stride);
      T x[kOwn], sums[kOwn] = {};
      load_row(x, row_of<T>(problem.x, window.at.x, i) + first_feature + lane, features - lane);
#pragma unroll 1
      while (columns) {
        T y[kInFlight][kOwn];
        unsigned loading = columns;
#pragma unroll
        for (int n = 0; n < kInFlight && loading; ++n, loading &= loading - 1) {
          load_row(y[n], others + (__ffs(loading) - 1) * problem.y.row_stride, features - lane);
        }
        const auto own = norm.weigh(upstream, distance);
#pragma unroll
        for (int n = 0; n < kInFlight && columns; ++n, columns &= columns - 1) {
          const int source = __ffs(columns) - 1;
          const decltype(own) weight{
              {__shfl_sync(kAllLanes, own.part[0], source), __shfl_sync(kAllLanes, own.part[1], source)}};
#pragma unroll
          for (int k = 0; k < kOwn; ++k) sums[k] = norm.pull(sums[k], x[k], y[n][k], weight);
        }
      }
#pragma unroll
      for (int k = 0; k < kOwn; ++k) values_[row * kFeatures + k * kWarp + lane] += sums[k];
    }
  }

  // Subtracts the sums from those of the product, which are the gradient's negative part, and starts again.
  template <int kGroups>
  __device__ __forceinline__ void move_into(T (&sums)[kGroups][kWarpSums]) {
    if (!used_) return;
    __syncwarp();
#pragma unroll
    for (int e = 0; e < kGroups * kWarpSums; ++e) sums[e / kWarpSums][e % kWarpSums] -= at(e);
    __syncwarp();
    used_ = false;
  }

  // Lends the room to the finished sums, as [row][feature].
  template <int kGroups>
  __device__ __forceinline__ const T* hold(const T (&sums)[kGroups][kWarpSums]) {
#pragma unroll
    for (int e = 0; e < kGroups * kWarpSums; e += 2) store_vector<2>(&at(e), &sums[e / kWarpSums][e % kWarpSums]);
    __syncwarp();
    return values_;
  }

 private:
  __device__ __forceinline__ T& at(int e) { return values_[sum_row(e) * kFeatures + sum_line(e)]; }

  static constexpr int kOwn = kFeatures / kWarp, kInFlight = 128 / (kOwn * sizeof(T));

  static __device__ __forceinline__ void load_row(T (&to)[kOwn], const T* from, int count) {
#pragma unroll
    for (int k = 0; k < kOwn; ++k) to[k] = k * kWarp < count ? __ldg(from + k * kWarp) : T(0);
  }

  T* values_;
  bool used_ = false;
};

// Turns the upstream gradients into weights for the stored rows of y, with 0 for pairs in doubt.
template <bool kSquared, class T, int kOwn>
__device__ __forceinline__ void weigh(OwnPairs<T, kOwn>& weights, const OwnPairs<T, kOwn>& distances,
                                      const T (&x_bounds)[2], const RowFacts<T>* y_facts, T guard,
                                      double (&weight_sums)[2], unsigned (&doubted)[2]) {
  constexpr T kLargestWeight = sizeof(T) == 4 ? 0x1p80 : 0x1p500;
  const int t = threadIdx.x % 4;
  T sums[2] = {};
#pragma unroll
  for (int e = 0; e < kOwn; ++e) {
    const RowFacts<T> y = y_facts[t + 4 * e];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const T upstream = weights[h][e], distance = distances[h][e], bound = guard * y.norm + x_bounds[h];
      const T weight = kSquared ? 2 * upstream : quick_quotient(upstream, distance);
      const bool trusted = ((kSquared ? distance : distance * distance) > bound) &
                           (magnitude(weight) <= kLargestWeight) & (magnitude(weight) >= RealTraits<T>::kMinNormal);
      // A squared distance of 0 may have underflowed, unless both rows are the centre.
      const bool has_term = (upstream != 0) & ((kSquared ? bound : distance) != 0);
      if (has_term & !trusted) doubted[h] |= 1u << 4 * e;
      const T kept = trusted ? weight : T(0);
      sums[h] += kept;
      weights[h][e] = kept * y.unit;
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    weight_sums[h] += sums[h];
    doubted[h] <<= t;
  }
}

// The exponent of the unit that brings a row's largest weight in this step just under float16's limit.
__device__ __forceinline__ int unit_exponent(const float (&weights)[8]) {
  float largest = 0x1p-112f;
#pragma unroll
  for (const float weight : weights) largest = fmaxf(largest, fabsf(weight));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  return (__float_as_int(largest) >> 23) - 127 - 14;
}

// Scales row h's weights, and puts them where the tensor cores take them from.
__device__ __forceinline__ void pack(uint32_t (&high)[2][4], uint32_t (&low)[2][4], const float (&weights)[8], int h,
                                     int exponent) {
  const float scale = power_of_two(-exponent, 0.0f);
#pragma unroll
  for (int e = 0; e < 8; e += 2) {
    const float2 pair{weights[e] * scale, weights[e + 1] * scale};
    const __half2 leading = __float22half2_rn(pair);
    const __half2 rest = __floats2half2_rn(pair.x - __low2float(leading), pair.y - __high2float(leading));
    memcpy(&high[e / 4][e % 4 + h], &leading, sizeof(leading));
    memcpy(&low[e / 4][e % 4 + h], &rest, sizeof(rest));
  }
}

// The sums of weights times stored rows, one class for each format. take() readies a step's weights, add() multiplies.
template <Format kFormat>
struct Products;

// Each step has its own scale, and is added with rounding.
template <>
struct Products<Format::split> {
  static constexpr int kStepsInRun = 16;
  float sums[1][kWarpSums] = {}, units[2];
  uint32_t high[2][4], low[2][4];

  __device__ __forceinline__ void take(const OwnPairs<float, 8>& weights) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int exponent = unit_exponent(weights[h]);
      units[h] = power_of_two(exponent, 0.0f);
      pack(high, low, weights[h], h, exponent);
    }
  }
  __device__ __forceinline__ void add(uint32_t image) {
    float step[kWarpSums];
    multiply_split<false>(step, high, low, image);
#pragma unroll
    for (int e = 0; e < kWarpSums; ++e) sums[0][e] += step[e] * units[e / 2 % 2];
  }
  __device__ __forceinline__ void finish() {}
};

// The sums stay in the tensor cores, in the unit of the largest weight so far.
template <>
struct Products<Format::single> {
  static constexpr int kStepsInRun = 0;
  float sums[2][kWarpSums] = {};
  int exponents[2] = {-126, -126};
  uint32_t high[2][4];

  __device__ __forceinline__ void rescale(int h, float factor) {
#pragma unroll
    for (int e = 0; e < 2 * kWarpSums; ++e) {
      if (e / 2 % 2 == h) sums[e / kWarpSums][e % kWarpSums] *= factor;
    }
  }
  __device__ __forceinline__ void take(const OwnPairs<float, 8>& weights) {
    uint32_t unused[2][4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int exponent = greater(unit_exponent(weights[h]), exponents[h]);
      if (__any_sync(kAllLanes, exponent != exponents[h]))
        rescale(h, power_of_two(greater(exponents[h] - exponent, -126), 0.0f));
      exponents[h] = exponent;
      pack(high, unused, weights[h], h, exponent);
    }
  }
  __device__ __forceinline__ void add(uint32_t image) {
    begin_products(sums[0], sums[1]);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) multiply(sums[quarter / 2], high[quarter % 2], image, quarter);
    finish_products(sums[0], sums[1]);
  }
  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int h = 0; h < 2; ++h) rescale(h, power_of_two(exponents[h], 0.0f));
  }
};

template <>
struct Products<Format::wide> {
  static constexpr int kStepsInRun = 0;
  double sums[1][kWarpSums] = {}, rows[2][4];

  __device__ __forceinline__ void take(const OwnPairs<double, 4>& weights) { memcpy(rows, weights, sizeof(rows)); }
  __device__ __forceinline__ void add(uint32_t image) {
#pragma unroll
    for (int e = 0; e < 4; e += 2)
      multiply(sums[0], {rows[0][e], rows[0][e + 1]}, {rows[1][e], rows[1][e + 1]}, image, e / 2);
  }
  __device__ __forceinline__ void finish() {}
};

#endif

template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::kProductThreads, 1)
    gradient_product(const __grid_constant__ Pull pull, const Launch launch, const Sink sink,
                     const Operands<T> operands, T guard, int stages) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStep = plan::step_rows(kFormat), kOwn = kStep / 4, kFeatures = plan::tile_features(kFormat);
  constexpr int kRun = Products<kFormat>::kStepsInRun;
  extern __shared__ char unaligned[];
  __shared__ RingSignals signals;
  char* shared = aligned_for_images(unaligned);

  const Problem& problem = pull.problem;
  const TilePlace place = TilePlace::of(launch);
  const int warp = threadIdx.x / kWarp, steps = place.slice.length;
  const int64_t top = place.row_tile * plan::kProductTile + warp * kWarpRows,
                first_feature = place.col_tile * kFeatures;
  const int64_t feature_tiles = (problem.features + kFeatures - 1) / kFeatures;
  const int64_t first_image = (blockIdx.z * feature_tiles + place.col_tile) * (operands.y.slots / kStep) +
                              place.slice.index * launch.slice_length;
  Ring<1, plan::kStepBytes, plan::kGradientStageBytes> ring(shared, signals, stages, steps,
                                                            {operands.y.images + first_image * plan::kStepBytes});
  DirectSums<T, kFeatures> direct(reinterpret_cast<T*>(shared + stages * plan::kGradientStageBytes) +
                                  warp * kWarpRows * kFeatures);

  StepPlace at(pull, place.batch, place.slice.begin, kStep);
  Window window{launch.origin.rows + top, at.col, int(lesser<int64_t>(launch.size.rows - top, kWarpRows)), 0,
                problem.batch.offsets(at.batch)};
  const RowFacts<T>* x_facts = operands.x.facts + blockIdx.z * operands.x.slots + top + sum_row(0);
  const T x_bounds[2] = {guard * x_facts[0].norm, guard * x_facts[8].norm};

  OwnPairs<T, kOwn> weights, distances;
  const auto load_window = [&] {
    window.cols = int(lesser<int64_t>(problem.cols - window.first_col, kStep));
    start_loading(weights, problem.upstream, window.at.upstream, window);
    start_loading(distances, problem.distances, window.at.distances, window);
    if (place.col_tile == 0) prefetch_window<kStep>(problem, window);
  };
  load_window();

  Products<kFormat> products;
  [[maybe_unused]] Totals<T, 1, kRun ? kWarpSums : 1> totals;
  double weight_sums[2] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if constexpr (kRun > 0) {
      if (step > 0 && step % kRun == 0) {
        direct.move_into(products.sums);
        totals.absorb(products.sums, step == kRun);
      }
    }
    const char* stage = ring.acquire(step);
    const auto* y_facts = reinterpret_cast<const RowFacts<T>*>(stage + plan::kImageBytes);
    finish_loading(weights, problem.upstream.dtype);
    finish_loading(distances, problem.distances.dtype);
    unsigned doubted[2] = {};
    if (problem.metric.squared) {
      weigh<true>(weights, distances, x_bounds, y_facts, guard, weight_sums, doubted);
    } else {
      weigh<false>(weights, distances, x_bounds, y_facts, guard, weight_sums, doubted);
    }
    products.take(weights);
    if (__any_sync(kAllLanes, doubted[0] | doubted[1])) direct.add(doubted, problem, window, first_feature);

    window.first_col += kStep;
    if (step + 1 == steps) {
      window.first_col = problem.cols;
    } else if (window.first_col >= problem.cols) {
      window.first_col = 0;
      window.at = problem.batch.offsets(++at.batch);
    }
    load_window();
    products.add(shared_address(stage));
    ring.release(step);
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

}  // namespace

void launch_gradient_product(const Job& job, const Sink& sink) {
  with_format(job, [&](auto format) {
    using T = RealOf<decltype(format)::value>;
    start(gradient_product<decltype(format)::value, T>, job, job.pass.shared_bytes, job.task, job.launch, sink,
          operands_of<T>(job), T(job.pass.product.guard), job.pass.product.stages);
  });
}

}  // namespace cdist::cuda
