// distances[b, i, j] = distances[b, j, i] for j < i. A task owns kMirrorRows rows of one matrix.
#pragma once

#include "cpu/workers.h"
#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Element is an integer of the dtype's size.
template <class Element>
CDIST_NOINLINE void mirror_rows(Element* matrix, int64_t stride, Range rows) {
  constexpr int kWidth = kLanes<Element>;
  int64_t copied_cols = 0;
  if constexpr (sizeof(Element) >= 4) {
    if (rows.size() == kMirrorRows) copied_cols = rows.begin;
    for (int64_t j = 0; j < copied_cols; j += kWidth) {
      for (int64_t i = rows.begin; i < rows.end; i += kWidth) {
        Vector<Element> square[kWidth];
        CDIST_UNROLL
        for (int n = 0; n < kWidth; ++n) square[n] = load(matrix + (j + n) * stride + i);
        transpose(square);
        CDIST_UNROLL
        for (int n = 0; n < kWidth; ++n) store(matrix + (i + n) * stride + j, square[n]);
      }
    }
  }
  constexpr int64_t kBlockCols = 32;
  for (int64_t first = copied_cols; first < rows.end; first += kBlockCols) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t j = first; j < min(first + kBlockCols, i); ++j) matrix[i * stride + j] = matrix[j * stride + i];
    }
  }
}

CDIST_NOINLINE void mirror(const Problem& problem, Worker& worker, Range tasks) {
  const PairMatrix out = problem.distances;
  const Cut bands{problem.rows, kMirrorRows};
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t batch = task;
    const Range rows = bands.take(batch);
    const int64_t at = problem.batch.offsets(batch).distances;
    switch (size_of(out.dtype)) {
      case 2: mirror_rows(static_cast<uint16_t*>(out.data) + at, out.row_stride, rows); break;
      case 4: mirror_rows(static_cast<uint32_t*>(out.data) + at, out.row_stride, rows); break;
      default: mirror_rows(static_cast<uint64_t*>(out.data) + at, out.row_stride, rows);
    }
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
