// destination[e] = source[e] + addend[e], with a change of type. A task owns a piece of the elements.
#pragma once

#include "cpu/storage.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
CDIST_NOINLINE void copy_numbers(const Copy& copy, Range elements) {
  constexpr int64_t kStep = 512;
  T values[kStep + kLanes<T>];
  for (int64_t first = elements.begin, count; first < elements.end; first += count) {
    const auto [offset, row, col] = copy.place_of(first);
    const int64_t left_in_line = copy.dims[0].size - (col - copy.first_col);
    count = min(min(kStep, elements.end - first), left_in_line);
    if (copy.source.condensed_rows) {
      read_across_diagonal(copy.source, offset, row, {col, col + count}, values);
    } else {
      convert_from({copy.source.data, copy.source.dtype, offset, copy.dims[0].stride, count}, values);
    }
    for (int64_t n = 0; copy.addend && n < count; n += kLanes<T>)
      store(values + n,
            load_up_to(values + n, count - n) + load_up_to(static_cast<const T*>(copy.addend) + first + n, count - n));
    write({copy.destination, copy.destination_dtype, first, 1, count}, values);
  }
}

CDIST_INLINE void copy_elements(const Copy& copy, Range elements) {
  if (copy.source.dtype == Dtype::float64) return copy_numbers<double>(copy, elements);
  if (!copy.is_of_integers()) return copy_numbers<float>(copy, elements);
  for (int64_t element = elements.begin; element < elements.end; ++element) copy.copy_integer(element);
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
