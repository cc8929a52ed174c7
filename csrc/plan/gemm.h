// Plans the guarded matrix product: whether it can serve, what it costs, and the launches that prepare its operands.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// All come back with their chunks chosen, or with an infinite time.
Candidate distance_product(const Pull& task, const Device& device, const Limits& limits);
Candidate minima_product(const Search& search, const Device& device, const Limits& limits);
Candidate gradient_product(const Pull& pull, const Device& device, const Limits& limits);

// The launches that must come before this one, given the one before it (or null). Returns how many there are.
inline constexpr int kMostPreparations = 4;
int preparations(const Pass& pass, const Launch& launch, const Launch* previous, const Device& device,
                 Launch (&result)[kMostPreparations]);

int64_t count_preparations(const Pass& pass);

}  // namespace cdist::plan
