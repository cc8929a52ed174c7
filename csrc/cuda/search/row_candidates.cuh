// What a selection kernel knows of one row in one chunk: its columns, their group bounds, and how far to trust those.
#pragma once

#include <cmath>

#include "cuda/arch/grid.cuh"
#include "cuda/mainloop/operands.cuh"
#include "cuda/search/close_columns.cuh"
#include "cuda/search/refine.cuh"
#include "plan/selection.h"

namespace cdist::cuda {

// The adjacent group bounds that a thread loads at once.
inline constexpr int kBoundsAtOnce = plan::kBuckets / kWarp;

// The error model for Euclidean group bounds from the GEMM. With a null x_stats, the bounds need no allowance.
template <class T>
struct GemmErrors {
  const RowStats<T>* x_stats;
  int64_t slots;
  T row, square;
  Centres<T> centres;
  RelativeCloseness<T> closeness;

  // A group with a pair within `distance` cannot have a bound above this. docs/accuracy.md derives it.
  __device__ __forceinline__ T largest_bound(T distance, T x_norm) const {
    constexpr T kRounding = sizeof(T) == 4 ? 0x1p-15 : 0x1p-40;  // of a direct distance, and of this formula
    const T stored = (distance + 2 * row * root(x_norm)) * (1 + row + kRounding);
    return stored * stored * (1 + 3 * square) + 3 * square * x_norm;
  }
};

// The group bounds of one chunk. It is a kernel argument.
template <class T>
struct ChunkBounds {
  OutputView values;  // null data stands for bounds that are all 0
  int group, max_refined;
  int second_offset;  // from a group's first bound to its second, or 0 if it has only one
  bool refines, prefetches, are_of_gemm, are_reached;  // the last says that each is the distance of one of its pairs
  T margin;                                            // if nonzero, a bound may be this many times a distance
  GemmErrors<T> errors;
  TileFlags flags;

  explicit ChunkBounds(const Job& job)
      : values(std::holds_alternative<plan::RefineAll>(job.pass.config) ? OutputView{} : job.result()),
        group(job.pass.selection->group),
        max_refined(int(plan::max_refined(*job.pass.selection))),
        second_offset(job.pass.selection->has_two_bounds() ? int(job.pass.selection->pitch / 2) : 0),
        refines(job.pass.selection->refines()),
        prefetches(refines && plan::has_few_rows(job.search(), job.plan.device)),
        are_of_gemm(job.pass.gemm()),
        are_reached(values.matrix.data && job.pass.selection->source == plan::BoundSource::in_order),
        margin(0),
        errors{},
        flags(job.flags()) {
    if (job.pass.selection->source == plan::BoundSource::reordered && !traits_of(job.problem()).has_signed_sums) {
      // Each of the two orders errs by under a third of this, which a root for p < 1 magnifies.
      const double p = job.problem().metric.p, rounding = sizeof(T) == 4 ? 0x1p-15 : 0x1p-38;
      margin = T(std::exp(rounding / (p > 0 && p < 1 ? p : 1)));
    }
    const auto* gemm = std::get_if<plan::GroupMinGemm>(&job.pass.config);
    if (gemm && traits_of(job.problem()).is_euclidean)
      errors = {operands_of<T>(job).x.stats, gemm->x.slots,
                T(gemm->row_error),          T(gemm->square_error),
                operands_of<T>(job).centres, RelativeCloseness<T>(*gemm)};
  }
};

// The group bounds of one row.
template <class T>
struct RowBounds {
  const T* bounds;
  int end;
  int place_mask;  // the low bits that are not part of a bound

  __device__ __forceinline__ void load(SortKey<T> (&keys)[kBoundsAtOnce], int first) const {
    T values[kBoundsAtOnce] = {};
#pragma unroll
    for (int e = 0; bounds && e < kBoundsAtOnce; e += kVectorWidth<T>)
      load_vector<kVectorWidth<T>>(values + e, bounds + first + e);
#pragma unroll
    for (int e = 0; e < kBoundsAtOnce; ++e)
      keys[e] = first + e < end ? sort_key_of(from_bits(bits_of(values[e]) & ~SortKey<T>(place_mask))) : kEmptyKey<T>;
  }

  // The same where `first` may be past the end.
  __device__ __forceinline__ void load_if_any(SortKey<T> (&keys)[kBoundsAtOnce], int first) const {
    RowBounds{first < end ? bounds : nullptr, end, place_mask}.load(keys, first);
  }
};

// A row of a launch's box, and the number of its list in the result.
struct RowPlace : ItemPlace<1> {
  unsigned item;
  int64_t list;

  __device__ __forceinline__ RowPlace(const Search& search, const Launch& launch, unsigned item)
      : ItemPlace<1>(launch, item), item(item), list(batch * search.problem.rows + row) {}
};

// The candidates of one row in one split of a chunk. Columns and groups count from first_col.
template <class T>
struct RowCandidates {
  const ChunkBounds<T>& chunk;
  int64_t first_col;
  int cols, group_bits, itself;
  RowBounds<T> bounds;
  BatchOffsets at;
  T x_norm;

  __device__ __forceinline__ RowCandidates(const Search& search, const Launch& launch, const ChunkBounds<T>& chunk,
                                           const RowPlace& place, int64_t split)
      : chunk(chunk), group_bits(__ffs(chunk.group) - 1), at(search.problem.batch.offsets(place.batch)) {
    const Problem& problem = search.problem;
    const int64_t left = split * launch.split_length;
    first_col = launch.origin.cols + left;
    const int64_t split_cols = min(min(launch.size.cols - left, launch.split_length), problem.cols - first_col);
    const bool is_real = problem.x.segments.real_rows(place.batch, place.row, 1) > 0;
    cols = is_real ? int(max<int64_t>(problem.y.segments.real_rows(place.batch, first_col, split_cols), 0)) : 0;
    const bool skips_itself = search.exclude_self && place.row >= first_col && place.row < first_col + cols;
    itself = skips_itself ? int(place.row - first_col) : -1;

    const OutputView& values = chunk.values;
    const T* own = static_cast<const T*>(values.matrix.data);
    if (own)
      own += values.base(0, place.batch) + place.row * values.matrix.row_stride +
             (chunk.group == 1 ? first_col : left >> group_bits);
    bounds = {opaque(own), (cols + chunk.group - 1) >> group_bits, chunk.second_offset ? plan::kMaxGemmGroup - 1 : 0};
    const int64_t slot = (place.batch - launch.origin.batches) * chunk.errors.slots + place.row - launch.origin.rows;
    x_norm = chunk.errors.x_stats ? chunk.errors.x_stats[slot].norm : T(0);
  }

  __device__ __forceinline__ Refiner<T> refiner(const Problem& problem, const RowPlace& place,
                                                typename Refiner<T>::Stage& stage) const {
    return {row_of<T>(problem.x, at.x, place.row),   problem.y,
            at.y + first_col * problem.y.row_stride, problem.y_scaling(at, first_col),
            cols > 0 ? int(problem.features) : 0,    stage};
  }

  // A group can contain a neighbour only if it comes before this limit (see place_of_group).
  __device__ __forceinline__ Neighbour<T> limit(const Neighbour<T>& farthest, const Problem& problem) const {
    if ((!chunk.errors.x_stats && chunk.margin == 0) || farthest.index < 0) return farthest;
    const T value = from_bits(farthest.key);
    if (!chunk.errors.x_stats) return {sort_key_of((value + RealTraits<T>::kMinNormal) * chunk.margin), INT64_MAX};
    return {sort_key_of(chunk.errors.largest_bound(problem.metric.squared ? sqrt(value) : value, x_norm)), INT64_MAX};
  }

  __device__ __forceinline__ Neighbour<T> place_of_group(SortKey<T> bound, int index) const {
    return {bound, first_col + (int64_t{index} << group_bits)};
  }

  __device__ __forceinline__ int candidate(int col) const { return col >= cols || col == itself ? -1 : col; }

  // Column number `slot` of the queued groups, or -1 if that is no candidate.
  __device__ __forceinline__ int column(const int* queue, int queued, int slot) const {
    const int group = slot >> group_bits;
    return candidate(group < queued ? (queue[group] << group_bits) + (slot & (chunk.group - 1)) : -1);
  }

  // The same if a queued group stands for its nearest column alone, or else for all its others.
  __device__ __forceinline__ int column_by_two_bounds(const int* queue, int queued, int slot, bool are_others) const {
    const int entry = are_others ? slot >> group_bits : slot;
    if (entry >= queued) return -1;
    const int nearest = int(bits_of(bounds.bounds[queue[entry]])) & bounds.place_mask;
    const int place = are_others ? slot & (chunk.group - 1) : nearest, col = (queue[entry] << group_bits) + place;
    return are_others && place == nearest ? -1 : candidate(col);
  }
};

}  // namespace cdist::cuda
