// Reads points one coordinate at a time, whatever type they are stored in.
#pragma once

#include "core/forms.h"

namespace cdist {

// The storage of both half types. Kernels tell them apart at run time, so that they are compiled once for the two.
using HalfBits = uint16_t;

CDIST_INLINE float float_of_half(HalfBits bits, Dtype dtype) {
  if (dtype == Dtype::bfloat16) return from_bits(uint32_t{bits} << 16);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 0
                         ? float(fraction) * 0x1p-24f
                         : from_bits(uint32_t(exponent == 31 ? 255 : exponent + 127 - 15) << 23 | fraction << 13);
  return from_bits(bits_of(size) | uint32_t(bits >> 15) << 31);
#endif
}

// In the computing type. The scaling is that of the coordinate's row, or null.
template <class T>
CDIST_INLINE T coordinate_of(const Points& points, int64_t offset, const RowScaling* scaling) {
  if (sizeof(T) == 8 || !points.is_half()) return static_cast<const T*>(points.data)[offset];
  const float coordinate = float_of_half(static_cast<const HalfBits*>(points.data)[offset], points.dtype);
  return scaling ? load_scaling(scaling)(coordinate) : coordinate;
}

// One row of 2-D points.
template <class T>
struct StoredRow {
  const Points* points;
  int64_t row;

  CDIST_INLINE T operator[](int64_t k) const {
    return coordinate_of<T>(*points, row * points->row_stride + k, points->scaling_of(row));
  }

  // By cosine, whether this stands for a zero row.
  CDIST_INLINE bool is_zero() const {
    if (sizeof(T) == 4 && points->scalings) return is_zero_row(&points->scalings[row].scale);
    return is_zero_row(static_cast<const T*>(points->data) + row * points->row_stride);
  }
};

}  // namespace cdist
