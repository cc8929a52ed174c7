// Rows of x2 that are packed once for the matrix products of many calls.
#pragma once

#include "ops/context.h"

namespace cdist::ops {

// The result is empty if the calls would not gain by it. x2 must be 2-D.
Array pack_rows(const Context& context, const TensorView& x2, MetricSpec metric, PackedFor use);

// Gives a problem what pack_rows made of its x2.
void attach_packed_rows(const Context& context, Problem& problem, const TensorView& x2, const TensorView& packed,
                        PackedFor use);

}  // namespace cdist::ops
