// The forward of cdist and pdist.
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/ops.h"

namespace cdist::ops {
namespace {

void fill(const Context& context, const TensorView& result, const TensorView& x1, const TensorView& x2,
          const Options& options) {
  const ConvertedOperands operands(context, x1, x2);
  context.backend.forward(simplified(describe(operands, &result, nullptr, options)), context.limits);
}

}  // namespace

Array cdist(const Context& context, const TensorView& x1, const TensorView& x2, double p, bool allow_mm, bool squared,
            bool widens) {
  const Options options{checked_metric(p, squared), allow_mm, false};
  Array result = context.allocator.allocate(pair_sizes(x1, x2), widens ? computing_type(x1.dtype) : x1.dtype);
  fill(context, result, x1, x2, options);
  return result;
}

Array pdist(const Context& context, const TensorView& x, double p) {
  const Options options{checked_metric(p, false), true, true};
  Array result = context.allocator.allocate(condensed_sizes(x), x.dtype);
  fill(context, result, x, x, options);
  return result;
}

}  // namespace cdist::ops
