// The partitioning rules that the direct and the GEMM schedules share.
#pragma once

#include "cpu/schedule.h"

namespace cdist::cpu {

// A few tasks for each thread, or fewer if they would be too short.
int64_t wanted_tasks(const Problem& problem, int threads);

// Pieces of about equal size, in whole quanta, of at most `maximum` (which is at least one quantum).
Cut even_cut(int64_t length, int64_t maximum, int64_t quantum);

// Cuts finer, down to one quantum a piece, until there are `wanted` pieces.
void refine(Cut& cut, int64_t wanted, int64_t quantum);

}  // namespace cdist::cpu
