// The direct forward kernels as candidates, for the plans that are built on them.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

Candidate direct_distances(const Problem& problem, const Device& device, const Limits& limits);

// For redoing what a matrix product flags: a block lies within one tile of the product, and takes all features.
Candidate whole_tiles(const Problem& problem, const Device& device, const Limits& limits);

// How many blocks of a tile shape share a multiprocessor.
int tile_blocks_per_sm(int variant, const Device& device);

}  // namespace cdist::plan
