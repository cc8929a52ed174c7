// Plans the guarded matrix product: whether it can serve, what it costs, and the launches that prepare its operands.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// All come back with their chunks chosen, or with an infinite time.
Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits);
Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits);
Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits);

// The launches that must come before this one, given the one before it (or null). Returns how many there are.
inline constexpr int kMaxPackingLaunches = 4;
int packing_launches(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                     Launch (&result)[kMaxPackingLaunches]);

int64_t count_packing_launches(const Pass& pass);

}  // namespace cdist::plan
