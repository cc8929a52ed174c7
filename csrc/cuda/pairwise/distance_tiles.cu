// distances[i][j] = finish(sum over k of step(x[i][k] - y[j][k])), for any norm.
//
// A block owns one tile of one matrix, over one slice of the features. Pairs whose sum left the safe range are redone
// rescaled. Whether a pair is redone depends on that pair alone, which keeps cdist(x, x) symmetric to the bit.
// Error: at most Norm::kRun + 4 roundings of the sum, for any number of features.
#include <climits>

#include "cuda/arch/grid.cuh"
#include "cuda/epilogue/store_rows.cuh"
#include "cuda/launchers.cuh"
#include "cuda/mainloop/tiles.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// A block's rows, and where their distances go.
template <class T>
struct TileView {
  TileRows<T> x, y;
  int features;
  int64_t first_row, first_col, base;
  int row_step;

  __device__ __forceinline__ int64_t row(int r) const { return first_row + r * row_step; }
  __device__ __forceinline__ bool keeps(const Sink& sink, int r, int c) const {
    return x.has(r) && y.has(c) && sink.keeps(row(r), first_col + c);
  }
  __device__ __forceinline__ int64_t offset(const Sink& sink, int r, int c) const {
    return base + sink.matrix.offset(row(r), first_col + c);
  }
};

template <class Tile, class T = typename Tile::T>
__device__ __forceinline__ TileView<T> locate(const Problem& problem, const Launch& launch, const Sink& sink,
                                              int phases) {
  const TilePlace place = TilePlace::of(launch);
  const BatchOffsets at = problem.batch.offsets(place.batch);
  const int phase = blockIdx.y & (phases - 1), phase_bits = __ffs(phases) - 1;
  const int64_t top = (place.row_tile - phase) * Tile::kRows + phase;
  TileView<T> view;
  view.features = place.slice.length;
  view.base = sink.base(place.slice.index, place.batch);
  view.row_step = phases;
  view.first_row = launch.origin.rows + top;

  // With phases, the rows of a block all start equally far into a sector, so one shift aligns every store.
  const int64_t row_start = view.base + view.first_row * sink.matrix.row_stride + launch.origin.cols;
  const int shift = phases > 1 ? int(row_start & (plan::kSectorBytes / sizeof(T) - 1)) : 0;
  const int64_t left = place.col_tile * Tile::kCols - shift;
  view.first_col = launch.origin.cols + left;

  const int64_t rows = (launch.size.rows - top + phases - 1) >> phase_bits;
  view.x = {row_of<T>(problem.x, at.x, view.first_row) + place.slice.begin, problem.x.row_stride * phases, 0,
            int(lesser<int64_t>(rows, Tile::kRows))};
  view.y = {row_of<T>(problem.y, at.y, view.first_col) + place.slice.begin, problem.y.row_stride, left < 0 ? shift : 0,
            int(lesser<int64_t>(launch.size.cols - left, Tile::kCols))};
  return view;
}

// Bit r * kThreadCols + c stands for the thread's pair (r, c).
struct Doubts {
  uint64_t out_of_range = 0, zero = 0;
};

// Sums are not negative, so their leading bits order them, and integers compare three at a time.
__device__ __forceinline__ int leading_bits(float a) { return __float_as_int(a); }
__device__ __forceinline__ int leading_bits(double a) { return __double2hiint(a); }

template <class Tile, class Norm, class T>
__device__ __forceinline__ Doubts find_doubts(const Norm& norm, const typename Tile::Sums& sums,
                                              const TileView<T>& view, bool same_points) {
  int least = INT_MAX, most = 0;
#pragma unroll
  for (const auto& row : sums) {
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; c += 2) {
      least = __vimin3_s32(least, leading_bits(row[c]), leading_bits(row[c + 1]));
      most = __vimax3_s32(most, leading_bits(row[c]), leading_bits(row[c + 1]));
    }
  }
  Doubts doubts;
  if (least > leading_bits(norm.lowest) && most < leading_bits(norm.highest)) return doubts;
#pragma unroll
  for (int r = 0; r < Tile::kThreadRows; ++r) {
    const int64_t itself = view.row(Tile::row(r)) - view.first_col;
    const int diagonal = same_points && itself >= 0 && itself < Tile::kCols ? int(itself) : -1;
#pragma unroll
    for (int c = 0; c < Tile::kThreadCols; ++c) {
      const uint64_t bit = uint64_t{1} << (r * Tile::kThreadCols + c);
      const bool matters = view.x.has(Tile::row(r)) & view.y.has(Tile::col(c)) & (Tile::col(c) != diagonal);
      if (matters & ((sums[r][c] < norm.lowest) | (sums[r][c] > norm.highest))) doubts.out_of_range |= bit;
      if (sums[r][c] == 0) doubts.zero |= bit;
    }
  }
  return doubts;
}

template <class Tile, class T>
__device__ __forceinline__ bool holds_tiny(const TileRows<T>& rows, int features, T tiny) {
  constexpr int kLanes = 8, kInFlight = 8;
  bool found = false;
#pragma unroll 1
  for (int r = rows.begin + threadIdx.x / kLanes; r < rows.end; r += Tile::kThreads / kLanes) {
    const T* row = rows.first + r * rows.stride;
#pragma unroll 1
    for (int k = threadIdx.x % kLanes; k < features; k += kLanes * kInFlight) {
      T sizes[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) sizes[u] = k + u * kLanes < features ? magnitude(row[k + u * kLanes]) : T(0);
#pragma unroll
      for (const T size : sizes) found |= (size != 0) & (size < tiny);
    }
  }
  return found;
}

// Finds each pair's largest difference, then sums relative to it. That takes more registers a pair, so a large tile
// goes a quarter at a time; each thread keeps its own pairs.
template <class Tile, class Part, class Norm, class T>
__device__ __forceinline__ void redo_rescaled(const Norm& norm, const TileView<T>& view, const Sink& sink,
                                              uint64_t doubted, typename Part::Stage* stages) {
  constexpr int kAcross = Tile::kCols / Part::kCols, kParts = kAcross * (Tile::kRows / Part::kRows);
#pragma unroll 1
  for (int part = 0; part < kParts; ++part) {
    const int down = part / kAcross, across = part % kAcross;
    const TileRows<T> x = view.x.from(down * Part::kRows), y = view.y.from(across * Part::kCols);
    const uint64_t bits = doubted >> (down * Part::kThreadRows * Tile::kThreadCols + across * Part::kThreadCols);
    const auto is_doubted = [&](int r, int c) -> bool { return bits >> (r * Tile::kThreadCols + c) & 1; };
    const auto for_each_pair = [](auto visit) {
#pragma unroll
      for (int r = 0; r < Part::kThreadRows; ++r) {
#pragma unroll
        for (int c = 0; c < Part::kThreadCols; ++c) visit(r, c);
      }
    };

    bool wanted = false;
    for_each_pair([&](int r, int c) { wanted |= is_doubted(r, c); });
    if (!__syncthreads_or(wanted)) continue;
    typename Part::Sums largest, sums;
    sweep<Part, Chebyshev<T>::kRun, 1>(x, y, view.features, stages, largest,
                                       [](T most, T t, int, int) { return Chebyshev<T>().step(most, t); });

    wanted = false;
    typename Norm::Scale scales[Part::kThreadRows][Part::kThreadCols];
    for_each_pair([&](int r, int c) {
      wanted |= is_doubted(r, c) && largest[r][c] != 0;
      scales[r][c] = Norm::scale(largest[r][c]);
    });
    if (!__syncthreads_or(wanted)) continue;  // equal rows, which already hold 0
    sweep<Part, Norm::kRun, 1>(x, y, view.features, stages, sums,
                               [&](T sum, T t, int r, int c) { return norm.scaled_step(sum, t, scales[r][c]); });

    // Rolled, through local memory: this is rare, and unrolled it would be most of the kernel.
    T results[Part::kThreadRows * Part::kThreadCols][2];
    for_each_pair([&](int r, int c) {
      results[r * Part::kThreadCols + c][0] = largest[r][c];
      results[r * Part::kThreadCols + c][1] = sums[r][c];
    });
#pragma unroll 1
    for (int pair = 0; pair < Part::kThreadRows * Part::kThreadCols; ++pair) {
      const int r = pair / Part::kThreadCols, c = pair % Part::kThreadCols;
      const int row = down * Part::kRows + Part::row(r), col = across * Part::kCols + Part::col(c);
      if (is_doubted(r, c) && view.keeps(sink, row, col)) {
        store(sink.matrix, view.offset(sink, row, col), rescaled_distance(norm, results[pair][0], results[pair][1]));
      }
    }
  }
}

template <class Tile, class T>
__device__ __forceinline__ bool is_whole_and_aligned(const TileView<T>& view, const Sink& sink) {
  const PairMatrix& out = sink.matrix;
  const int64_t address = reinterpret_cast<int64_t>(out.data) + view.offset(sink, 0, 0) * size_of(out.dtype);
  return view.x.end == Tile::kRows && view.y.begin == 0 && view.y.end == Tile::kCols && out.condensed_rows == 0 &&
         (address & (Tile::kColGroup * size_of(out.dtype) - 1)) == 0 &&
         out.row_stride * view.row_step % Tile::kColGroup == 0;
}

template <class Tile, class T>
__device__ __forceinline__ void store_from_registers(const typename Tile::Sums& values, const TileView<T>& view,
                                                     const Sink& sink) {
  const int64_t pitch = sink.matrix.row_stride * view.row_step;
  const int64_t corner = view.base + view.row(Tile::row(0)) * sink.matrix.row_stride + view.first_col + Tile::col(0);
  with_elements<T>(sink.matrix, [&](auto* out) {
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

// Edges, unaligned rows and the condensed layout: through shared memory, so that adjacent lanes store adjacent entries.
template <class Tile, class T>
__device__ __forceinline__ void store_through_shared(const typename Tile::Sums& values, const TileView<T>& view,
                                                     const Sink& sink, typename Tile::Stage* stages) {
  constexpr int kBandRows = Tile::kRowThreads * Tile::kRowGroup, kLanes = lesser(Tile::kCols, +kWarp);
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
    with_elements<T>(sink.matrix, [&](auto* out) {
#pragma unroll 1
      for (int r = threadIdx.x / kLanes; r < lesser(kBandRows, view.x.end - top); r += Tile::kThreads / kLanes) {
        const int64_t diagonal = sink.matrix.condensed_rows ? view.row(top + r) - view.first_col : -1;
        const int begin = int(lesser<int64_t>(greater<int64_t>(view.y.begin, diagonal + 1), Tile::kCols));
        const int64_t line = view.offset(sink, top + r, begin) - begin;
        store_row<Tile::kCols, kLanes>(out, line, band + r * Tile::kCols, begin, view.y.end);
      }
    });
  }
}

template <class Norm, int kVariant>
__global__ void __launch_bounds__(plan::tile_shape(kVariant).threads(), plan::tile_shape(kVariant).resident)
    distance_tiles(const __grid_constant__ Problem problem, const Launch launch, const Sink sink, const Norm norm,
                   int phases, const TileFlags flags) {
  using T = typename Norm::Real;
  using Whole = Tile<T, kVariant>;
  __shared__ typename Whole::Stage stages[2];

  if (block_is_idle(launch)) return;
  admit_next_launch(launch);
  if (Norm::kKind == NormKind::euclidean && flags.data) {
    const plan::Extent& at = launch.origin;
    if (!flags.at(at.batches + blockIdx.z, at.rows + int64_t{blockIdx.y} * Whole::kRows,
                  at.cols + int64_t{blockIdx.x} * Whole::kCols))
      return;
  }
  const TileView<T> view = locate<Whole>(problem, launch, sink, phases);
  if (problem.distances.condensed_rows && view.first_col + Whole::kCols <= view.first_row)
    return outlast_previous_launch(launch);

  typename Whole::Sums sums;
  with_quickest_step(norm, [&](auto step) {
    sweep<Whole, Norm::kRun, kSweepUnroll<Norm>>(view.x, view.y, view.features, stages, sums, step);
  });

  outlast_previous_launch(launch);
  Doubts doubts;
  if constexpr (Norm::kRescales) doubts = find_doubts<Whole>(norm, sums, view, problem.same_points);
  finish_all(norm, sums);
  if (is_whole_and_aligned<Whole>(view, sink)) {
    store_from_registers<Whole>(sums, view, sink);
  } else {
    store_through_shared<Whole>(sums, view, sink, stages);
  }

  if constexpr (Norm::kRescales) {
    if (!__syncthreads_or(doubts.out_of_range != 0)) return;
    // Padding and duplicates are common, and their zeros are exact unless something tiny underflowed.
    const bool needed = (doubts.out_of_range & ~doubts.zero) != 0 ||
                        holds_tiny<Whole>(view.x, view.features, norm.tiny_input) ||
                        holds_tiny<Whole>(view.y, view.features, norm.tiny_input);
    if (!__syncthreads_or(needed)) return;
    using Part = Tile<T, kVariant, 4>;
    redo_rescaled<Whole, Part>(norm, view, sink, doubts.out_of_range, reinterpret_cast<typename Part::Stage*>(stages));
  }
}

}  // namespace

void launch_distance_tiles(const Job& job, const Sink& sink) {
  with_norm(job.task.problem, [&](auto norm) {
    using Norm = std::decay_t<decltype(norm)>;
    with_index<plan::kTileShapeCount>(job.pass.variant, [&](auto variant) {
      constexpr int kVariant = decltype(variant)::value;
      if constexpr (plan::has_tile_shape(kVariant, Norm::kKind, RealTraits<typename Norm::Real>::kDtype)) {
        start(distance_tiles<Norm, kVariant>, job, 0, job.task.problem, job.launch, sink, norm, job.pass.row_phases,
              flags_of(job));
      }
    });
  });
}

}  // namespace cdist::cuda
