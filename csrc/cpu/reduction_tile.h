// One tile of a reduction's pairs, as tile[other row, own row]. A lane holds an own row, so no sum crosses lanes.
//
// The tile is filled with distances and then turned into terms in place. Each step is a short loop over the L1 cache,
// so the kinds of distance, profile and sum add to the code and do not multiply it.
#pragma once

#include "core/profiles.h"
#include "cpu/mainloop.h"
#include "cpu/reduction.h"
#include "simd/power.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct VectorMath {
  using V = Vector<T>;

  static CDIST_INLINE V splat(T a) { return CDIST_INSTRUCTION_SET::splat(a); }
  static CDIST_INLINE V multiply_add(V a, V b, V c) { return CDIST_INSTRUCTION_SET::multiply_add(a, b, c); }
  static CDIST_INLINE V root(V a) { return square_root(a); }
  static CDIST_INLINE V divide(V a, V b) { return a / b; }
  static CDIST_INLINE V at_most(V a, V bound) { return min(a, bound); }  // keeps a NaN

  // For a result that does not overflow. One below the normal range is 0.
  static CDIST_INLINE V exp_two(V a) {
    constexpr auto kSeries = power_series<T>();
    constexpr T kRounder = kUnitScale<T> + kExponentBias<T>;
    const V rounded = a + kRounder;
    const V power = V(Bits<V>(rounded) << kMantissaBits<T>);
    return a < T(-RealTraits<T>::kMaxExponent) ? V{} : kSeries.at(a - (rounded - kRounder)) * power;
  }
};

template <class T>
inline constexpr int kTileRows = kTileRowBytes / sizeof(T);

// The mainloop's own buffers come first, and it leaves the tile in their `sums`.
template <class T>
struct ReductionScratch : ForwardScratch<T> {
  alignas(kVectorBytes) T factors[kTileCols * kTileRows<T>], own_points[kTileChannels * kTileRows<T>];
  alignas(kVectorBytes) T channel_totals[kTileChannels * kTileRows<T>], channel_runs[kTileChannels * kTileRows<T>];
  alignas(kVectorBytes) T own_offsets[kTileRows<T>], own_values[kTileRows<T>], other_values[kTileCols];
  T weights[kTileChannels];
};
static_assert(sizeof(ReductionScratch<float>) <= kReductionScratchBytes &&
              sizeof(ReductionScratch<double>) <= kReductionScratchBytes);

// sums[j, i] = step(sum, own[i, k], other[j, k], weight k) over all k, in compensated runs as in mainloop.h.
template <class T, class Step>
CDIST_NOINLINE void sum_pairs(const Rows<T> own, const Rows<T> other, const ProfileConstants<T>* weighing, T* sums,
                              int64_t stride, Worker& worker, const Step step) {
  using V = Vector<T>;
  ReductionScratch<T>& scratch = worker.scratch<ReductionScratch<T>>();
  for (int64_t first = 0; first == 0 || (first < own.features && !worker.is_interrupted()); first += kTileChannels) {
    const int64_t k_size = min<int64_t>(kTileChannels, own.features - first);
    const RunPlace place{first == 0, first + k_size == own.features};
    T weights[kTileChannels];
    for (int64_t k = 0; k < k_size; ++k) weights[k] = weighing ? weighing->weight(first + k) : 1;
    pack_panel(own.sliced({first, first + k_size}), scratch.panel);
    for_each_tile<8>(0, other.count, [&](int64_t j, auto count) CDIST_INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      for (int64_t i = 0; i < stride; i += kLanes<T>) {
        T *const totals = sums + j * stride + i, *const runs = scratch.runs + j * stride + i;
        V run[kCount];
        CDIST_UNROLL
        for (int n = 0; n < kCount; ++n) run[n] = resume_run(place, runs + n * stride);
        for (int64_t k = 0; k < k_size; ++k) {
          const V lanes = load(scratch.panel + i * k_size + k * kLanes<T>), weight = splat(weights[k]);
          CDIST_UNROLL
          for (int n = 0; n < kCount; ++n) run[n] = step(run[n], lanes, splat(other[j + n][first + k]), weight);
        }
        CDIST_UNROLL
        for (int n = 0; n < kCount; ++n) end_run<true>(place, run[n], totals + n * stride, runs + n * stride);
      }
    });
  }
}

template <class T>
struct PairTile {
  const PairTerms& terms;
  Worker& worker;
  ReductionScratch<T>& scratch;
  const SideRows<T> own, other;
  const T* const matrix;
  const ProfileConstants<T> profile;
  const Range rows;
  const int64_t stride;  // a whole number of vectors
  Range cols{};

  CDIST_INLINE PairTile(const PairTerms& terms, int64_t batch, Range rows, bool is_slope, Worker& worker)
      : terms(terms),
        worker(worker),
        scratch(worker.scratch<ReductionScratch<T>>()),
        own(terms.rows_of<T>(terms.own, batch)),
        other(terms.rows_of<T>(terms.other, batch)),
        matrix(terms.start<T>(terms.matrix, batch)),
        profile(terms, batch, is_slope),
        rows(rows),
        stride(round_up(rows.size(), kLanes<T>)) {
    for (int64_t i = 0; profile.is_exponential() && i < stride; ++i) {
      const int64_t row = min(rows.begin + i, rows.end - 1);
      scratch.own_offsets[i] = own.offset(row);
      scratch.own_values[i] = own.value(row, 0);
    }
  }

  CDIST_INLINE Rows<T> points(const SideRows<T>& side, Range range, Range features) const {
    return {{side.points, side.point_stride}, 0, range, features};
  }
  CDIST_INLINE Rows<T> own_values() const {
    if (profile.is_exponential()) return {{scratch.own_values, 1}, 0, {0, rows.size()}, {0, 1}};
    return {{own.values, own.value_stride}, 0, rows, {0, terms.values}};
  }
  CDIST_INLINE Rows<T> other_values() const {
    if (!profile.is_exponential()) return {{other.values, other.value_stride}, 0, cols, {0, terms.values}};
    for (int64_t j = cols.begin; j < cols.end; ++j) scratch.other_values[j - cols.begin] = other.value(j, 0);
    return {{scratch.other_values, 1}, 0, {0, cols.size()}, {0, 1}};
  }

  // tile[n] = function(tile[n], n) for each vector.
  template <class Function>
  CDIST_INLINE void transform(const Function& function) const {
    T* const tile = scratch.sums;
    for (int64_t n = 0, end = cols.size() * stride; n < end; n += kLanes<T>)
      store(tile + n, function(load(tile + n), n));
  }
};

// Copies the tile's part of the matrix, with zeros in the spare lanes.
template <class T>
CDIST_NOINLINE void read_matrix(const PairTile<T>& pairs) {
  constexpr int kWidth = kLanes<T>;
  const int64_t row_stride = pairs.terms.matrix.row_stride, col_stride = pairs.terms.matrix_col_stride;
  const int64_t rows = pairs.rows.size(), cols = pairs.cols.size(), stride = pairs.stride;
  const T* const from = pairs.matrix + pairs.rows.begin * row_stride + pairs.cols.begin * col_stride;
  T* const tile = pairs.scratch.sums;
  if (row_stride <= 1) {
    for (int64_t j = 0; j < cols; ++j) {
      for (int64_t i = 0; i < rows; i += kWidth)
        store(tile + j * stride + i, load_up_to(from + j * col_stride + i, rows - i));
    }
    return;
  }
  for (int64_t i = 0; i < rows; i += kWidth) {
    for (int64_t j = 0; j < cols; j += kWidth) {
      Vector<T> square[kWidth];
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n)
        square[n] = i + n < rows ? load_up_to(from + (i + n) * row_stride + j, cols - j) : Vector<T>{};
      transpose(square);
      CDIST_UNROLL
      for (int n = 0; n < kWidth; ++n) store(tile + (j + n) * stride + i, square[n]);
    }
  }
}

// Fills the tile with q (see ProfileConstants).
template <class T>
CDIST_NOINLINE void fill_distances(const PairTile<T>& pairs) {
  using V = Vector<T>;
  const Range features{0, pairs.terms.features};
  const Rows<T> own = pairs.points(pairs.own, pairs.rows, features),
                other = pairs.points(pairs.other, pairs.cols, features);
  if (pairs.matrix) {
    read_matrix(pairs);
    if (!pairs.profile.squares_matrix()) return;
    const T weight = pairs.profile.weight(0);
    pairs.transform([=](V d, int64_t) CDIST_INLINE_LAMBDA { return (d * weight) * (d * weight); });
  } else if (pairs.profile.weighs_differences || features.size() == 0) {
    sum_pairs(own, other, &pairs.profile, pairs.scratch.sums, pairs.stride, pairs.worker,
              [](V sum, V x, V y, V weight)
                  CDIST_INLINE_LAMBDA { return multiply_add((x - y) * weight, (x - y) * weight, sum); });
  } else {
    sum_by_column_tiles(vector_form(Euclidean<T>({0, 2, true})), other, own, pairs.worker, pairs.stride);
  }
}

// Replaces each q by the profile's value, or by its slope if the tile was made for that.
template <class T>
CDIST_NOINLINE void apply_profile(const PairTile<T>& pairs) {
  using V = Vector<T>;
  using Math = VectorMath<T>;
  using Form = typename ProfileConstants<T>::Form;
  const ProfileConstants<T> profile = pairs.profile;
  if (profile.form == Form::gaussian)
    return pairs.transform([&](V q, int64_t) CDIST_INLINE_LAMBDA { return profile.template gaussian<Math>(q); });
  if (profile.form == Form::matern)
    return pairs.transform([&](V q, int64_t) CDIST_INLINE_LAMBDA { return profile.template matern<Math>(q); });
  if (profile.form == Form::matern_over_s)
    return pairs.transform([&](V q, int64_t) CDIST_INLINE_LAMBDA { return profile.template matern_over_s<Math>(q); });
  const bool owns_x1 = pairs.terms.own.is_x1;
  const int64_t stride = pairs.stride;
  const T* const own_offsets = pairs.scratch.own_offsets;
  T* line = pairs.scratch.sums;
  for (int64_t j = pairs.cols.begin; j < pairs.cols.end; ++j, line += stride) {
    const V of_other = splat(pairs.other.offset(j));
    for (int64_t i = 0; i < stride; i += kLanes<T>) {
      const V of_own = load(own_offsets + i), bias = owns_x1 ? of_other : of_own,
              reference = owns_x1 ? of_own : of_other;
      store(line + i, natural_exp<Math>(profile.template exponent<Math>(load(line + i), bias) - reference));
    }
  }
}

// Multiplies each term by the dot product of its rows' values.
template <class T>
CDIST_NOINLINE void multiply_by_values(const PairTile<T>& pairs) {
  using V = Vector<T>;
  T* const factors = pairs.scratch.factors;
  sum_pairs<T>(pairs.own_values(), pairs.other_values(), nullptr, factors, pairs.stride, pairs.worker,
               [](V sum, V u, V v, V) CDIST_INLINE_LAMBDA { return multiply_add(u, v, sum); });
  pairs.transform([=](V term, int64_t n) CDIST_INLINE_LAMBDA { return term * load(factors + n); });
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
