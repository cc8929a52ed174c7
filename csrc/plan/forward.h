// The candidates for the direct forward kernels, which the forward and search planners share.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

// Whether a pair's features must be summed in order, as trees and the refinement of a search sum them.
enum class Summation { in_order, any };

Candidate direct_distances(const Problem& problem, Summation summation, const Device& device, const Limits& limits);

bool sums_in_order(const Pass& pass);

// The fallback for the tiles that a GEMM flags. Each block lies within one GEMM tile, and there is no split-K.
Candidate whole_tiles(const Problem& problem, const Device& device, const Limits& limits);

// How many blocks of this tile shape fit on an SM.
int tile_blocks_per_sm(int shape_index, const Device& device);

// The only pass for Problem::normalizes_y. Its results serve only as bounds.
Candidate cosine_bounds(const Problem& problem, const Device& device, const Limits& limits);

void schedule_finishing(const Finishing& job, bool only_zero_rows, Plan& plan, const Limits& limits);

}  // namespace cdist::plan
