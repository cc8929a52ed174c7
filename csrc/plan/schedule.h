// Cuts a pass into launches that respect the limits on grid size, time and workspace.
#pragma once

#include "plan/costs.h"
#include "plan/plan.h"

namespace cdist::plan {

// The limit on a launch's blocks, work items and split length, since kernels count them in an int.
inline constexpr int64_t kMaxInLaunch = int64_t{1} << 30;

// One way to run a pass. Its split-K is chosen, but not yet its chunks.
struct Candidate {
  Pass pass;
  double expected_ns;  // infinite if even one block would exceed the time limit
};

// Picks the fastest number of split-K splits that respects the time limit.
Candidate with_best_splits(Pass pass, const Device& device, const Limits& limits, bool may_split = true);

// Keeps whichever is faster. no_candidate() loses to anything.
void keep_faster(Candidate& best, const Candidate& other);
Candidate no_candidate();

// Chooses the chunks, unless the pass has them, and appends the pass to the plan.
void schedule(Pass pass, Plan& plan, const Limits& limits);

// Chooses chunks that are small enough to take one launch for each group of splits.
void choose_boxes(Pass& pass, const Device& device, const Limits& limits);

// Makes room in the workspace for the split-K partials of one chunk.
void place_partials(Pass& pass);

Extent chunks_of(const Pass& pass);

double worst_ms(const Cost& cost, int blocks_per_sm, int64_t blocks, int64_t length, const Device& device);

// The time of the split-K reduce per entry, at `instructions` instructions per partial.
BlockTime reduce_time(const Device& device, double instructions);

// A pass that only adds up the partials that an earlier pass wrote to the workspace.
Pass sum_of_partials(Extent size, int64_t partials, Slot where, const Device& device, Dtype real);

}  // namespace cdist::plan
