// Widens the rows that a search reads in a half type, a block at a time.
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
    if (k < rows.features) widen_vector(k, rows.features - k);
  }
}

// Rows of y as an array of the computing type: in place, or widened into `buffer`, whose rows are `pitch` apart.
template <class T>
CDIST_INLINE Rows<T> read_y(const Problem& problem, BatchOffsets at, Range cols, T* buffer, int64_t pitch) {
  const Range features{0, problem.features};
  if constexpr (sizeof(T) == 4) {
    if (problem.y.is_half()) {
      const RowScaling* const scalings = problem.y_scaling(at, cols.begin);
      const auto widen = problem.y.dtype == Dtype::bfloat16
                             ? (scalings ? widen_rows<Dtype::bfloat16, true> : widen_rows<Dtype::bfloat16, false>)
                             : (scalings ? widen_rows<Dtype::float16, true> : widen_rows<Dtype::float16, false>);
      widen({problem.y, at.y, cols, features}, scalings, buffer, pitch);
      return {{buffer, pitch}, 0, {0, cols.size()}, features};
    }
  }
  return {problem.y, at.y, cols, features};
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
