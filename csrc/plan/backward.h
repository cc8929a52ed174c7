// The candidates for the direct gradient kernels, which the backward and reduction planners share.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

Candidate direct_gradient(const Vjp& vjp, const Device& device, const Limits& limits);

}  // namespace cdist::plan
