// The operations behind kernel_matmul and logsumexp. Their results are in the computing type.
#pragma once

#include <array>

#include "ops/context.h"

namespace cdist::ops {

// The scale is (..., 1, 1) or (..., 1, D), and v is (..., N, E). For logsumexp, v is the bias, with one column.
struct ReductionInputs {
  const TensorView &x1, &x2, &scale, &v;
  int64_t profile;
  double p;
  bool squared;
};

// Refuses a negative scale, or a lengthscale that is not positive. It reads them, so they must be in host memory.
void check_scale_values(const ReductionInputs& inputs);

// The result, of (..., M, E), and the (..., M, 2) channels of Summand::logsumexp, which are empty for a kernel.
std::array<Array, 2> reduce(const Context& context, const ReductionInputs& inputs);

// The gradients of x1, x2, the scale and v. Bit n of `needs` asks for the n-th, and the others are empty.
std::array<Array, 4> reduce_backward(const Context& context, const ReductionInputs& inputs,
                                     const TensorView& grad_output, const TensorView& normalisers, int64_t needs);

}  // namespace cdist::ops
