// Runs the last stage of the metrics in core/forms.h.
#pragma once

#include "ops/context.h"

namespace cdist::ops {

// For the contiguous distances that a search found between rows of this width.
void finish_found(const Context& context, const TensorView& distances, MetricSpec metric, int64_t features);

}  // namespace cdist::ops
