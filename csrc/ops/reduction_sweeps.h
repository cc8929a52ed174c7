// Walks over the pairs of a reduction, as often as its outputs and the workspace require.
#pragma once

#include "ops/reduction_sum.h"

namespace cdist::ops {

// Whether the kernels compute the distances themselves. If not, they read them a chunk at a time.
bool is_fused(const ReductionTensors& tensors, const std::vector<ReductionOutput>& outputs);

// If the first output is a logsumexp, it may also be tensors.offsets[0], which the other outputs read.
void fill_outputs(const Context& context, const ReductionTensors& tensors, std::vector<ReductionOutput> outputs);

}  // namespace cdist::ops
