// The backward of cdist and pdist. Distances that forward did not keep are computed again, a chunk at a time.
#include <utility>

#include "core/switches.h"
#include "metrics/metrics.h"
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/distance_chunks.h"
#include "ops/ops.h"

namespace cdist::ops {
namespace {

constexpr int64_t kRowsWorthALaunch = 4096;

void run_backward(const Context& context, const Operands& operands, const TensorView& grad_output,
                  const TensorView* distances, const Options& options, Gradient of_x1, Gradient of_x2) {
  context.backend.backward(simplified(describe(operands, distances, &grad_output, options)), of_x1, of_x2,
                           context.limits);
}

// The gradient of squared distances does not need them, but the guard of the GEMM does.
bool gemm_is_worth_distances(const Context& context, const Operands& operands, const TensorView& grad_output,
                             const Options& options) {
  constexpr double kMinWork = 0x1p32;
  constexpr int64_t kMaxChunksInRow = 16;  // each rounds the gradient once more
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  if (!options.metric.squared || !options.allow_mm || options.condensed || !context.backend.traits().has_gemm ||
      x1.size(0) < 64 || min(x1.size(1), x2.size(1)) < 128 || grad_output.is_empty())
    return false;
  const int64_t pairs = count_of(grad_output.sizes);
  const int64_t pairs_in_row = pairs / (min(count_of(x1.sizes), count_of(x2.sizes)) / x1.size(0));
  const int64_t pairs_in_chunk = context.limits.workspace_bytes / 4 / size_of(x1.dtype);
  return (switches.prefers_gemm || double(pairs) * double(x1.size(0)) > kMinWork) &&
         double(pairs_in_row) * kRowsWorthALaunch <= double(pairs_in_chunk) * kMaxChunksInRow;
}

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

// Fills the gradient of x1, a block at a time. Half of `capacity` is for distances, and the rest for the block's total
// and its next term.
void backward_in_chunks(const Context& context, const Operands& operands, const TensorView& grad_output,
                        Options options, const TensorView& gradient, int64_t capacity) {
  const bool is_condensed = std::exchange(options.condensed, false);
  const Sizes pairs = pair_sizes(operands.x1, operands.x2);
  const size_t rank = pairs.size();
  Sizes own(rank), summed = pairs;
  for (size_t d = 0; d < rank; ++d) {
    own[d] = gradient.size(rank - 1 - d);
    if (d + 1 < rank && own[d] != 1) summed[d] = 1;
  }
  const int64_t rows = max(kRowsWorthALaunch, capacity / 2 / count_of(summed));
  const int64_t block_capacity = int64_t(min(double(capacity / 4), double(rows) * double(own.back())));

  for_each_block(whole(own), block_sizes(own, block_capacity), [&](const Block& block) {
    const TensorView destination = block_of(gradient, block);
    const Array total = context.allocator.allocate(destination.sizes, operands.x1.dtype);
    const Array term = context.allocator.allocate(destination.sizes, operands.x1.dtype);
    Block region = whole(pairs);
    Sizes chunk_sizes = block_sizes(summed, capacity / 2 / (count_of(destination.sizes) / destination.size(0)));
    for (size_t d = 0; d + 1 < rank; ++d) {
      if (own[d] == 1) continue;
      region[d] = block[d];
      chunk_sizes[d] = block[d].size();
    }

    bool is_first = true;
    for_each_distance_chunk(
        context, operands, options, region, chunk_sizes, LastChunk::narrow, [&](const DistanceChunk& chunk) {
          const auto own_features = [&](const TensorView& points) {
            Block part = whole(points.sizes);
            part.back() = block.back();
            return block_of(points, part);
          };
          const Array weights = is_condensed ? expanded_block(context, grad_output, pairs.back(), chunk.block)
                                             : Array{block_of(grad_output, chunk.block)};
          run_backward(context, {own_features(chunk.operands.x1), own_features(chunk.operands.x2)}, weights,
                       &chunk.distances, options, gradient_of(is_first ? total : term), {});
          if (std::exchange(is_first, false)) return;
          Copy addition = describe_copy(total, term);
          addition.addend = total.data;
          run_copy(context, addition);
        });
    run_copy(context, describe_copy(destination, total));
  });
}

void backward_without_distances(const Context& outer, const Operands& operands, const TensorView& grad_output,
                                const Options& options, const Gradients& gradients) {
  const int64_t bytes = outer.share_of_workspace(2), capacity = bytes / size_of(operands.x1.dtype);
  const Context context = outer.without(bytes);
  // If all distances fit, both gradients can share them.
  if (count_of(grad_output.sizes) <= capacity) {
    const Array distances = context.allocator.allocate(grad_output.sizes, operands.x1.dtype);
    context.backend.forward(simplified(describe(operands, &distances, nullptr, options)), context.limits);
    return run_backward(context, operands, grad_output, &distances, options, gradient_of(gradients[0]),
                        gradient_of(gradients[1]));
  }
  // A condensed grad_output is expanded beside the distances, so its chunks are smaller.
  constexpr int64_t kCondensedDivisor = 7;
  if (!gradients[0].is_empty())
    backward_in_chunks(context, operands, grad_output, options, gradients[0],
                       options.condensed ? capacity / kCondensedDivisor : capacity);
  if (!gradients[1].is_empty()) {
    TensorView transposed = grad_output;
    for (Sizes* of : {&transposed.sizes, &transposed.strides}) std::iter_swap(of->end() - 1, of->end() - 2);
    backward_in_chunks(context, operands.swapped(), transposed, options, gradients[1], capacity);
  }
}

}  // namespace

Gradients cdist_backward(const Context& context, const TensorView& grad_output, const TensorView& x1,
                         const TensorView* x2, const TensorView* distances, double p, bool allow_mm, bool squared,
                         Needs needs) {
  const Options options{checked_metric(p, squared), allow_mm, x2 == nullptr};
  const Sizes sizes = x2 ? pair_sizes(x1, *x2) : condensed_sizes(x1);
  const Dtype real = computing_type(x1.dtype);
  check_pair_values(grad_output, sizes, real, "the gradient of the distances");
  if (distances) check_pair_values(*distances, sizes, real, "the distances");
  require(x2 || !needs[1], "pdist has no second input to give a gradient");

  Gradients gradients{allocate_gradient(context, x1, needs[0]), allocate_gradient(context, x2 ? *x2 : x1, needs[1])};
  const ConvertedOperands operands(context, x1, x2 ? *x2 : x1);
  const bool reads = gradient_reads_distances(MetricInType{options.metric, real});
  if (!distances && (reads || gemm_is_worth_distances(context, operands, grad_output, options))) {
    backward_without_distances(context, operands, grad_output, options, gradients);
  } else {
    run_backward(context, operands, grad_output, reads || squared ? distances : nullptr, options,
                 gradient_of(gradients[0]), gradient_of(gradients[1]));
  }
  return gradients;
}

}  // namespace cdist::ops
