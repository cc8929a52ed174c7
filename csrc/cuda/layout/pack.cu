// Packs the GEMM's operands: subtracts each row's pivot, scales the row, and stores the rows as packed tiles.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/tensor_cores.cuh"
#include "cuda/layout/source_rows.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

// A centred, scaled coordinate in the tensor cores' input format.
template <Format kFormat>
struct Stored {
  __half high, low;

  __device__ __forceinline__ explicit Stored(float scaled)
      : high(scaled), low(kFormat == Format::fp16x3 ? scaled - float(high) : 0.0f) {}
  __device__ __forceinline__ float value() const { return float(high) + float(low); }
};

template <>
struct Stored<Format::fp64> {
  double high;

  __device__ __forceinline__ explicit Stored(double scaled) : high(scaled) {}
  __device__ __forceinline__ double value() const { return high; }
};

template <class T>
__device__ __forceinline__ bool is_moderate(T largest) {
  return largest >= 1 / kModerate<T> && largest <= kModerate<T>;
}

// Scales the largest coordinate to just under float16's maximum, which leaves the most exponent range below it.
__device__ __forceinline__ float unit_for(float largest) { return power_of_two(unpack(largest).exponent - 14, 0.0f); }
__device__ __forceinline__ double unit_for(double) { return 1; }

template <Format kFormat, class T>
__device__ __forceinline__ Stored<kFormat> stored(T centred, T inverse_unit) {
  return Stored<kFormat>(inverse_unit == 0 ? T(0) : centred * inverse_unit);
}

template <class T>
__device__ __forceinline__ T inverse_of(T unit) {
  return unit == 0 ? T(0) : 1 / unit;
}

// The part of a row that one lane holds at a time: a few vectors, interleaved with those of the row's other lanes.
template <class T>
struct Portion {
  static constexpr int kVectors = plan::kPackVectors, kWidth = kVectorWidth<T>;
  T centred[kVectors][kWidth];

  // Out-of-bounds features are 0.
  template <class Source>
  __device__ __forceinline__ Portion(const Source* row, Dtype dtype, const RowScaling& scaling, const T* centre,
                                     int first, int apart, int features) {
    const auto address_bits =
        reinterpret_cast<uintptr_t>(row) * (sizeof(T) / sizeof(Source)) | reinterpret_cast<uintptr_t>(centre);
    if (address_bits % plan::kVectorBytes == 0 && features % kWidth == 0) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Source own[kWidth] = {};
        T middle[kWidth] = {};
        const int k = first + v * apart;
        if (k < features) {
          load_vector<kWidth>(own, row + k);
          load_vector<kWidth>(middle, centre + k);
        }
#pragma unroll
        for (int e = 0; e < kWidth; ++e)
          centred[v][e] = kIsScaled<Source> && k >= features ? T(0) : widened(own[e], dtype, scaling) - middle[e];
      }
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int e = 0, k = first + v * apart; e < kWidth; ++e, ++k)
          centred[v][e] = (k < features ? widened(row[k], dtype, scaling) : T(0)) - (k < features ? centre[k] : T(0));
      }
    }
  }
};

// A group of lanes takes one row. It writes the RowStats and, in forward, the packed rows.
template <Format kFormat, class T, class Source = T>
__global__ void __launch_bounds__(plan::kPackThreads)
    pack_rows(const __grid_constant__ Vjp vjp, const Launch launch, const Centres<T> centres, const Operand<T> operand,
              Side side, bool for_group_min) {
  using Number = decltype(Stored<kFormat>::high);
  constexpr int kRowFeatures = plan::packed_row_features(kFormat), kWidth = kVectorWidth<T>;
  const Problem& problem = vjp.problem;
  const int lane = threadIdx.x & (launch.lanes - 1), features = int(problem.features);
  const int apart = launch.lanes * kWidth, span = apart * Portion<T>::kVectors;
  const int64_t slot = group_index(launch);
  const Source* row = source_row<kFormat, Source>(vjp, launch, side, slot);
  const int pivot = centres.uses_pivots(blockIdx.z) ? operand.cells[blockIdx.z * operand.slots + slot] : 0;
  const T* centre = centres.row(blockIdx.z, pivot);
  const int present = row ? features : 0;
  RowScaling scaling{};
  if (kIsScaled<Source> && row) {
    const BatchOffsets at = problem.batch.offsets(launch.origin.batches + blockIdx.z);
    scaling = load_scaling(problem.y_scaling(at, launch.origin.cols + slot));
  }

  T largest[1] = {};
#pragma unroll 1
  for (int first = lane * kWidth; first < present; first += span) {
    const Portion<T> portion(row, problem.y.dtype, scaling, centre, first, apart, present);
#pragma unroll
    for (const auto& vector : portion.centred) {
#pragma unroll
      for (const T coordinate : vector) largest[0] = max_keeping_nan(largest[0], magnitude(coordinate));
    }
  }
  merge_lanes<false>(largest, launch.lanes);
  const T unit = is_moderate(largest[0]) ? unit_for(largest[0]) : T(0), inverse = inverse_of(unit);

  const int packed_rows = (features + kRowFeatures - 1) / kRowFeatures, in_tile = int(slot % plan::kGemmTile);
  const int packed_row = for_group_min && side == Side::y ? packed_row_for_adjacent(in_tile) : in_tile;
  char* packed_tiles = operand.tiles_of(blockIdx.z, slot);
  double norm[1] = {};
  const auto put = [&](int k, int position, const Number* numbers) {
    if (side == Side::y_in_steps || k >= packed_rows * kRowFeatures) return;
    const int byte = position * sizeof(Number);
    char* chunk =
        packed_tiles + int64_t{k / kRowFeatures} * plan::kPackedTileBytes + chunk_offset(packed_row, byte / 16);
    store_vector<kWidth>(reinterpret_cast<Number*>(chunk + byte % 16), numbers);
  };
#pragma unroll 1
  for (int first = lane * kWidth; first < packed_rows * kRowFeatures; first += span) {
    const Portion<T> portion(row, problem.y.dtype, scaling, centre, first, apart, present);
#pragma unroll
    for (int v = 0, k = first; v < Portion<T>::kVectors; ++v, k += apart) {
      Number high[kWidth], low[kWidth];
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const Stored<kFormat> number = stored<kFormat>(portion.centred[v][e], inverse);
        norm[0] += double(number.value()) * double(number.value());
        high[e] = number.high;
        if constexpr (kFormat == Format::fp16x3) low[e] = number.low;
      }
      put(k, k % kRowFeatures, high);
      if constexpr (kFormat == Format::fp16x3) put(k, kRowFeatures + k % kRowFeatures, low);
    }
  }
  merge_lanes<true>(norm, launch.lanes);
  if (lane == 0) {
    const bool usable = unit != 0 || largest[0] == 0;
    operand.stats[blockIdx.z * operand.slots + slot] = {usable ? T(norm[0] * unit * unit) : T(NAN), unit};
  }
}

// Packs y transposed, for backward. A block takes one step of one feature tile, and a thread one feature.
//
// In gradient_gemm, lane t of a quad computes the weights of rows t, t + 4, and so on, which avoids bank conflicts. The
// rows are stored in the order in which the MMA consumes those weights.
template <Format kFormat, class T>
__global__ void __launch_bounds__(plan::max_subtiles(kFormat) * plan::kSubtileFeatures)
    transpose_rows(const __grid_constant__ Vjp vjp, const Launch launch, const Centres<T> centres,
                   const Operand<T> operand, T guard) {
  constexpr int kStep = plan::step_rows(kFormat);
  using Number = decltype(Stored<kFormat>::high);
  constexpr int kChunk = 16 / sizeof(Number), kChunks = kStep / kChunk;
  const Problem& problem = vjp.problem;
  const StepPlace step(vjp, launch.origin.batches + blockIdx.z, launch.first_split * launch.split_length + blockIdx.x,
                       kStep);
  const int64_t first_slot = blockIdx.z * operand.slots + int64_t{blockIdx.x} * kStep;
  const int64_t step_index = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * (operand.slots / kStep) + blockIdx.x;
  const int bytes = plan::step_bytes(kFormat, blockDim.x / plan::kSubtileFeatures);
  char* const packed_step = operand.packed_tiles + step_index * bytes;

  __shared__ T inverse_units[kStep];
  __shared__ int pivot_offsets[kStep];
  if (const int j = threadIdx.x; j < kStep) {
    const RowStats<T> stats = operand.stats[first_slot + j];
    reinterpret_cast<ColumnStats<T>*>(packed_step)[j] = {min_distance(stats.norm, guard, problem.metric.squared),
                                                         stats.unit};
    inverse_units[j] = inverse_of(stats.unit);
    pivot_offsets[j] = centres.uses_pivots(blockIdx.z) ? operand.cells[first_slot + j] * centres.features : 0;
  }
  __syncthreads();

  const int64_t feature = int64_t{blockIdx.y} * blockDim.x + threadIdx.x;
  const int rows = feature < problem.features ? int(min<int64_t>(kStep, problem.cols - step.col)) : 0;
  const T* pivots = centres.row(blockIdx.z, 0) + feature;
  const T* source = row_of<T>(problem.y, problem.batch.offsets(step.batch).y, step.col) + feature;
  Number high[kStep], low[kStep];
#pragma unroll
  for (int j = 0; j < kStep; ++j, source += problem.y.row_stride) {
    const T centred = j < rows ? __ldg(source) - __ldg(pivots + pivot_offsets[j]) : T(0);
    const Stored<kFormat> number = stored<kFormat>(centred, inverse_units[j]);
    const int position = kFormat == Format::fp64 ? j % 4 * 4 + j / 4 : j / 8 * 8 + j % 4 * 2 + j / 4 % 2;
    high[position] = number.high;
    if constexpr (kFormat == Format::fp16x3) low[position] = number.low;
  }

  // The second half of a packed row holds the low halves in fp16x3, and the tile's second 128 features in fp16.
  constexpr int kPackedRows =
      (plan::step_bytes(kFormat, plan::max_subtiles(kFormat)) - plan::kColumnStatsBytes) / plan::kPackedRowBytes;
  __shared__ int4 packed[kPackedRows * plan::kPackedRowBytes / sizeof(int4)];
  char* const packed_tile = reinterpret_cast<char*>(packed);
  const int packed_row = threadIdx.x % kPackedRows, first = threadIdx.x / kPackedRows * kChunks;
  const auto put = [&](int chunk, const Number* numbers) {
    store_vector<kChunk>(reinterpret_cast<Number*>(packed_tile + chunk_offset(packed_row, chunk)), numbers);
  };
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    put(first + chunk, high + chunk * kChunk);
    if constexpr (kFormat == Format::fp16x3) put(kChunks + chunk, low + chunk * kChunk);
  }
  // The tile goes through shared memory, so that its stores are coalesced.
  __syncthreads();
  for (int e = threadIdx.x; e < (bytes - plan::kColumnStatsBytes) / int(sizeof(int4)); e += blockDim.x)
    reinterpret_cast<int4*>(packed_step + plan::kColumnStatsBytes)[e] = packed[e];
}

}  // namespace

void launch_packing(const Job& job) {
  with_format(job, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using T = RealOf<kFormat>;
    const Operands<T> operands = operands_of<T>(job);
    const Side side = side_of(job);
    if (job.launch.kernel == plan::Kernel::transpose_y) {
      start(transpose_rows<kFormat, T>, job, 0, job.task(), job.launch, operands.centres, operands.y,
            T(std::get<plan::GradientGemm>(job.pass.config).guard));
    } else {
      auto kernel = pack_rows<kFormat, T>;
      if constexpr (kFormat != Format::fp64) {
        if (side == Side::y && job.problem().y.is_half()) kernel = pack_rows<kFormat, T, HalfBits>;
        if (side == Side::y && job.problem().y.scalings) kernel = pack_rows<kFormat, T, ScaledHalfBits>;
      }
      start(kernel, job, 0, job.task(), job.launch, operands.centres, side == Side::x ? operands.x : operands.y, side,
            std::holds_alternative<Search>(job.plan.job));
    }
  });
}

}  // namespace cdist::cuda
