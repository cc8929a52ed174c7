// output[split, batch, i, channel] = the TileSums of a split, plus the terms that row_sums_gemm left out, which are
// computed directly from the inputs.
//
// A block owns 32 rows of one split. It computes a tile again if too many of its pairs are flagged. It lists the
// flagged pairs of the other tiles, and eight lanes take each pair. A thread then adds up two tiles of one row, in
// float64. Error: at most 132 roundings of a squared distance, and 10 of the terms' sizes.
#include "cuda/mainloop/flagged_pairs.cuh"
#include "cuda/mainloop/row_pair.cuh"
#include "cuda/mainloop/tiles.cuh"
#include "cuda/reduce/tile_sums.cuh"
#include "plan/reduction_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kGemmTile;
using plan::kWarpRows;
constexpr int kThreads = plan::kFlatThreads, kRows = plan::kRecomputedSumRows, kLanes = plan::kRecomputeLanes;
constexpr int kTiles = plan::kMaxSplitTiles, kCols = kTiles * kGemmTile;
constexpr int kRowThreads = kThreads / kRows, kOwnTiles = kTiles / kRowThreads;
constexpr int kMaxListed = kRows * kGemmTile / plan::kMaxRecomputedShare;  // of one tile
static_assert(kRows * kCols <= 1 << 16 && kRows == 2 * kWarpRows && kTiles <= kWarp);

template <class T>
using DirectTile = Tile<T, plan::kRecomputedSumShape>;
static_assert(DirectTile<float>::kRows == kRows && DirectTile<float>::kCols == kGemmTile &&
              DirectTile<float>::kColThreads == kWarp && DirectTile<float>::kThreads == kThreads);

template <class T>
struct ListedPairs {
  T terms[kTiles * kMaxListed];
  uint16_t places[kTiles * kMaxListed];  // row * kCols + column
};

// One block's pairs. Rows, columns and tiles count from its corner.
template <class T>
class SplitRows {
 public:
  __device__ __forceinline__ SplitRows(const RowSums& job, const Launch& launch, const TileSums<T>& tile_sums,
                                       int64_t top, int64_t left)
      : terms_(job.terms),
        profile_(job.terms, launch.origin.batches + blockIdx.z, false),
        other_(job.terms.rows_of<T>(job.terms.other, launch.origin.batches + blockIdx.z)),
        first_col_(launch.origin.cols + left),
        x_(job.terms.start<T>(job.terms.own.points, launch.origin.batches + blockIdx.z) +
           (launch.origin.rows + top) * job.terms.own.points.row_stride),
        y_(other_.points + first_col_ * other_.point_stride),
        sums_(tile_sums.of(left / kGemmTile, top)),
        pitch_(tile_sums.rows),
        channels_(tile_sums.channels),
        rows_(int(min<int64_t>(launch.size.rows - top, kRows))),
        cols_(int(min(launch.size.cols - left, job.split_length))) {}

  __device__ __forceinline__ int tiles() const { return (cols_ + kGemmTile - 1) / kGemmTile; }

  // Replaces a tile's sums with those of all its pairs.
  __device__ __forceinline__ void recompute_tile(int tile, typename DirectTile<T>::Stage* stages) const {
    using Direct = DirectTile<T>;
    const int left = tile * kGemmTile;
    const TileRows<T> x{x_, x_stride(), 0, rows_};
    const TileRows<T> y{y_ + left * other_.point_stride, other_.point_stride, 0, min(cols_ - left, +kGemmTile)};
    typename Direct::Sums q;
    mainloop<Direct, Euclidean<T>::kRun, 4>(x, y, features(), stages, q,
                                            [&](T sum, T a, T b, int, int) { return add_square(sum, a, b); });
    const auto col_of = [&](int c) { return first_col_ + left + min(Direct::col(c), y.end - 1); };
    make_terms(profile_, q, [&](int c) { return other_.offset(col_of(c)); });
    for_each_pair<Direct::kThreadRows, Direct::kThreadCols>([&](int r, int c) {
      if (!y.has(Direct::col(c))) q[r][c] = no_term(profile_);
    });
    sum_terms<kWarp>(
        profile_, q, channels_, [&](int c, int e) { return y.has(Direct::col(c)) ? other_.value(col_of(c), e) : T(0); },
        [&](int channel, const T(&sums)[Direct::kThreadRows]) {
#pragma unroll
          for (int r = 0; r < Direct::kThreadRows; ++r) {
            if (threadIdx.x % kWarp == 0) tile_sum(tile, channel, Direct::row(r)) = sums[r];
          }
        });
  }

  __device__ __forceinline__ void compute_terms(ListedPairs<T>& list, int length) const {
    const bool is_aligned = are_aligned(x_, y_, x_stride(), other_.point_stride, features());
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * (kWarp / kLanes); first < length; first += kThreads / kLanes) {
      const int index = first + threadIdx.x % kWarp / kLanes, place = list.places[min(index, length - 1)];
      const int row = place / kCols, col = place % kCols;
      const T bias = other_.offset(first_col_ + col);
      const RowPair<T> pair{x_ + row * x_stride(), y_ + col * other_.point_stride, features(), is_aligned};
      T q[1][1] = {{pair.template reduce<true>([&](T sum, T a, T b) { return add_square(sum, a, b); })}};
      make_terms(profile_, q, [&](int) { return bias; });
      if (index < length && threadIdx.x % kLanes == 0) list.terms[index] = q[0][0];
    }
  }

  // Adds the sums of the thread's tiles to its entries of the list, and stores the total of its row's threads.
  __device__ __forceinline__ void add_up(const ListedPairs<T>& list, int begin, int end, T* output) const {
    const int row = threadIdx.x / kRowThreads, first_tile = threadIdx.x % kRowThreads * kOwnTiles;
    const auto load_channel = [&](T(&to)[kOwnTiles], int channel, T otherwise) {
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t)
        to[t] = first_tile + t < tiles() ? tile_sum(first_tile + t, channel, row) : otherwise;
    };
    const auto store = [&](int channel, T value) {
      if (row < rows_ && first_tile == 0) output[row * channels_ + channel] = value;
    };
    const auto add_lanes_and_store = [&](int channel, double own) {
      double total[1] = {own};
      merge_lanes<true>(total, kRowThreads);
      store(channel, T(total[0]));
    };
    T sums[kOwnTiles];
    if (profile_.is_exponential()) {
      T references[kOwnTiles], largest[1] = {-RealTraits<T>::kMax};
      load_channel(references, 0, -RealTraits<T>::kMax);
      load_channel(sums, 1, 0);
#pragma unroll
      for (const T reference : references) largest[0] = fmax(largest[0], reference);
#pragma unroll 1
      for (int n = begin; n < end; ++n) largest[0] = fmax(largest[0], list.terms[n]);
      merge_lanes<false>(largest, kRowThreads);
      store(0, largest[0]);
      double total = 0;
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) total += sums[t] * natural_exp<ScalarMath<T>>(references[t] - largest[0]);
#pragma unroll 1
      for (int n = begin; n < end; ++n) total += natural_exp<ScalarMath<T>>(list.terms[n] - largest[0]);
      return add_lanes_and_store(1, total);
    }
#pragma unroll 1
    for (int e = 0; e < channels_; ++e) {
      load_channel(sums, e, 0);
      double total = 0;
#pragma unroll 4
      for (int n = begin; n < end; ++n) total += list.terms[n] * other_.value(first_col_ + list.places[n] % kCols, e);
#pragma unroll
      for (const T sum : sums) total += sum;
      add_lanes_and_store(e, total);
    }
  }

 private:
  __device__ __forceinline__ int features() const { return int(terms_.features); }
  __device__ __forceinline__ int64_t x_stride() const { return terms_.own.points.row_stride; }
  __device__ __forceinline__ T add_square(T sum, T a, T b) const {
    const T t = (a - b) * (profile_.weighs_differences ? profile_.inverse_lengthscale : T(1));
    return fma(t, t, sum);
  }
  __device__ __forceinline__ T& tile_sum(int tile, int channel, int row) const {
    return sums_[(tile * channels_ + channel) * pitch_ + row];
  }

  const PairTerms& terms_;
  const ProfileConstants<T> profile_;
  const SideRows<T> other_;
  const int64_t first_col_;
  const T *const x_, *const y_;
  T* const sums_;
  const int64_t pitch_;
  const int channels_, rows_, cols_;
};

template <class T>
union Scratch {
  typename DirectTile<T>::Stage stages[2];
  ListedPairs<T> list;
};

template <class T>
__global__ void __launch_bounds__(kThreads, plan::recomputed_sum_blocks_per_sm(sizeof(T)))
    recompute_row_sums(const __grid_constant__ RowSums job, const Launch launch, const TileSums<T> tile_sums,
                       const FlaggedPairs flagged) {
  __shared__ Scratch<T> scratch;
  static_assert(sizeof(scratch) <= plan::kRecomputedSumSharedBytes);
  // Blocks that run together share their columns, which keeps those rows of y in the L2 cache.
  const unsigned block = unsigned(launch.first_block) + blockIdx.x, split = block / unsigned(launch.items_down);
  if (split >= unsigned(launch.items_across)) return;
  const int64_t top = int64_t{block - split * launch.items_down} * kRows, left = split * job.split_length;
  const SplitRows<T> rows(job, launch, tile_sums, top, left);

  // Lane t of every warp holds the counts of tile t.
  const auto flag_index = [&](int band, int tile) {
    return flagged.index(top / kWarpRows + band, left / kGemmTile + tile);
  };
  const int lane = threadIdx.x % kWarp, own_row = threadIdx.x / kRowThreads, own_band = own_row / kWarpRows;
  const int in_own_band = lane < rows.tiles() ? flagged.counts[flag_index(own_band, lane)] : 0;
  const int in_tile = in_own_band + (lane < rows.tiles() ? flagged.counts[flag_index(1 - own_band, lane)] : 0);
  const bool is_listed = in_tile > 0 && in_tile <= kMaxListed;
  const unsigned tiles_with_masks = __ballot_sync(kAllLanes, is_listed && in_own_band > 0);
#pragma unroll 1
  for (unsigned crowded = __ballot_sync(kAllLanes, in_tile > kMaxListed); crowded; crowded &= crowded - 1) {
    rows.recompute_tile(__ffs(crowded) - 1, scratch.stages);
    __syncthreads();
  }

  int begin = 0, end = 0;
  if (__any_sync(kAllLanes, is_listed)) {
    const int own_tile = threadIdx.x % kRowThreads * kOwnTiles;
    uint32_t masks[kOwnTiles][FlaggedPairs::kRowWords] = {};
    int count = 0;
#pragma unroll
    for (int t = 0; t < kOwnTiles; ++t) {
      if (tiles_with_masks >> (own_tile + t) & 1) {
        load_vector<FlaggedPairs::kRowWords>(
            masks[t], flagged.row_masks(flag_index(own_band, own_tile + t), own_row % kWarpRows));
      }
#pragma unroll
      for (const uint32_t mask : masks[t]) count += __popc(mask);
    }
    const Scan scan = block_scan<kThreads>(count);
    begin = end = scan.before;
#pragma unroll
    for (int w = 0; w < kOwnTiles * FlaggedPairs::kRowWords; ++w) {
      const int t = w / FlaggedPairs::kRowWords, word = w % FlaggedPairs::kRowWords;
      for (uint32_t mask = masks[t][word]; mask; mask &= mask - 1) {
        scratch.list.places[end++] =
            own_row * kCols + (own_tile + t) * kGemmTile + FlaggedPairs::column_of(word, __ffs(mask) - 1);
      }
    }
    __syncthreads();
    rows.compute_terms(scratch.list, scan.total);
    __syncthreads();
  }

  const int64_t matrix = (launch.first_split + split) * job.terms.batches + launch.origin.batches + blockIdx.z;
  rows.add_up(scratch.list, begin, end,
              static_cast<T*>(job.output) + (matrix * job.terms.rows + launch.origin.rows + top) * tile_sums.channels);
}

template <class T>
void start_splits(const Job& job) {
  const auto& config = std::get<plan::RowSumsGemm>(job.pass.config);
  start(recompute_row_sums<T>, job, 0, std::get<RowSums>(job.plan.job), job.launch, TileSums<T>(job, config),
        FlaggedPairs(job, config));
}

}  // namespace

void launch_recompute_row_sums(const Job& job) {
  job.problem().real == Dtype::float64 ? start_splits<double>(job) : start_splits<float>(job);
}

}  // namespace cdist::cuda
