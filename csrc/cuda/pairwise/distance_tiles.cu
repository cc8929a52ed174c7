// distances[i][j] = finalize(accumulate(sum, x[i][k], y[j][k]) over the features k), for any metric.
//
// A block owns one tile of one matrix, over one split of the features. Pairs whose sum left the safe range are
// recomputed with rescaling. That decision depends on the pair alone, which keeps cdist(x, x) bitwise symmetric.
// Error: at most Metric::kRun + 4 roundings of the sum, for any number of features.
#include <climits>

#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/mainloop/tiles.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// A block's rows, and where their distances go. Y is the type in which y is stored.
template <class T, class Y>
struct TileView {
  TileRows<T> x;
  TileRows<Y> y;
  int features;
  int64_t first_row, first_col, base;
  int row_step;

  __device__ __forceinline__ int64_t row(int r) const { return first_row + r * row_step; }
  __device__ __forceinline__ bool keeps(const OutputView& output, int r, int c) const {
    return x.has(r) && y.has(c) && output.keeps(row(r), first_col + c);
  }
  __device__ __forceinline__ int64_t offset(const OutputView& output, int r, int c) const {
    return base + output.matrix.offset(row(r), first_col + c);
  }
};

template <class Tile, class Y, class T = typename Tile::T>
__device__ __forceinline__ TileView<T, Y> locate(const Problem& problem, const Launch& launch, const OutputView& output,
                                                 int phases) {
  const TilePlace place = TilePlace::of(launch);
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const int phase = blockIdx.y & (phases - 1), phase_bits = __ffs(phases) - 1;
  const int64_t top = (place.row_tile - phase) * Tile::kRows + phase;
  TileView<T, Y> view;
  view.features = place.split.length;
  view.base = output.base(place.split.index, place.batch);
  view.row_step = phases;
  view.first_row = launch.origin.rows + top;

  // With row phases, all rows of a block start at the same offset in a sector, so one shift aligns every store.
  const int64_t row_start = view.base + view.first_row * output.matrix.row_stride + launch.origin.cols;
  const int shift = phases > 1 ? int(row_start & (plan::kSectorBytes / sizeof(T) - 1)) : 0;
  const int64_t left = place.col_tile * Tile::kCols - shift;
  view.first_col = launch.origin.cols + left;

  const int64_t rows = (launch.size.rows - top + phases - 1) >> phase_bits;
  view.x = {row_of<T>(problem.x, at.x, view.first_row) + place.split.begin, problem.x.row_stride * phases, 0,
            int(min<int64_t>(rows, Tile::kRows))};
  view.y = {row_of<Y>(problem.y, at.y, view.first_col) + place.split.begin,
            problem.y.row_stride,
            left < 0 ? shift : 0,
            int(min<int64_t>(launch.size.cols - left, Tile::kCols)),
            problem.y.dtype,
            kIsScaled<Y> ? problem.y_scaling(at, view.first_col) : nullptr};
  if (Tile::kRows * Tile::kCols <= plan::kMaxPaddedTile && !problem.is_dense()) {
    // Only searches have padding, and they use no row phases.
    view.x.end = int(max<int64_t>(problem.x.segments.real_rows(place.batch, view.first_row, view.x.end), 0));
    view.y.end = int(max<int64_t>(problem.y.segments.real_rows(place.batch, view.first_col, view.y.end), 0));
  }
  return view;
}

// Bit r * kThreadCols + c stands for the thread's pair (r, c).
struct RangeFlags {
  uint64_t out_of_range = 0, zero = 0;
};

// Sums are never negative, so their leading bits order them as integers, which have a three-way min and max.
__device__ __forceinline__ int leading_bits(float a) { return __float_as_int(a); }
__device__ __forceinline__ int leading_bits(double a) { return __double2hiint(a); }

template <class Tile, class Metric, class T, class Y>
__device__ __forceinline__ RangeFlags check_range(const Metric& metric, const typename Tile::Sums& sums,
                                                  const TileView<T, Y>& view, bool same_points) {
  int minimum = INT_MAX, maximum = 0;
#pragma unroll
  for (const auto& row : sums) {
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; c += 2) {
      minimum = __vimin3_s32(minimum, leading_bits(row[c]), leading_bits(row[c + 1]));
      maximum = __vimax3_s32(maximum, leading_bits(row[c]), leading_bits(row[c + 1]));
    }
  }
  RangeFlags flagged_pairs;
  if (minimum > leading_bits(metric.lowest) && maximum < leading_bits(metric.highest)) return flagged_pairs;
#pragma unroll
  for (int r = 0; r < Tile::kThreadRows; ++r) {
    const int64_t itself = view.row(Tile::row(r)) - view.first_col;
    const int diagonal = same_points && itself >= 0 && itself < Tile::kCols ? int(itself) : -1;
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; ++c) {
      const uint64_t bit = uint64_t{1} << (r * Tile::kThreadCols + c);
      const bool matters = view.x.has(Tile::row(r)) & view.y.has(Tile::col(c)) & (Tile::col(c) != diagonal);
      if (matters & ((sums[r][c] < metric.lowest) | (sums[r][c] > metric.highest))) flagged_pairs.out_of_range |= bit;
      if (sums[r][c] == 0) flagged_pairs.zero |= bit;
    }
  }
  return flagged_pairs;
}

template <class Tile, class Stored, class T>
__device__ __forceinline__ bool holds_tiny(const TileRows<Stored>& rows, int features, T tiny) {
  constexpr int kLanes = 8, kInFlight = 8;
  bool found = false;
#pragma unroll 1
  for (int r = rows.begin + threadIdx.x / kLanes; r < rows.end; r += Tile::kThreads / kLanes) {
    const Stored* row = rows.first + r * rows.stride;
#pragma unroll 1
    for (int k = threadIdx.x % kLanes; k < features; k += kLanes * kInFlight) {
      T sizes[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u)
        sizes[u] = k + u * kLanes < features ? magnitude(widened(row[k + u * kLanes], rows.dtype)) : T(0);
#pragma unroll
      for (const T size : sizes) found |= (size != 0) & (size < tiny);
    }
  }
  return found;
}

// Finds each pair's largest difference, and then sums relative to it. That takes more registers per pair, so a large
// tile is processed a quarter at a time. Each thread keeps the same pairs as before.
template <class Tile, class Part, class Metric, class T, class Y>
__device__ __forceinline__ void recompute_rescaled(const Metric& metric, const TileView<T, Y>& view,
                                                   const OutputView& output, uint64_t flagged,
                                                   typename Part::Stage* stages) {
  constexpr int kAcross = Tile::kCols / Part::kCols, kParts = kAcross * (Tile::kRows / Part::kRows);
#pragma unroll 1
  for (int part = 0; part < kParts; ++part) {
    const int down = part / kAcross, across = part % kAcross;
    const TileRows<T> x = view.x.from(down * Part::kRows);
    const TileRows<Y> y = view.y.from(across * Part::kCols);
    const uint64_t bits = flagged >> (down * Part::kThreadRows * Tile::kThreadCols + across * Part::kThreadCols);
    const auto needs_recompute = [&](int r, int c) -> bool { return bits >> (r * Tile::kThreadCols + c) & 1; };
    const auto for_each_pair = [](auto visit) {
#pragma unroll
      for (int r = 0; r < Part::kThreadRows; ++r) {
#pragma unroll
        for (int c = 0; c < Part::kThreadCols; ++c) visit(r, c);
      }
    };

    bool wanted = false;
    for_each_pair([&](int r, int c) { wanted |= needs_recompute(r, c); });
    if (!__syncthreads_or(wanted)) continue;
    typename Part::Sums largest, sums;
    mainloop<Part, Chebyshev<T>::kRun, 1>(x, y, view.features, stages, largest, [](T maximum, T a, T b, int, int) {
      return Chebyshev<T>().accumulate(maximum, a, b);
    });

    wanted = false;
    typename Metric::Scale scales[Part::kThreadRows][Part::kThreadCols];
    for_each_pair([&](int r, int c) {
      wanted |= needs_recompute(r, c) && largest[r][c] != 0;
      scales[r][c] = Metric::scale(largest[r][c]);
    });
    if (!__syncthreads_or(wanted)) continue;  // equal rows, which already hold 0
    mainloop<Part, Metric::kRun, 1>(x, y, view.features, stages, sums, [&](T sum, T a, T b, int r, int c) {
      return metric.scaled_accumulate(sum, a, b, scales[r][c]);
    });

    // This rare loop stays rolled and goes through local memory. Unrolled, it would be most of the kernel's code.
    T results[Part::kThreadRows * Part::kThreadCols][2];
    for_each_pair([&](int r, int c) {
      results[r * Part::kThreadCols + c][0] = largest[r][c];
      results[r * Part::kThreadCols + c][1] = sums[r][c];
    });
#pragma unroll 1
    for (int pair = 0; pair < Part::kThreadRows * Part::kThreadCols; ++pair) {
      const int r = pair / Part::kThreadCols, c = pair % Part::kThreadCols;
      const int row = down * Part::kRows + Part::row(r), col = across * Part::kCols + Part::col(c);
      if (needs_recompute(r, c) && view.keeps(output, row, col)) {
        store(output.matrix, view.offset(output, row, col),
              rescaled_distance(metric, results[pair][0], results[pair][1]));
      }
    }
  }
}

template <class Tile, class T, class Y>
__device__ __forceinline__ bool is_whole_and_aligned(const TileView<T, Y>& view, const OutputView& output) {
  const PairMatrix& out = output.matrix;
  const int64_t address = reinterpret_cast<int64_t>(out.data) + view.offset(output, 0, 0) * size_of(out.dtype);
  return view.x.end == Tile::kRows && view.y.begin == 0 && view.y.end == Tile::kCols && out.condensed_rows == 0 &&
         (address & (Tile::kColGroup * size_of(out.dtype) - 1)) == 0 &&
         out.row_stride * view.row_step % Tile::kColGroup == 0;
}

template <class Tile, class T, class Y>
__device__ __forceinline__ void store_from_registers(const typename Tile::Sums& values, const TileView<T, Y>& view,
                                                     const OutputView& output) {
  const int64_t pitch = output.matrix.row_stride * view.row_step;
  const int64_t corner = view.base + view.row(Tile::row(0)) * output.matrix.row_stride + view.first_col + Tile::col(0);
  with_elements<T>(output.matrix, [&](auto* out) {
#pragma unroll
    for (int r = 0; r < Tile::kThreadRows; ++r) {
      auto* line =
          out + corner + (r / Tile::kRowGroup * Tile::kRowThreads * Tile::kRowGroup + r % Tile::kRowGroup) * pitch;
#pragma unroll
      for (int c = 0; c < Tile::kThreadCols; c += Tile::kColGroup) {
        stream_vector<Tile::kColGroup>(line + c * Tile::kColThreads, &values[r][c]);
      }
    }
  });
}

// Partial tiles, unaligned rows and the condensed layout go through shared memory, so that the stores are coalesced.
template <class Tile, class T, class Y>
__device__ __forceinline__ void store_through_shared(const typename Tile::Sums& values, const TileView<T, Y>& view,
                                                     const OutputView& output, typename Tile::Stage* stages) {
  constexpr int kBandRows = Tile::kRowThreads * Tile::kRowGroup, kLanes = min(Tile::kCols, +kWarp);
  static_assert(kBandRows * Tile::kCols * sizeof(T) <= 2 * sizeof(typename Tile::Stage));
  T* band = reinterpret_cast<T*>(stages);
#pragma unroll
  for (int first = 0; first < Tile::kThreadRows; first += Tile::kRowGroup) {
    const int top = first * Tile::kRowThreads;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < Tile::kRowGroup; ++r) {
#pragma unroll
      for (int c = 0; c < Tile::kThreadCols; c += Tile::kColGroup) {
        store_vector<Tile::kColGroup>(band + Tile::row(r) * Tile::kCols + Tile::col(c), &values[first + r][c]);
      }
    }
    __syncthreads();
    with_elements<T>(output.matrix, [&](auto* out) {
#pragma unroll 1
      for (int r = threadIdx.x / kLanes; r < min(kBandRows, view.x.end - top); r += Tile::kThreads / kLanes) {
        const int64_t diagonal = output.matrix.condensed_rows ? view.row(top + r) - view.first_col : -1;
        const int begin = int(min<int64_t>(max<int64_t>(view.y.begin, diagonal + 1), Tile::kCols));
        const int64_t line = view.offset(output, top + r, begin) - begin;
        store_row<Tile::kCols, kLanes>(out, line, band + r * Tile::kCols, begin, view.y.end);
      }
    });
  }
}

template <class Metric, int kShape, class Y = typename Metric::Real>
__global__ void __launch_bounds__(plan::tile_shape(kShape).threads(), plan::tile_shape(kShape).blocks_per_sm)
    distance_tiles(const __grid_constant__ Problem problem, const Launch launch, const OutputView output,
                   const Metric metric, int phases, const TileFlags flags, bool halves) {
  using T = typename Metric::Real;
  using Whole = Tile<T, kShape>;
  __shared__ typename Whole::Stage stages[2];

  if (block_is_idle(launch)) return;
  launch_dependents(launch);
  if (Metric::kHasGemmBounds && flags.data) {
    const plan::Extent& at = launch.origin;
    if (!__ldg(&flags.at(at.batches + blockIdx.z, at.rows + int64_t{blockIdx.y} * Whole::kRows,
                         at.cols + int64_t{blockIdx.x} * Whole::kCols)))
      return;
  }
  const TileView<T, Y> view = locate<Whole, Y>(problem, launch, output, phases);
  const bool is_below_diagonal = problem.distances.condensed_rows && view.first_col + Whole::kCols <= view.first_row;
  if (is_below_diagonal || view.x.end <= 0 || view.y.end <= 0) return wait_for_previous_grid(launch);

  typename Whole::Sums sums;
  Metric::with_fast_accumulate(metric, [&](const auto& form) {
    mainloop<Whole, Metric::kRun, Metric::kMainloopUnroll>(
        view.x, view.y, view.features, stages, sums,
        [&](T sum, T a, T b, int, int) { return form.accumulate(sum, a, b); });
  });

  wait_for_previous_grid(launch);
  // Unit rows have squared distances, which are never computed again.
  constexpr bool kRescales = Metric::kRescales && !kIsScaled<Y>;
  RangeFlags flagged_pairs;
  if constexpr (kRescales) flagged_pairs = check_range<Whole>(metric, sums, view, problem.same_points);
  finalize_all(metric, sums);
  if (Metric::kIsEuclidean && std::is_same_v<Y, T> && halves) {
#pragma unroll
    for (auto& row : sums) {
#pragma unroll
      for (T& sum : row) sum = cosine_distance(sum);
    }
  }
  if (is_whole_and_aligned<Whole>(view, output)) {
    store_from_registers<Whole>(sums, view, output);
  } else {
    store_through_shared<Whole>(sums, view, output, stages);
  }

  if constexpr (kRescales) {
    if (!__syncthreads_or(flagged_pairs.out_of_range != 0)) return;
    // Padding and duplicate rows often give sums of 0, which are exact unless tiny inputs could have underflowed.
    const bool needed = (flagged_pairs.out_of_range & ~flagged_pairs.zero) != 0 ||
                        holds_tiny<Whole>(view.x, view.features, metric.tiny_input) ||
                        holds_tiny<Whole>(view.y, view.features, metric.tiny_input);
    if (!__syncthreads_or(needed)) return;
    using Part = Tile<T, kShape, 4>;
    recompute_rescaled<Whole, Part>(metric, view, output, flagged_pairs.out_of_range,
                                    reinterpret_cast<typename Part::Stage*>(stages));
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::DistanceTiles& config) {
  with_metric(job.problem(), [&](auto metric) {
    using Metric = std::decay_t<decltype(metric)>;
    with_index<plan::kTileShapeCount>(config.shape, [&](auto shape) {
      constexpr int kShape = decltype(shape)::value;
      if constexpr (kShape >= plan::largest_tile_shape(Metric::kHasLargeTile)) {
        auto kernel = distance_tiles<Metric, kShape>;
        if constexpr (kShape == plan::kHalfRowsTileShape && !Metric::kIsDouble) {
          if (job.problem().y.is_half()) kernel = distance_tiles<Metric, kShape, HalfBits>;
          if constexpr (Metric::kIsEuclidean) {
            if (job.problem().y.scalings) kernel = distance_tiles<Metric, kShape, ScaledHalfBits>;
          }
        }
        start(kernel, job, 0, job.problem(), job.launch, job.output(), metric, job.pass.row_phases, job.flags(),
              job.pass.halves);
      }
    });
  });
}

}  // namespace cdist::cuda
