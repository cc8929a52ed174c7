#include "ops/distance_chunks.h"

#include "ops/checks.h"

namespace cdist::ops {
namespace {

Operands operands_of(const Operands& operands, const Sizes& pairs, const Block& block) {
  const size_t rank = block.size();
  const Range rows = block[rank - 2], cols = block[rank - 1];
  Block of_x1 = block, of_x2 = block;
  of_x2[rank - 2] = cols;
  of_x1.back() = of_x2.back() = {0, operands.x1.size(0)};
  const int64_t matrix = first_matrix_of(block, pairs);
  return {block_of(operands.x1, of_x1), block_of(operands.x2, of_x2), operands.segments1.from(matrix, rows.begin),
          operands.segments2.from(matrix, cols.begin)};
}

}  // namespace

void for_each_distance_chunk(const Context& context, const Operands& operands, const Options& options,
                             const Block& region, const Sizes& chunk_sizes, LastChunk last,
                             const std::function<void(const DistanceChunk&)>& consume) {
  const Sizes pairs = pair_sizes(operands.x1, operands.x2);
  for_each_block(region, chunk_sizes, [&](const Block& block) {
    Block computed = block;
    Range& cols = computed.back();
    if (last == LastChunk::full_width) cols.begin = max(cols.end - chunk_sizes.back(), region.back().begin);
    const Array distances = context.allocator.allocate(sizes_of(computed), operands.x1.dtype);
    context.backend.forward(simplified(describe(operands_of(operands, pairs, computed), &distances, nullptr, options)),
                            context.limits);

    Block wanted = whole(distances.sizes);
    wanted.back().begin = block.back().begin - cols.begin;
    consume({block, operands_of(operands, pairs, block), block_of(distances, wanted)});
  });
}

}  // namespace cdist::ops
