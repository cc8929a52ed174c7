// Plans the stages of kernel_matmul and logsumexp.
#pragma once

#include "plan/plan.h"

namespace cdist::plan {

// See Backend::fuses_wide_rows.
bool fuses_wide_rows(const RowSums& job, const Device& device, const Limits& limits);

// How many columns a block of row_sums should take. The caller adds up the splits.
int64_t split_length(const RowSums& job, const Device& device, const Limits& limits);

Plan sum_rows(const RowSums& job, const Device& device, const Limits& limits);
Plan map_pairs(const PairMap& job, const Device& device, const Limits& limits);
Plan accumulate(const Accumulation& job, const Device& device, const Limits& limits);

}  // namespace cdist::plan
