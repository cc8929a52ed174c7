// Widens the rows that a search or its backward reads in a half type, a block at a time.
#pragma once

#include "cpu/storage.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <Dtype kDtype, bool kScales>
CDIST_NOINLINE void widen_rows(const Rows<uint16_t> rows, const RowScaling* scalings, float* to, int64_t pitch) {
  for (int64_t i = 0; i < rows.count; ++i, to += pitch) {
    const uint16_t* const from = rows[i];
    const RowScaling scaling = kScales ? scalings[i] : RowScaling{};
    const auto widen_vector = [&](int64_t k, int64_t available) CDIST_INLINE_LAMBDA {
      const Floats coordinates = load_widened(from + k, available, kDtype);
      store(to + k, kScales ? scaled(coordinates, scaling) : coordinates);
    };
    int64_t k = 0;
    for (; k + kLanes<float> <= rows.features; k += kLanes<float>) widen_vector(k, kLanes<float>);
    // Reading on into the next rows is faster than loading part of a vector, and fills only the padding.
    if (k < rows.features) widen_vector(k, rows.features - k + (rows.count - 1 - i) * rows.stride);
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

// The same for one whole row of 2-D points.
template <class T>
CDIST_INLINE const T* read_row(const Points& points, int64_t row, int64_t features, T* buffer) {
  return read_rows(points, 0, {row, row + 1}, {0, features}, points.scaling_of(row), buffer).data;
}

template <class T>
CDIST_INLINE void prefetch_row(const Points& points, int64_t offset) {
  prefetch_to_l2(static_cast<const char*>(points.data) + offset * (points.is_half() ? 2 : sizeof(T)));
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
