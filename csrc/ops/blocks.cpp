#include "ops/blocks.h"

namespace cdist::ops {

Block whole(const Sizes& sizes) {
  Block block(sizes.size());
  std::transform(sizes.begin(), sizes.end(), block.begin(), [](int64_t size) { return Range{0, size}; });
  return block;
}

Sizes sizes_of(const Block& block) {
  Sizes sizes(block.size());
  std::transform(block.begin(), block.end(), sizes.begin(), [](Range range) { return range.size(); });
  return sizes;
}

int64_t count_of(const Sizes& sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) multiply_checked(count, size);
  return count;
}

Sizes block_sizes(const Sizes& sizes, int64_t capacity) {
  Sizes result(sizes.size());
  for (size_t d = sizes.size(); d-- > 0; capacity /= result[d]) result[d] = max<int64_t>(min(sizes[d], capacity), 1);
  return result;
}

void for_each_block(const Block& region, const Sizes& sizes, const std::function<void(const Block&)>& visit) {
  Block block(region.size());
  const auto move_to = [&](size_t d, int64_t begin) {
    block[d] = {begin, min(begin + sizes[d], region[d].end)};
    return block[d].size() > 0;
  };
  for (size_t d = 0; d < region.size(); ++d) {
    if (!move_to(d, region[d].begin)) return;
  }
  for (size_t d = region.size(); d > 0;) {
    visit(block);
    for (d = region.size(); d > 0 && !move_to(d - 1, block[d - 1].end); --d) move_to(d - 1, region[d - 1].begin);
  }
}

TensorView block_of(const TensorView& tensor, const Block& block) {
  TensorView part{tensor.data, tensor.dtype, Sizes(block.size(), 1), Sizes(block.size(), 0), tensor.dtype_name};
  for (size_t d = 0; d < block.size(); ++d) {
    const size_t from_end = block.size() - 1 - d;
    if (tensor.size(from_end) == 1) continue;
    part.sizes[d] = block[d].size();
    part.strides[d] = tensor.stride(from_end);
    part.data = static_cast<char*>(part.data) + block[d].begin * part.strides[d] * size_of(tensor.dtype);
  }
  return part;
}

}  // namespace cdist::ops
