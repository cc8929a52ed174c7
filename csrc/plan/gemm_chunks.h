// Cuts a GEMM pass into chunks, and lays out the workspace of one.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

inline bool is_forward(const Pass& pass) { return pass.kernel() != Kernel::gradient_gemm; }

// A chunk takes as much of y as fits in half the workspace, unless a whole gradient fits, and then as many rows of x,
// and then batches, as the limits allow. The first `reserved` bytes are left free. Returns false if no chunk keeps the
// limits.
bool choose_gemm_chunks(Pass& pass, int64_t reserved, const Device& device, const Limits& limits);

}  // namespace cdist::plan
