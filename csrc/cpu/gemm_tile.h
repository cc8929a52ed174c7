// The register tile, buffers and row access that the GEMM kernels share.
#pragma once

#include <cstddef>

#include "cpu/gemm.h"
#include "cpu/mainloop.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

inline constexpr int kGemmTileRows = kRegisters == 16 ? 6 : 8;
inline constexpr int kWordBits = 64;  // flags are gathered in words

// The padding in the strides keeps successive lines out of each other's cache sets.
template <class T>
struct GemmScratch {
  static constexpr int kLine = kGemmLineBytes / sizeof(T);
  static constexpr int kLeftStride = kGemmBlock + kWidestVectorBytes / sizeof(T);
  static constexpr int kPanelStride = (kGemmBlock + 1) * kLanes<T>;

  // The operands of one step. The panel is two vectors of columns, as [vector, term, lane], and fits the L1 cache.
  alignas(kVectorBytes) T left[kGemmBlock * kLeftStride], panel[2 * kPanelStride];
  // A block of results, as [vector, row, lane] (see runs.h). Forward uses the first half of each.
  alignas(kVectorBytes) T totals[kLine / kLanes<T> * kPanelStride], runs[kLine / kLanes<T> * kPanelStride];
  // Backward: the rows whose gradient the block holds, as [vector, row, lane].
  alignas(kVectorBytes) T own[kLine / kLanes<T> * kPanelStride];

  static CDIST_INLINE int64_t at(int64_t row, int64_t col) {
    return uint64_t(col) / kLanes<T> * kPanelStride + row * kLanes<T>;
  }
};

template <class T>
inline constexpr bool kScratchFits =
    sizeof(GemmScratch<T>) <= kGemmScratchBytes &&
    offsetof(GemmScratch<T>, runs) + sizeof(GemmScratch<T>::runs) / 2 <= kGemmForwardScratchBytes;
static_assert(kScratchFits<float> && kScratchFits<double>);

// A block of rows in the given order, or in their own if that is null.
template <class T>
struct GatheredRows : Rows<T> {
  const int32_t* order;

  CDIST_INLINE int64_t index(int64_t n) const { return order ? order[n] : n; }
  CDIST_INLINE const T* operator[](int64_t n) const { return this->data + index(n) * this->stride; }
  CDIST_INLINE Prefetcher prefetcher(Range k, int64_t calls) const {
    return Prefetcher(this->sliced(k), calls).gathered(order);
  }
};

// Some positions of one group of one matrix.
template <class T>
struct Group {
  GatheredRows<T> rows;
  T *norms, *centre;

  CDIST_INLINE Group(const Problem& problem, const RowGroups& x, int64_t batch, int64_t group, Range positions,
                     Range features)
      : rows{{problem.x, problem.batch.offsets(batch).x, {0, positions.size()}, features},
             x.order + batch * problem.rows + positions.begin},
        norms(static_cast<T*>(x.norms) + batch * problem.rows + positions.begin),
        centre(static_cast<T*>(x.centres) + (batch * x.groups.count + group) * problem.features + features.begin) {}
};

template <class V>
CDIST_INLINE Lane<V> sum_of_lanes(V vector) {
  struct Add {
    CDIST_INLINE V merge(V a, V b) const { return a + b; }
  };
  return reduce_lanes<kLanes<Lane<V>> / 2>(Add{}, vector);
}

// products[r][v] = the sum over k of left[r, k] * panel[v, k], where `left` may be stored transposed. It errs by at
// most kRun + kGemmBlock / kRun - 1 roundings of the sum of the terms' sizes.
template <bool kTransposed, int kRun, int kRows, int kVectors, class T>
CDIST_NOINLINE void multiply_tile(const T* left, const T* panel, int64_t terms, Vector<T> (*products)[2]) {
  constexpr int kRowStride = kTransposed ? 1 : GemmScratch<T>::kLeftStride;
  constexpr int kTermStride = kTransposed ? GemmScratch<T>::kLeftStride : 1;
  for (int64_t first = 0; first < terms; first += kRun) {
    Vector<T> sums[kRows][kVectors];
    for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA { sums[r][v] = Vector<T>{}; });
    const T* const end = panel + min<int64_t>(kRun, terms - first) * kLanes<T>;
    do {
      Vector<T> right[kVectors];
      CDIST_UNROLL
      for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * GemmScratch<T>::kPanelStride);
      for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA {
        sums[r][v] = multiply_add(splat(left[r * kRowStride]), right[v], sums[r][v]);
      });
      left += kTermStride;
      panel += kLanes<T>;
    } while (panel != end);
    if (first > 0)
      for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA { sums[r][v] += products[r][v]; });
    for_each_cell<kRows, kVectors>([&](int r, int v) CDIST_INLINE_LAMBDA { products[r][v] = sums[r][v]; });
  }
}

template <class T>
CDIST_INLINE int64_t count_tiles(int64_t rows, int64_t cols) {
  return ceil_div(rows, kGemmTileRows) * ceil_div(cols, 2 * kLanes<T>);
}

// Multiplies scratch.left by each panel that pack(columns) fills, and calls epilogue(row, first column, products) for
// each vector of the result.
template <bool kTransposed, int kRun, class T, class Pack, class Epilogue>
CDIST_INLINE void multiply_block(const GemmScratch<T>& scratch, int64_t rows, int64_t cols, int64_t terms,
                                 Prefetcher (&next)[3], const Pack& pack, const Epilogue& epilogue) {
  for_each_tile<2>(0, ceil_div(cols, kLanes<T>), [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
    pack(Range{vector * kLanes<T>, min((vector + vectors) * kLanes<T>, cols)});
    for_each_tile<kGemmTileRows>(0, rows, [&](int64_t i, auto tile_rows) CDIST_INLINE_LAMBDA {
      constexpr int kRows = decltype(tile_rows)::value, kVectors = decltype(vectors)::value;
      for (Prefetcher& prefetcher : next) prefetcher.advance();
      Vector<T> products[kRows][2];
      multiply_tile<kTransposed, kRun, kRows, kVectors>(scratch.left + i * (kTransposed ? 1 : scratch.kLeftStride),
                                                        scratch.panel, terms, products);
      for (int v = 0; v < kVectors; ++v) {
        for (int r = 0; r < kRows; ++r) epilogue(i + r, (vector + v) * kLanes<T>, products[r][v]);
      }
    });
  });
}

// |x - y|^2 by the direct formula. Beyond the rounding of the differences, it errs by at most 13 roundings: 4 in a
// chain, 2 to add the chains, 3 in the compensated total and 4 to add the lanes.
template <class T>
CDIST_NOINLINE T squared_distance(const T* x, const T* y, int64_t features) {
  constexpr int kWidth = kLanes<T>, kChains = 4, kRunFeatures = 4 * kChains * kWidth;
  Vector<T> total{}, run{};
  for (int64_t k = 0; k < features;) {
    Vector<T> chains[kChains] = {};
    const auto accumulate = [&](int64_t available) CDIST_INLINE_LAMBDA {
      CDIST_UNROLL
      for (int c = 0; c < kChains; ++c) {
        const int64_t at = k + c * kWidth, left = available - c * kWidth;
        if (left <= 0) break;
        const Vector<T> difference = load_up_to(x + at, left) - load_up_to(y + at, left);
        chains[c] = multiply_add(difference, difference, chains[c]);
      }
    };
    const int64_t end = min(k + kRunFeatures, features);
    for (; k + kChains * kWidth <= end; k += kChains * kWidth) accumulate(kChains * kWidth);
    if (k < end) accumulate(end - k);
    k = end;
    run += (chains[0] + chains[1]) + (chains[2] + chains[3]);
    if (k < features) compensated_add_lanes(total, run);
  }
  return sum_of_lanes(total + run);
}

// A row's squared distance from the centre, or NaN, which fails every guard, if its products could overflow or
// underflow. Zero is safe only if the row is the centre.
template <class T>
CDIST_INLINE T checked_norm(T norm, const T* row, const T* centre, int64_t features) {
  if (norm >= RealTraits<T>::kMinSafeSum && norm <= RealTraits<T>::kMax / 8) return norm;
  Mask<Vector<T>> differs{};
  for (int64_t k = 0; k < features; k += kLanes<T>)
    differs |= load_up_to(row + k, features - k) != load_up_to(centre + k, features - k);
  return any(differs) ? RealTraits<T>::kNan : 0;
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
