// Runs the first and last stages of the metrics in core/forms.h.
#pragma once

#include "ops/context.h"

namespace cdist::ops {

// A RowScaling for each row of a half type, as float32 of shape (..., N, 4). A repeated matrix has them only once.
Array row_scalings(const Context& context, const TensorView& x, bool centres);
Sizes scaling_sizes(const TensorView& x);

// For the contiguous distances that a search found between rows of this width.
void finish_found(const Context& context, const TensorView& distances, MetricSpec metric, int64_t features);

}  // namespace cdist::ops
