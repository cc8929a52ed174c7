#include "ops/chunked_backward.h"

#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/distance_chunks.h"

namespace cdist::ops {
namespace {

// A block of the square matrix that a condensed one stands for.
Array expanded_block(const Context& context, const TensorView& condensed, int64_t rows, const Block& block) {
  Array result = context.allocator.allocate(sizes_of(block), condensed.dtype);
  const size_t rank = block.size();
  Block matrices(block.begin(), block.end() - 1);
  matrices.back() = {0, 0};
  const TensorView source = block_of(condensed, matrices);
  Copy copy{result.data,
            result.dtype,
            nullptr,
            count_of(result.sizes),
            {source.data, source.dtype, 0, condensed.stride(0), rows},
            block[rank - 2].begin,
            block[rank - 1].begin,
            2,
            {{result.size(0), 0}, {result.size(1), 0}}};
  for (size_t d = 2; d < rank; ++d) {
    if (result.size(d) > 1) copy.dims[copy.rank++] = {result.size(d), source.stride(d - 1)};
  }
  run_copy(context, copy);
  return result;
}

// The gradient of x1 (side 0) or of x2 (side 1), in terms of the pairs, which have the sizes (..., M, N).
struct Side {
  const TensorView& gradient;
  int index;
  size_t rank;

  bool is_summed(size_t d) const {
    return d + 2 < rank ? gradient.size(rank - 1 - d) == 1 : rank - 1 - d == size_t(index);
  }

  // How many chunks of a region add to each entry.
  int64_t terms(const Block& region, const Sizes& chunk_sizes) const {
    int64_t count = !gradient.is_empty();
    for (size_t d = 0; d < rank; ++d) count *= is_summed(d) ? ceil_div(region[d].size(), chunk_sizes[d]) : 1;
    return count;
  }

  Block own_block(Block pairs, Range features) const {
    pairs[rank - 2] = pairs[rank - 2 + index];
    pairs.back() = features;
    return pairs;
  }
};

// What one region of pairs gives to one gradient. If that has several terms, they are added in the computing type.
class RegionSum {
 public:
  RegionSum(const Context& context, Side side, const Block& region, const Sizes& chunk_sizes, Range features)
      : context_(context), side_(side), region_(region), features_(features) {
    if (side.terms(region, chunk_sizes) < 2) return;
    for (Array* array : {&total_, &term_})
      *array = context.allocator.allocate(part_of_gradient(region).sizes, computing_type(side.gradient.dtype));
  }

  Gradient destination(const Block& chunk) const {
    if (side_.gradient.is_empty()) return {};
    if (!total_.data) return gradient_of(part_of_gradient(chunk));
    return is_first(chunk) ? gradient_of(part_of_total(chunk)) : gradient_of(term_);
  }

  void add(const Block& chunk) const {
    if (!total_.data || is_first(chunk)) return;
    const TensorView total = part_of_total(chunk);
    Copy addition = describe_copy(total, {term_.data, total.dtype, total.sizes, contiguous_strides(total.sizes)});
    addition.addend = total.data;
    run_copy(context_, addition);
  }

  void finish() const {
    if (total_.data) run_copy(context_, describe_copy(part_of_gradient(region_), total_));
  }

 private:
  TensorView part_of_gradient(const Block& pairs) const {
    return block_of(side_.gradient, side_.own_block(pairs, features_));
  }
  TensorView part_of_total(Block chunk) const {
    for (size_t d = 0; d < chunk.size(); ++d)
      chunk[d] = {chunk[d].begin - region_[d].begin, chunk[d].end - region_[d].begin};
    return block_of(total_, side_.own_block(chunk, {0, features_.size()}));
  }
  bool is_first(const Block& chunk) const {
    for (size_t d = 0; d < chunk.size(); ++d) {
      if (side_.is_summed(d) && chunk[d].begin != region_[d].begin) return false;
    }
    return true;
  }

  const Context& context_;
  const Side side_;
  const Block& region_;
  const Range features_;
  Array total_{}, term_{};
};

// Has `capacity` elements for a chunk's distances and the sums of its gradients.
struct ChunkLoop {
  const Context& context;
  const Operands& operands;
  const TensorView& grad_output;
  const Options& options;
  const int64_t capacity;
  const Sizes pairs = pair_sizes(operands.x1, operands.x2);

  // The part of each gradient that a chunk gives must be contiguous. An empty gradient is left out.
  void run(Side first, Side second, const Block& region, const Sizes& chunk_sizes, Range features) const {
    const RegionSum sums[2] = {{context, first, region, chunk_sizes, features},
                               {context, second, region, chunk_sizes, features}};
    const Options square{options.metric, options.allow_mm, false};
    const auto own_features = [&](const TensorView& points) {
      Block part = whole(points.sizes);
      part.back() = features;
      return block_of(points, part);
    };
    for_each_distance_chunk(context, operands, square, region, chunk_sizes, [&](const DistanceChunk& chunk) {
      const Array weights = options.condensed ? expanded_block(context, grad_output, pairs.back(), chunk.block)
                                              : Array{block_of(grad_output, chunk.block)};
      const Operands part{own_features(chunk.operands.x1), own_features(chunk.operands.x2)};
      context.backend.backward(simplified(describe(part, &chunk.distances, &weights, square)),
                               sums[0].destination(chunk.block), sums[1].destination(chunk.block), context.limits);
      for (const RegionSum& sum : sums) sum.add(chunk.block);
    });
    for (const RegionSum& sum : sums) sum.finish();
  }

  // Computes each chunk once for both gradients. Returns false unless the sums of whole gradients are few and small.
  bool run_together(Side first, Side second) const {
    constexpr int64_t kMaxHalfPrecisionTerms = 1024;
    // The longer side is cut, so that the shorter one is summed.
    const bool cuts_columns = pairs.back() > pairs[pairs.size() - 2];
    const auto oriented = [&](Sizes sizes) {
      if (cuts_columns) std::iter_swap(sizes.end() - 1, sizes.end() - 2);
      return sizes;
    };
    const Sizes chunk_sizes = oriented(block_sizes(oriented(pairs), capacity / 4 * 3));
    const Block region = whole(pairs);
    int64_t summed = 0;
    for (const Side& side : {first, second}) {
      const int64_t terms = side.terms(region, chunk_sizes);
      if (terms > (size_of(side.gradient.dtype) == 2 ? kMaxHalfPrecisionTerms : kMaxFullPrecisionTerms)) return false;
      if (terms > 1) summed += count_of(side.gradient.sizes);
    }
    if (2 * summed > capacity / 4) return false;
    run(first, second, region, chunk_sizes, {0, operands.x1.size(0)});
    return true;
  }

  // Fills one gradient, a block at a time. Half of the capacity is for distances.
  void run_alone(Side side) const {
    const size_t rank = pairs.size();
    Sizes own(rank), summed(rank);
    for (size_t d = 0; d < rank; ++d) {
      own[d] = side.gradient.size(rank - 1 - d);
      summed[d] = side.is_summed(d) ? pairs[d] : 1;
    }
    const int64_t rows = max(kRowsWorthALaunch, capacity / 2 / count_of(summed));
    const int64_t block_capacity = int64_t(min(double(capacity / 4), double(rows) * double(own.back())));
    const TensorView nothing{nullptr, side.gradient.dtype, {0}, {1}};
    const Side other{nothing, 1 - side.index, rank};

    for_each_block(whole(own), block_sizes(own, block_capacity), [&](const Block& block) {
      Block region = whole(pairs);
      Sizes chunk_sizes = block_sizes(summed, capacity / 2 / (count_of(sizes_of(block)) / block.back().size()));
      for (size_t d = 0; d < rank; ++d) {
        if (side.is_summed(d)) continue;
        region[d] = block[min(d, rank - 2)];
        chunk_sizes[d] = region[d].size();
      }
      run(side.index ? other : side, side.index ? side : other, region, chunk_sizes, block.back());
    });
  }
};

}  // namespace

void backward_without_distances(const Context& outer, const Operands& operands, const TensorView& grad_output,
                                const Options& options, const Gradients& gradients) {
  const int64_t bytes = outer.share_of_workspace(2), capacity = bytes / size_of(operands.x1.dtype);
  const Context context = outer.without(bytes);
  if (count_of(grad_output.sizes) <= capacity) {
    const Array distances = context.allocator.allocate(grad_output.sizes, operands.x1.dtype);
    context.backend.forward(simplified(describe(operands, &distances, nullptr, options)), context.limits);
    context.backend.backward(simplified(describe(operands, &distances, &grad_output, options)),
                             gradient_of(gradients[0]), gradient_of(gradients[1]), context.limits);
    return;
  }
  // A condensed grad_output is expanded beside the distances, so its chunks are smaller.
  constexpr int64_t kCondensedDivisor = 7;
  const ChunkLoop loop{context, operands, grad_output, options,
                       options.condensed ? capacity / kCondensedDivisor : capacity};
  const Side sides[2] = {{gradients[0], 0, loop.pairs.size()}, {gradients[1], 1, loop.pairs.size()}};
  if (!gradients[0].is_empty() && !gradients[1].is_empty() && loop.run_together(sides[0], sides[1])) return;
  for (const Side& side : sides) {
    if (!side.gradient.is_empty()) loop.run_alone(side);
  }
}

}  // namespace cdist::ops
