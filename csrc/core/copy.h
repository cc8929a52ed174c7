// An elementwise copy into a contiguous array, used to cast inputs, make their features contiguous, and add up chunks.
#pragma once

#include "core/problem.h"

namespace cdist {

// destination[e] = source[e] + addend[e]. Integers are copied to int64 only, and have no addend.
struct Copy {
  struct Dim {
    int64_t size, stride;
  };

  void* destination;
  Dtype destination_dtype;
  const void* addend;  // contiguous, in the source's computing type; may be null, or the destination itself
  int64_t count;
  // If the source is condensed, the first two dimensions are a block of its square matrix, whose diagonal is 0.
  PairMatrix source;
  int64_t first_row, first_col;
  int rank;
  Dim dims[kMaxBatchRank + 2];  // innermost first

  CDIST_INLINE bool is_of_integers() const { return destination_dtype == Dtype::int64; }

  struct Place {
    int64_t offset;    // the sum over all dimensions of index times stride
    int64_t row, col;  // in a condensed source, whose first two strides are 0
  };

  CDIST_INLINE Place place_of(int64_t element) const {
    Place place{0, first_row, first_col};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; d < rank; ++d) {
      const int64_t outer = d + 1 == rank ? 0 : element / dims[d].size, digit = element - outer * dims[d].size;
      place.offset += digit * dims[d].stride;
      if (d == 0) place.col += digit;
      if (d == 1) place.row += digit;
      element = outer;
    }
    return place;
  }

  CDIST_INLINE void copy_integer(int64_t element) const {
    const int64_t at = place_of(element).offset;
    static_cast<int64_t*>(destination)[element] = source.dtype == Dtype::int32
                                                      ? static_cast<const int32_t*>(source.data)[at]
                                                      : static_cast<const int64_t*>(source.data)[at];
  }
};

// Up to two copies share a launch, since launch overhead dominates a small call.
struct Copies {
  Copy at[2];
  int count;
};

}  // namespace cdist
