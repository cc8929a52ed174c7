// Plans the guarded GEMM: whether it applies, what it costs, and its chunks.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// False if a direct pass ends before the launches of a GEMM are made, which saves planning one.
bool gemm_may_beat(const Candidate& direct);

// Each returns a candidate whose chunks are already chosen, or one with an infinite time if the GEMM cannot be used.
Candidate distance_gemm(const Vjp& task, const Device& device, const Limits& limits);
// `config` has the members that are its own, and `term_instructions` is the typical value of that member.
Candidate row_sums_gemm(const RowSumsGemm& config, double term_instructions, const Problem& problem,
                        const Device& device, const Limits& limits);
Candidate group_min_gemm(const Search& search, const Device& device, const Limits& limits);
// A grad_output that is computed (see cuda/backward/computed_grad_output.cuh) must have the distances' type.
Candidate gradient_gemm(const Vjp& vjp, const Device& device, const Limits& limits, bool computes_grad_output = false);

}  // namespace cdist::plan
