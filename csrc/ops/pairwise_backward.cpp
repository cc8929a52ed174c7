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
    context.backend.backward(
        simplified(describe(operands, reads || squared ? distances : nullptr, &grad_output, options)),
        gradient_of(gradients[0]), gradient_of(gradients[1]), context.limits);
  }
  return gradients;
}

}  // namespace cdist::ops
