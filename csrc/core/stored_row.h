// Reads a row of points one coordinate at a time, whatever type it is stored in.
#pragma once

#include <type_traits>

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
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023,
                 rebiased = exponent == 31 ? 255 : exponent + 127 - 15;
  const float size = exponent == 0 ? float(fraction) * 0x1p-24f : from_bits(rebiased << 23 | fraction << 13);
  return from_bits(bits_of(size) | uint32_t(bits >> 15) << 31);
#endif
}

// Stands in for a pointer to a float32 row.
struct HalfRow {
  const HalfBits* bits;
  Dtype dtype;
  RowScaling scaling;

  CDIST_INLINE float operator[](int64_t k) const { return scaling(float_of_half(bits[k], dtype)); }
};

CDIST_INLINE bool is_zero_row(const HalfRow& row) { return is_zero_row(&row.scaling.scale); }

// The coordinates from `offset` on, as a pointer or a HalfRow. Stored is the computing type or HalfBits, and the
// scaling, which only the second takes, may be null.
template <class Stored>
CDIST_INLINE auto stored_row(const Points& points, int64_t offset, const RowScaling* scaling) {
  const Stored* const first = static_cast<const Stored*>(points.data) + offset;
  if constexpr (std::is_same_v<Stored, HalfBits>) {
    return HalfRow{first, points.dtype, scaling_or_identity(scaling)};
  } else {
    return first;
  }
}

// A whole row of 2-D points.
template <class Stored>
CDIST_INLINE auto stored_row(const Points& points, int64_t row) {
  return stored_row<Stored>(points, row * points.row_stride, points.scaling_of(row));
}

// For 2-D points of any type, by cosine. T is the computing type.
template <class T>
CDIST_INLINE bool is_zero_row(const Points& points, int64_t row) {
  return sizeof(T) == 4 && points.scalings ? is_zero_row(&points.scalings[row].scale)
                                           : is_zero_row(stored_row<T>(points, row));
}

}  // namespace cdist
