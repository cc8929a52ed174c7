// Plans the launches that follow each chunk of a search, and turn its group bounds into neighbour lists.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// The selection for groups of `group` columns. With the GEMM's bounds, a row that would refine too many groups falls
// back to the direct pass instead.
Selection selection_for(const Search& search, int group, BoundSource source, const Device& device,
                        const Limits& limits);

// The group size that balances the cost of the bounds, `bound_ns` each, against that of refining k groups. It is a
// power of two in [minimum, maximum].
int best_group(const Search& search, double bound_ns, int minimum, int maximum, const Device& device);

// The number of rows that fill the device, at one warp per row.
int64_t rows_in_wave(const Device& device);

// Whether each row could have an SM to itself.
inline bool has_few_rows(const Search& search, const Device& device) {
  return search.problem.batch.count * search.problem.rows <= device.num_sms;
}

// Appends the group bounds and lists of one chunk to the pass's workspace, and cuts its selection into launches.
void place_selection(Pass& pass, const Device& device, const Limits& limits);

// The most groups that one row may refine in one chunk.
int64_t max_refined(const Selection& selection);

// The time that a launch of select_nearest allows each row. It assumes the worst for each group that is refined, so a
// row in a tight cluster can usually take many more groups than max_refined in that time.
int64_t worst_row_cycles(const Launch& launch, const Device& device);

double selection_ns(const Pass& pass, const Device& device);

// Visits the selection launches that follow `finished`, the launch that completed a chunk's group bounds. Stops and
// returns false if visit returns false.
bool for_each_selection(const Pass& pass, const Launch& finished, const Device& device,
                        const std::function<bool(const Launch&)>& visit);

// In one round.
int64_t count_selections(const Pass& pass);

// The time to refine every column of every row.
double refine_all_ns(const Search& search, const Device& device);

}  // namespace cdist::plan
