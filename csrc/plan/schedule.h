// Cuts a pass into launches that keep the limits on grids, time and workspace.
#pragma once

#include "plan/costs.h"
#include "plan/plan.h"

namespace cdist::plan {

inline constexpr int64_t kMaxInLaunch = int64_t{1} << 30;  // blocks, items, or depth of a slice: kernels count in int

// A way to run a pass: its slices are chosen, but not yet its chunks.
struct Candidate {
  Pass pass;
  double expected_ns;  // infinite if even one block would outlast the limit
};

// Picks the number of slices that is fastest within the time limit.
Candidate with_best_splits(Pass pass, const Device& device, const Limits& limits, bool may_split = true);

// Keeps whichever is faster. no_candidate() loses to anything.
void keep_faster(Candidate& best, const Candidate& other);
Candidate no_candidate();

// Chooses the chunks, unless the pass has them, and appends the pass to the plan.
void schedule(Pass pass, Plan& plan, const Limits& limits);

// Chooses chunks that take one launch for each group of slices.
void choose_boxes(Pass& pass, const Device& device, const Limits& limits);

// Makes room in the workspace for the split-K partials of one chunk.
void place_partials(Pass& pass);

Extent chunks_of(const Pass& pass);

double worst_ms(const Cost& cost, int blocks_per_sm, int64_t blocks, int64_t length, const Device& device);

// What it takes to combine partial results, at `instructions` a part.
BlockTime reduce_time(const Device& device, double instructions);

// A pass that only adds up so many partial results, which an earlier pass left in the workspace.
Pass sum_of_partials(Extent size, int64_t partials, Slot where, const Device& device, Dtype real);

}  // namespace cdist::plan
