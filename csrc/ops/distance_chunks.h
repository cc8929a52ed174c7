// The loop for work that needs the distances, but cannot hold all of them: make a chunk, consume it, and move on.
#pragma once

#include "ops/blocks.h"
#include "ops/context.h"
#include "ops/describe.h"

namespace cdist::ops {

struct DistanceChunk {
  const Block& block;  // of (..., M, N)
  Operands operands;
  TensorView distances;  // in the computing type, with adjacent columns
};

// The operands must have no padding.
void for_each_distance_chunk(const Context& context, const Operands& operands, const Options& options,
                             const Block& region, const Sizes& chunk_sizes,
                             const std::function<void(const DistanceChunk&)>& consume);

}  // namespace cdist::ops
