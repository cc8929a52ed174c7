// Widens the rows that a search or its backward reads in a half type, a block at a time.
#pragma once

#include "core/stored_row.h"
#include "cpu/storage.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Writes whole vectors. `readable` counts the elements up to the end of the last row: reading on into later rows is
// faster than loading part of a vector, and fills only the padding.
CDIST_INLINE void widen_row(const HalfBits* from, int64_t features, int64_t readable, Dtype dtype,
                            const RowScaling* scaling, float* to) {
  const RowScaling by = scaling ? *scaling : RowScaling{};
  for (int64_t k = 0; k < features; k += kLanes<float>) {
    const Floats coordinates = load_widened(from + k, readable - k, dtype);
    store(to + k, scaling ? scaled(coordinates, by) : coordinates);
  }
}

template <Dtype kDtype, bool kScales>
CDIST_NOINLINE void widen_rows(const Rows<HalfBits> rows, const RowScaling* scalings, float* to, int64_t pitch) {
  for (int64_t i = 0; i < rows.count; ++i) {
    const RowScaling scaling = kScales ? scalings[i] : RowScaling{};
    widen_row(rows[i], rows.features, (rows.count - 1 - i) * rows.stride + rows.features, kDtype,
              kScales ? &scaling : nullptr, to + i * pitch);
  }
}

// A block of points in the computing type: in place, or widened into `buffer`, whose rows are widened_pitch apart. The
// scalings start at the block's first row, or are null.
template <class T>
CDIST_INLINE Rows<T> read_rows(const Points& points, int64_t batch_offset, Range rows, Range features,
                               const RowScaling* scalings, T* buffer) {
  if constexpr (sizeof(T) == 4) {
    if (points.is_half()) {
      const auto widen = points.dtype == Dtype::bfloat16
                             ? (scalings ? widen_rows<Dtype::bfloat16, true> : widen_rows<Dtype::bfloat16, false>)
                             : (scalings ? widen_rows<Dtype::float16, true> : widen_rows<Dtype::float16, false>);
      const int64_t pitch = widened_pitch(points, features.size());
      widen({points, batch_offset, rows, features}, scalings, buffer, pitch);
      return {{buffer, pitch}, 0, {0, rows.size()}, {0, features.size()}};
    }
  }
  return {points, batch_offset, rows, features};
}

// The same for part of one row, of a matrix that has `rows`.
template <class T>
CDIST_INLINE const T* read_row(const Points& points, int64_t batch_offset, int64_t row, int64_t rows, Range features,
                               const RowScaling* scaling, T* buffer) {
  const int64_t offset = batch_offset + row * points.row_stride + features.begin;
  if constexpr (sizeof(T) == 4) {
    if (points.is_half()) {
      widen_row(static_cast<const HalfBits*>(points.data) + offset, features.size(),
                (rows - 1 - row) * points.row_stride + features.size(), points.dtype, scaling, buffer);
      return buffer;
    }
  }
  return static_cast<const T*>(points.data) + offset;
}

template <class T>
CDIST_INLINE void prefetch_row(const Points& points, int64_t offset) {
  prefetch_to_l2(static_cast<const char*>(points.data) + offset * (points.is_half() ? 2 : sizeof(T)));
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
