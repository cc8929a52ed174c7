// The four numbers that turn a row of float32, or of a half type, into its unit row.
#pragma once

#include <math.h>

#include "core/compiler.h"

namespace cdist {

// Unit rows are made by this formula whether they are stored or computed as a search reads them, so both have the same
// bits. It rounds twice, or once if the row is not centred. The error of `factor` changes only the row's length.
struct alignas(16) RowScaling {
  float scale;   // a power of two that keeps the rest in range; -0 for a zero row, as in is_zero_row
  float shift;   // minus the float32 nearest to the mean, scaled
  float factor;  // the inverse of the scaled norm
  float offset;  // minus the rest of the mean, over the norm

  CDIST_INLINE float operator()(float coordinate) const { return fmaf(fmaf(coordinate, scale, shift), factor, offset); }
};

CDIST_INLINE RowScaling load_scaling(const RowScaling* scaling) {
#ifdef __CUDA_ARCH__
  const float4 numbers = __ldg(reinterpret_cast<const float4*>(scaling));
  return {numbers.x, numbers.y, numbers.z, numbers.w};
#else
  return *scaling;
#endif
}

CDIST_INLINE RowScaling scaling_or_identity(const RowScaling* scaling) {
  return scaling ? load_scaling(scaling) : RowScaling{1, 0, 1, 0};
}

inline constexpr int kScalingFloats = sizeof(RowScaling) / sizeof(float);

}  // namespace cdist
