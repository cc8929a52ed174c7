#include "ops/forms.h"

#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/ops.h"

namespace cdist::ops {

UnitRows unit_rows(const Context& context, const TensorView& x, bool centres) {
  pair_sizes(x, x);
  require(x.size(0) > 0, "rows without features have no direction, but the shape is ", x.sizes);
  const Dtype real = computing_type(x.dtype);
  Sizes sizes = x.sizes;
  sizes.back() = 1;
  UnitRows result{contiguous(context, x, x.sizes, real), context.allocator.allocate(sizes, real)};
  const void* const source = result.rows.data;
  if (!result.rows.owner) result.rows = context.allocator.allocate(x.sizes, real);
  if (!x.is_empty()) {
    context.backend.normalize(
        {real, count_of(sizes), x.size(0), centres, source, result.rows.data, result.inverse_norms.data},
        context.limits);
  }
  return result;
}

void finish_found(const Context& context, const TensorView& distances, MetricSpec metric, int64_t features) {
  if (metric.form == Form::norm || distances.is_empty()) return;
  Problem problem{};
  problem.metric = metric;
  problem.real = distances.dtype;
  problem.rows = problem.batch.count = 1;
  problem.cols = count_of(distances.sizes);
  problem.features = features;
  problem.distances = {distances.data, distances.dtype, problem.cols, 1, 0};
  context.backend.finish({problem}, context.limits);
}

}  // namespace cdist::ops
