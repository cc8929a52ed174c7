// The backward of cdist and pdist where forward did not keep the distances: they are computed again, in chunks.
#pragma once

#include "ops/describe.h"
#include "ops/ops.h"

namespace cdist::ops {

inline constexpr int64_t kRowsWorthALaunch = 4096;
// Each chunk that adds to an entry of a gradient rounds it once more.
inline constexpr int64_t kMaxFullPrecisionTerms = 16;

void backward_without_distances(const Context& context, const Operands& operands, const TensorView& grad_output,
                                const Options& options, const Gradients& gradients);

}  // namespace cdist::ops
