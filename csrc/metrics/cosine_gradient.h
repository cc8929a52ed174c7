// The gradient of the squared distance of unit rows, with respect to a row that is scaled to unit length as it is read.
//
// That is the gradient with respect to the unit row x, less its part along x, over the row's norm. The part along x
// needs no sum over the features, since x . (x - y) is the cosine distance that the search returned. That holds for a
// zero y too, whose distance is 1. Only the backward of a search takes this, so it is not in the list of metrics.
#pragma once

#include "metrics/base.h"

namespace cdist {

struct CosineGradient : MetricDefaults<float> {
  using Coefficient = GradCoefficient<float, 2>;

  CDIST_INLINE Coefficient grad_coefficient(float grad_output, float cosine_distance) const {
    return {{grad_output, cosine_distance}};
  }
  CDIST_INLINE float accumulate_gradient(float sum, float x, float y, Coefficient coefficient) const {
    const float across = add_product(x - y, -coefficient.part[1], x);
    return across == 0 ? sum : sum + coefficient.part[0] * (2 * across);
  }

  // The last step, for the sum of a row's terms. A row that is zero or not finite gets 0, unless a term is NaN.
  template <class FloatOrVector>
  static CDIST_INLINE FloatOrVector over_norm(FloatOrVector sum, const RowScaling& scaling) {
    return scaling.factor > 0 ? sum * scaling.factor * scaling.scale : sum * 0.0f;
  }
};

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <>
struct Vectorized<CosineGradient> : VectorDefaults<CosineGradient> {
  static constexpr int kCoefficientParts = 2;

  CDIST_INLINE void grad_coefficient(V grad_output, V cosine_distance, V* coefficient) const {
    coefficient[0] = grad_output;
    coefficient[1] = cosine_distance;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
    const V across = multiply_add(-coefficient[1], x, x - y);
    return multiply_add(across != 0 ? coefficient[0] : V{}, across + across, sum);
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
