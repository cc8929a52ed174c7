#include "ops/distance_chunks.h"

namespace cdist::ops {
namespace {

Operands operands_of(const Operands& operands, const Block& block) {
  const size_t rank = block.size();
  Block of_x1 = block, of_x2 = block;
  of_x2[rank - 2] = block.back();
  of_x1.back() = of_x2.back() = {0, operands.x1.size(0)};
  return {block_of(operands.x1, of_x1), block_of(operands.x2, of_x2)};
}

}  // namespace

void for_each_distance_chunk(const Context& context, const Operands& operands, const Options& options,
                             const Block& region, const Sizes& chunk_sizes,
                             const std::function<void(const DistanceChunk&)>& consume) {
  for_each_block(region, chunk_sizes, [&](const Block& block) {
    const Operands rows = operands_of(operands, block);
    const Array distances = context.allocator.allocate(sizes_of(block), operands.x1.dtype);
    context.backend.forward(simplified(describe(rows, &distances, nullptr, options)), context.limits);
    consume({block, rows, distances});
  });
}

}  // namespace cdist::ops
