// Plans the guarded GEMM: whether it applies, what it costs, and the launches that pack its operands.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// Each returns a candidate whose chunks are already chosen, or one with an infinite time if the GEMM cannot be used.
Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits);
Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits);
Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits);

// packing_launches lists the launches that must precede `launch`, and returns their number. `previous` is the pass's
// previous GEMM launch, or null.
inline constexpr int kMaxPackingLaunches = 4;
int packing_launches(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                     Launch (&result)[kMaxPackingLaunches]);

int64_t count_packing_launches(const Pass& pass);

}  // namespace cdist::plan
