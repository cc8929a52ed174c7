// The selection in which a block, and not a warp, fills a list. The functions of selection.h forward to these.
//
// With many rows, a block keeps its row's list sorted in the result. With few rows, or with k near N, each block sorts
// one split of a row into a run in the workspace, and the runs are merged in pairs, as in a merge sort.
#pragma once

#include "plan/forward.h"

namespace cdist::plan {

Selection long_selection_for(const Search& search, int group, BoundSource source, const Device& device,
                             const Limits& limits);

// For the GEMM's bounds, in chunks of about this many columns.
Selection gemm_long_selection(const Search& search, int64_t chunk_cols, const Device& device, const Limits& limits);

// A selection that merges runs, for the GEMM's bounds of all columns in one chunk. None if it cannot help.
std::optional<Selection> gemm_run_selection(const Search& search, const Device& device, const Limits& limits);

// The direct distances with a selection that merges runs. It suits any search that has columns.
Candidate merge_sorted_search(const Search& search, Summation summation, BoundSource source, const Device& device,
                              const Limits& limits);

void place_long_lists(Pass& pass, const Device& device, const Limits& limits);

// The typical time of one chunk's launches. `share` scales the work that only the first columns of a row need.
double long_selection_ms(const Pass& pass, double share, const Device& device);

bool for_each_long_selection(const Pass& pass, const Launch& finished, const Device& device,
                             const std::function<bool(const Launch&)>& visit);

// For one chunk with this many rows in all.
int64_t count_long_selections(const Pass& pass, int64_t rows);

}  // namespace cdist::plan
