// Cuts an index space into blocks of bounded size.
#pragma once

#include <functional>

#include "core/tensor.h"

namespace cdist::ops {

using Block = std::vector<Range>;

Block whole(const Sizes& sizes);
Sizes sizes_of(const Block& block);
int64_t count_of(const Sizes& sizes);

// The largest block of at most `capacity` elements. It keeps the last dimensions whole where it can, so such a block
// of a contiguous tensor is contiguous.
Sizes block_sizes(const Sizes& sizes, int64_t capacity);

// Covers the region in row-major order, with blocks of these sizes or, at its far edges, smaller.
void for_each_block(const Block& region, const Sizes& sizes, const std::function<void(const Block&)>& visit);

// The part of a tensor that broadcasts to the block. The result has the block's rank.
TensorView block_of(const TensorView& tensor, const Block& block);

}  // namespace cdist::ops
