// The candidates for the direct forward kernels, which the forward and search planners share.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

Candidate direct_distances(const Problem& problem, const Device& device, const Limits& limits);

// The fallback for the tiles that a GEMM flags. Each block lies within one GEMM tile, and there is no split-K.
Candidate whole_tiles(const Problem& problem, const Device& device, const Limits& limits);

// How many blocks of this tile shape fit on an SM.
int tile_blocks_per_sm(int shape_index, const Device& device);

}  // namespace cdist::plan
