// The launches around each launch of a GEMM kernel: those that pack its operands, and those that recompute what it
// left out.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

using VisitLaunch = std::function<bool(const Launch&)>;

// Visits the launches that must precede `launch`. `previous` is the pass's previous GEMM launch, or null.
bool for_each_packing(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                      const VisitLaunch& visit);
bool for_each_recompute(const Pass& pass, const Launch& launch, const Device& device, const VisitLaunch& visit);

int64_t count_packing_and_recompute(const Pass& pass, const Device& device);

// The time of one block of assign_rows.
double assign_ns(const Gemm& gemm, const Device& device);

// The most pairs that a block of recompute_distances may take, and the longest split of recompute_gradient, in steps.
int max_recomputed_pairs(const Gemm& gemm, const Device& device, const Limits& limits);
int64_t max_recomputed_steps(const Gemm& gemm, const Device& device, const Limits& limits);

// Chooses how many splits of a gradient_gemm pass a block of pivot_terms, and of recompute_gradient, takes together.
void group_splits(Pass& pass, const Problem& problem, int64_t max_steps, const Device& device);

}  // namespace cdist::plan
