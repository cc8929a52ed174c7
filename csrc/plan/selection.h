// Plans the launches that follow each chunk of a search, and turn its keys into lists of neighbours.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// For keys that each stand for `group` columns. With a budget, a row that would rescan many groups gives up instead.
Selection selection_for(const Search& search, int group, bool has_budget, const Device& device, const Limits& limits);

// The group that balances `bound_ns` for each key against rescanning k groups: a power of two in [least, most].
int best_group(const Search& search, double bound_ns, int minimum, int maximum, const Device& device);

// The rows that fill the device, at a warp each.
int64_t rows_in_wave(const Device& device);

// Places the keys and lists of the pass's chunk after its other workspace, and cuts its selection into launches.
void place_selection(Pass& pass, const Device& device, const Limits& limits);

// The groups that one row may rescan in one chunk.
int64_t max_refined(const Selection& selection);

double selection_ns(const Pass& pass, const Device& device);

// `finished` is the launch that completed a chunk's keys. Stops early, and returns false, if visit does.
bool for_each_selection(const Pass& pass, const Launch& finished, const Device& device,
                        const std::function<bool(const Launch&)>& visit);

int64_t count_selections(const Pass& pass);

}  // namespace cdist::plan
