// The rows of y that an Index or cdist_chunks packs once, for the GEMMs of many calls.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// Their layout, or none if the calls would not gain by them.
std::optional<PackedRows> packed_rows_of(const Problem& problem, PackedFor use, const Device& device);

// Fills problem.packed_y, for one matrix that is both x and y.
Plan pack_rows(const Problem& problem, PackedFor use, const Device& device, const Limits& limits);

}  // namespace cdist::plan
