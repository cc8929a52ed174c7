// The rows of y that an Index packs once for the GEMM of all its searches.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// Their layout, or none if the searches would not gain by them.
std::optional<PackedRows> packed_rows_of(const Problem& problem, const Device& device);

// Fills search.packed_y, for one matrix that is both x and y.
Plan pack_rows(const Search& search, const Device& device, const Limits& limits);

}  // namespace cdist::plan
