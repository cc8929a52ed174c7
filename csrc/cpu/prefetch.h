// The rows of a block are too far apart for the hardware prefetcher. So the kernels prefetch the next block while they
// work on this one, a few cache lines per register tile, since a burst would stall just as the loads do.
#pragma once

#include "cpu/storage.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

class Prefetcher {
 public:
  CDIST_INLINE Prefetcher() {}

  // Spreads the prefetches over `calls` calls of advance().
  template <class T>
  CDIST_INLINE Prefetcher(const Rows<T>& rows, int64_t calls)
      : Prefetcher(rows.data, rows.stride * sizeof(T), rows.count, rows.features * sizeof(T), calls) {}

  CDIST_INLINE Prefetcher(const PairMatrix& matrix, int64_t batch_offset, Range rows, Range cols, int64_t calls) {
    if (matrix.col_stride != 1 || matrix.condensed_rows) return;
    const int64_t size = size_of(matrix.dtype), offset = batch_offset + matrix.offset(rows.begin, cols.begin);
    *this = {static_cast<const char*>(matrix.data) + offset * size, matrix.row_stride * size, rows.size(),
             cols.size() * size, calls};
  }

  // Prefetches row order[n] in place of row n.
  CDIST_INLINE Prefetcher gathered(const int32_t* order) const {
    Prefetcher result = *this;
    result.order_ = order;
    return result;
  }

  CDIST_INLINE void advance() {
    for (credit_ += rows_per_call_; credit_ >= kWhole && next_ < rows_; credit_ -= kWhole, ++next_) {
      const char* row = data_ + (order_ ? order_[next_] : next_) * stride_;
      for (int64_t at = 0; at < row_bytes_; at += kCacheLine) prefetch_to_l2(row + at);
      prefetch_to_l2(row + row_bytes_ - 1);
    }
  }

 private:
  static constexpr int64_t kCacheLine = 64, kWhole = 1 << 10;  // rows are counted in fixed point

  CDIST_INLINE Prefetcher(const void* data, int64_t stride, int64_t rows, int64_t row_bytes, int64_t calls)
      : data_(static_cast<const char*>(data)),
        stride_(stride),
        rows_(rows),
        row_bytes_(row_bytes),
        rows_per_call_(ceil_div(rows * kWhole, calls)) {}

  const char* data_ = nullptr;
  const int32_t* order_ = nullptr;
  int64_t stride_ = 0, rows_ = 0, row_bytes_ = 0, rows_per_call_ = 0, credit_ = 0, next_ = 0;
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
