// The backward of cdist and pdist.
#include "core/switches.h"
#include "metrics/metrics.h"
#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/chunked_backward.h"
#include "ops/convert.h"
#include "ops/ops.h"

namespace cdist::ops {
namespace {

// The gradient of squared distances does not need them, but the guard of the GEMM does.
bool gemm_is_worth_distances(const Context& context, const Operands& operands, const TensorView& grad_output,
                             const Options& options) {
  constexpr double kMinWork = 0x1p32;
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  if (!options.metric.squared || !options.allow_mm || options.condensed || !context.backend.traits().has_gemm ||
      x1.size(0) < 64 || min(x1.size(1), x2.size(1)) < 128 || grad_output.is_empty())
    return false;
  const int64_t pairs = count_of(grad_output.sizes);
  const int64_t pairs_in_row = pairs / (min(count_of(x1.sizes), count_of(x2.sizes)) / x1.size(0));
  const int64_t pairs_in_chunk = context.limits.workspace_bytes / 4 / size_of(x1.dtype);
  return (switches.prefers_gemm || double(pairs) * double(x1.size(0)) > kMinWork) &&
         double(pairs_in_row) * kRowsWorthALaunch <= double(pairs_in_chunk) * kMaxFullPrecisionTerms;
}

// For one tensor against itself, returns how many pairs a chunk of grad_output plus its transpose can hold, or 0 if it
// is faster to compute both gradients. Adding the transpose takes about as long as one gradient of short rows.
int64_t symmetric_capacity(const Context& context, const Operands& operands, const TensorView& grad_output,
                           const Options& options) {
  constexpr int64_t kMinRowBytes = 256, kMinGemmRowBytes = 1024, kMinChunkRows = 2048;
  const TensorView& x = operands.x1;
  const bool may_use_gemm = options.metric.p == 2 && options.allow_mm;
  const int64_t capacity = context.share_of_workspace(2) / size_of(x.dtype);
  // The GEMM would pack all rows again for each chunk, so it needs whole matrices.
  const bool pays = operands.are_same() && grad_output.dtype == x.dtype && !grad_output.is_empty() &&
                    x.size(0) * size_of(x.dtype) >= (may_use_gemm ? kMinGemmRowBytes : kMinRowBytes) && x.size(1) > 1 &&
                    capacity / x.size(1) >= (may_use_gemm ? x.size(1) : min(x.size(1), kMinChunkRows));
  return pays ? capacity : 0;
}

// The distances are symmetric, so the sum of both gradients is that of x1 for grad_output plus its transpose.
void backward_of_one_variable(const Context& outer, const TensorView& x, const TensorView& grad_output,
                              const TensorView* distances, const Options& options, const Gradients& gradients,
                              int64_t capacity) {
  const Context context = outer.without(capacity * size_of(x.dtype));
  TensorView transposed = grad_output;
  for (Sizes* of : {&transposed.sizes, &transposed.strides}) std::iter_swap(of->end() - 1, of->end() - 2);
  const auto run = [&](const Block& block, const TensorView& weights, const TensorView& gradient) {
    Block rows = block, cols = block;
    cols[block.size() - 2] = block.back();
    rows.back() = cols.back() = {0, x.size(0)};
    const TensorView saved = distances ? block_of(*distances, block) : TensorView{};
    const Problem problem =
        describe({block_of(x, rows), block_of(x, cols)}, distances ? &saved : nullptr, &weights, options);
    context.backend.backward(simplified(problem), gradient_of(block_of(gradient, rows)), {}, context.limits);
  };
  for_each_block(whole(grad_output.sizes), block_sizes(grad_output.sizes, capacity), [&](const Block& block) {
    const Sizes sizes = sizes_of(block);
    Array own = contiguous(context, block_of(grad_output, block), sizes, x.dtype);
    const void* addend = own.data;
    const Array weights = own.owner ? std::move(own) : context.allocator.allocate(sizes, x.dtype);
    Copy addition = describe_copy(weights, block_of(transposed, block));
    addition.addend = addend;
    run_copy(context, addition);
    run(block, weights, gradients[0]);
  });
  // A sum of no terms writes the zeros of the second gradient.
  Block nothing = whole(grad_output.sizes);
  nothing.back() = {0, 0};
  run(nothing, block_of(grad_output, nothing), gradients[1]);
}

}  // namespace

Gradients cdist_backward(const Context& context, const TensorView& grad_output, const TensorView& x1,
                         const TensorView* x2, const TensorView* distances, double p, bool allow_mm, bool squared,
                         Needs needs, bool are_added) {
  const Options options{checked_metric(p, squared), allow_mm, x2 == nullptr};
  const Sizes sizes = x2 ? pair_sizes(x1, *x2) : condensed_sizes(x1);
  const Dtype real = computing_type(x1.dtype);
  check_pair_values(grad_output, sizes, real, "the gradient of the distances");
  if (distances) check_pair_values(*distances, sizes, real, "the distances");
  require(x2 || !needs[1], "pdist has no second input to give a gradient");

  Gradients gradients{allocate_gradient(context, x1, needs[0]), allocate_gradient(context, x2 ? *x2 : x1, needs[1])};
  const ConvertedOperands operands(context, x1, x2 ? *x2 : x1);
  const bool reads = gradient_reads_distances(MetricInType{options.metric, real});
  if (!reads && !squared) distances = nullptr;
  const bool wants_distances = !distances && gemm_is_worth_distances(context, operands, grad_output, options);
  const bool may_merge = are_added && needs[0] && needs[1] && (distances || !reads) && !wants_distances;
  if (const int64_t capacity = may_merge ? symmetric_capacity(context, operands, grad_output, options) : 0) {
    backward_of_one_variable(context, operands.x1, grad_output, distances, options, gradients, capacity);
  } else if (wants_distances ||
             !context.backend.backward(simplified(describe(operands, distances, &grad_output, options)),
                                       gradient_of(gradients[0]), gradient_of(gradients[1]), context.limits)) {
    backward_without_distances(context, operands, grad_output, options, gradients);
  }
  return gradients;
}

}  // namespace cdist::ops
