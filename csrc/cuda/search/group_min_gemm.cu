// The group bounds of a search, computed with the GEMM mainloop. With a and b the packed rows:
//
//   bound[i][g] = min of |a|^2 + |b|^2 - 2 a.b over group g,   or 0 if one of the rows could not be packed
//
// These are approximate squared distances, and the selection allows for their error when it rules a group out. For
// inner products the error depends on both rows, so it is subtracted here, and the bound is a true one:
//
//   bound[i][g] = the code of |a| min of (-a.b / |a| - error |b|) over group g
//
// With pivots, a and b are residuals and U and V come from the pivot tables, as in distance_gemm. The error is then
// subtracted here too:
//
//   bound[i][g] = min of U + V - 2 a.b - error (|a|^2 + |b|^2) over group g
//
// A long list also gets each group's second smallest value (see plan::Selection). For a short one, a bound may
// instead list its group's close columns (see close_columns.cuh).
//
// A block owns a few adjacent 128 x 128 tiles, and a thread 32 adjacent columns of two rows in each. The pipeline runs
// on from one tile to the next, since with short rows a block would otherwise spend most of its time starting.
#include "cuda/mainloop/gemm.cuh"
#include "cuda/mainloop/pivot_tables.cuh"
#include "cuda/search/close_columns.cuh"

namespace cdist::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

constexpr int kOwnCols = plan::kMaxGemmGroup;

// The packed tiles of x repeat for each tile of columns. Those of y may be followed by a pivot table that is not used.
struct AcrossTiles {
  int steps, y_steps;

  __device__ __forceinline__ int piece(int source, int step) const {
    const unsigned tile = unsigned(step) / steps;
    return step - tile * steps + (source == 0 ? 0 : tile * y_steps);
  }
};

// Stores the bounds of one of the thread's rows, for groups of kGroup columns. value_of(col) is never NaN. `x_term` is
// what each value lacks: a factor for an inner product, and otherwise a summand.
template <int kGroup, bool kIsProduct, class T, class ValueOf>
__device__ __forceinline__ void store_bounds(T* bounds, int64_t second_offset, ValueOf value_of, T x_term,
                                             Closeness<T> closeness) {
  constexpr int kCount = kOwnCols / kGroup, kWidth = min(kCount, +kVectorWidth<T>);
  const auto bound_of = [&](T value) {
    return fmax(kIsProduct ? code_of_signed(value * x_term) : value + x_term, T(0));  // NaN gives 0
  };
  const auto store = [&](const T(&values)[kCount], int64_t offset) {
#pragma unroll
    for (int e = 0; e < kCount; e += kWidth)
      store_vector<kWidth>(bounds + offset + threadIdx.x % 4 * kCount + e, values + e);
  };
  T firsts[kCount], seconds[kCount];
  if (second_offset == 0) {
#pragma unroll
    for (int g = 0; g < kCount; ++g) {
      T smallest = value_of(g * kGroup);
#pragma unroll
      for (int n = 1; n < kGroup; ++n) smallest = fmin(smallest, value_of(g * kGroup + n));
      firsts[g] = bound_of(smallest);
    }
#pragma unroll
    for (int g = 0; !kIsProduct && g < kCount; ++g) {
      if (!(firsts[g] < closeness.max_bound)) continue;
      const unsigned close = places_under<kGroup>(closeness.threshold(firsts[g]) - x_term,
                                                  [&](int n) { return value_of(g * kGroup + n); });
      firsts[g] = with_close_columns(firsts[g], close);
    }
    return store(firsts, 0);
  }
#pragma unroll
  for (int g = 0; g < kCount; ++g) {
    T smallest = value_of(g * kGroup), second = RealTraits<T>::kInfinity;
    int place = 0;
#pragma unroll
    for (int n = 1; n < kGroup; ++n) {
      const T value = value_of(g * kGroup + n);
      second = fmin(second, fmax(smallest, value));
      if (value < smallest) smallest = value, place = n;
    }
    firsts[g] = from_bits(bits_of(bound_of(smallest)) / kOwnCols * kOwnCols + place);
    seconds[g] = bound_of(second);
  }
  store(firsts, 0);
  store(seconds, second_offset);
}

#endif

template <Format kFormat, bool kIsProduct, class T>
__global__ void __launch_bounds__(plan::kGemmThreads, kFormat == Format::fp16 ? 2 : 1)
    group_min_gemm(const __grid_constant__ Search search, const Launch launch, const OutputView bounds,
                   const Operands<T> operands, const TileFlags flags, int group, int64_t second_offset, int stages,
                   int width, T error, const RelativeCloseness<T> relative) {
#if __CUDA_ARCH__ >= 800
  static_assert(plan::kMinGemmGroup == 4 && kOwnCols == 32);
  constexpr T kInfinity = RealTraits<T>::kInfinity;
  extern __shared__ __align__(plan::kPackedTileAlignment) char shared[];
  auto* const columns = reinterpret_cast<TileColumns<T>*>(shared + stages * plan::kDistanceStageBytes);

  const GemmTile tile(width);
  const int64_t batch = launch.origin.batches + blockIdx.z, first_row = launch.origin.rows + tile.top;
  uint8_t& flag = flags.at(batch, first_row, 0);
  if (launch.origin.cols + tile.left == 0 && threadIdx.x == 0) flag = false;
  const int rows =
      int(min<int64_t>(search.problem.x.segments.real_rows(batch, first_row, launch.size.rows - tile.top), kGemmTile));
  const int cols = int(min<int64_t>(
      search.problem.y.segments.real_rows(batch, launch.origin.cols + tile.left, launch.size.cols - tile.left), width));
  if (rows <= 0 || cols <= 0 || (launch.origin.cols > 0 && flag)) return;

  const bool uses_pivots = !kIsProduct && operands.centres.uses_pivots(blockIdx.z);
  const int tiles = int(ceil_div(cols, kGemmTile)), steps = steps_of<kFormat>(search.problem.features);
  const AcrossTiles order{steps + (uses_pivots ? kTableSteps<T> : 0), operands.y.tile_steps};
  // With few rows, loading all of x's tile at every step would take half of the L2 cache's bandwidth.
  auto pipeline =
      tile.start(operands, shared, stages, tiles * order.steps, steps, order, uses_pivots ? kGemmTile : rows);
  RowStats<T> x_stats[2];
  int x_pivots[2];
  tile.load_rows(operands.x, uses_pivots, x_stats, x_pivots);
#pragma unroll 4
  for (int col = threadIdx.x; col < tiles * kGemmTile; col += plan::kGemmThreads) {
    const int64_t slot = blockIdx.z * operands.y.slots + tile.left + col;
    const RowStats<T> y = operands.y.stats[slot];
    const T term = kIsProduct ? -error * sqrt(y.norm) : uses_pivots ? -error * y.norm : y.norm;
    const T norm = col >= cols ? kInfinity : term == term ? term : -kInfinity;
    TileColumns<T>& own = columns[col / kGemmTile];
    const int place = packed_row_for_adjacent(col % kGemmTile);
    own.stats[place] = {norm, (kIsProduct ? -1 : -2) * y.unit};
    if (uses_pivots) own.lines[place] = table_line(operands.y.cells[slot]);
  }
#pragma unroll
  for (RowStats<T>& x : x_stats) {
    if (kIsProduct) x = {sqrt(x.norm), x.norm > 0 ? x.unit / sqrt(x.norm) : T(0)};
  }
  __syncthreads();

  const int top_row = threadIdx.x / kWarp * kWarpRows + sum_row(0), group_bits = __ffs(group) - 1;
  T* first = static_cast<T*>(bounds.matrix.data) + bounds.base(0, batch) + (tile.left >> group_bits) +
             (first_row + top_row) * bounds.matrix.row_stride;
#pragma unroll 1
  for (int n = 0; n < tiles; ++n, first += kGemmTile >> group_bits) {
    // If no two blocks share a tile, the prefetched ones would crowd each other out of the L2 cache.
    if (n + 2 < tiles && tile.patch.rows > 1)
      prefetch_tile(operands.y, tile.patch, tile.left + (n + 2) * kGemmTile, steps);
    T dots[kWarpSums] = {};
    gemm_mainloop<kFormat, 1>(pipeline, n * order.steps, steps, dots);
    const auto take_values = [&](auto value_of) {
#pragma unroll
      for (int e = 0; e < kWarpSums; ++e) dots[e] = value_of(x_stats[e / 2 % 2], columns[n].stats[sum_col(e)], dots[e]);
    };
    if (uses_pivots) {
      take_values([](RowStats<T> x, RowStats<T> y, T dot) { return x.unit * (y.unit * dot); });
      add_table_entries(dots, pipeline, n * order.steps + steps, x_pivots, columns[n].lines);
      // An entry of a table may be NaN, which a minimum would ignore.
      take_values([](RowStats<T>, RowStats<T> y, T square) { return fmax(y.norm + square, T(0)); });
    } else {
      take_values([](RowStats<T> x, RowStats<T> y, T dot) { return y.norm + x.unit * (y.unit * dot); });
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (top_row + 8 * h >= rows) continue;
      T* const own = first + 8 * h * bounds.matrix.row_stride;
      const auto value_of = [&](int col) { return dots[col / 2 * 4 + 2 * h + col % 2]; };
      const T norm = x_stats[h].norm, x_term = uses_pivots ? -error * norm : norm;
      const Closeness<T> closeness = relative.of_row(norm, uses_pivots);
      switch (group) {
        case 4: store_bounds<4, kIsProduct>(own, second_offset, value_of, x_term, closeness); break;
        case 8: store_bounds<8, kIsProduct>(own, second_offset, value_of, x_term, closeness); break;
        case 16: store_bounds<16, kIsProduct>(own, second_offset, value_of, x_term, closeness); break;
        default: store_bounds<32, kIsProduct>(own, second_offset, value_of, x_term, closeness);
      }
    }
  }
#endif
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GroupMinGemm& config) {
  with_format(job, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using T = RealOf<kFormat>;
    const plan::Selection& selection = *job.pass.selection;
    const bool is_product = job.problem().metric.form == Form::product;
    start(is_product ? group_min_gemm<kFormat, true, T> : group_min_gemm<kFormat, false, T>, job, job.pass.shared_bytes,
          job.search(), job.launch, job.output(), operands_of<T>(job), job.flags(), selection.group,
          selection.has_two_bounds() ? selection.pitch / 2 : 0, config.stages, int(job.pass.tile.cols),
          T(is_product ? config.product_error() : config.pivot_error()), RelativeCloseness<T>(config));
  });
}

}  // namespace cdist::cuda
