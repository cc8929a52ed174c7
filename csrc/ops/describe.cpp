#include "ops/describe.h"

#include "metrics/metrics.h"
#include "ops/checks.h"

namespace cdist::ops {
namespace {

// The pair matrices have `pair_dims` dimensions after those of the batch.
void describe_batch(Batch& batch, const Operands& operands, const TensorView* distances, const TensorView* grad_output,
                    size_t pair_dims) {
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  batch.count = 1;
  batch.rank = 0;
  for (size_t d = 0; d + 2 < max(x1.rank(), x2.rank()); ++d) {
    const int64_t size = x1.size(d + 2) == 1 ? x2.size(d + 2) : x1.size(d + 2);
    if (size == 1) continue;
    require(batch.rank < kMaxBatchRank, "shapes ", x1.sizes, " and ", x2.sizes, " have over ", kMaxBatchRank,
            " batch dimensions above 1");
    const BatchOffsets stride{x1.stride(d + 2), x2.stride(d + 2), distances ? distances->stride(d + pair_dims) : 0,
                              grad_output ? grad_output->stride(d + pair_dims) : 0};
    batch.dims[batch.rank++] = {size, stride, x1.size(d + 2) == 1, x2.size(d + 2) == 1};
    require(multiply_checked(batch.count, size), "shapes ", x1.sizes, " and ", x2.sizes, " are too large to index");
  }
}

// Returns how many batches share each matrix of x1.
int64_t describe_list(EdgeList& list, const Operands& operands, const ListViews* views, bool has_terms) {
  describe_batch(list.batch, operands, views ? &views->indices : nullptr, views ? &views->grad_output : nullptr, 2);
  if (views && has_terms) {
    list.lists = views->indices.size(1);
    list.k = views->indices.size(0);
    list.indices = static_cast<const int64_t*>(views->indices.data);
    list.distances = views->distances.data;
    list.grad_output = views->grad_output.data;
    list.grad_list_stride = views->grad_output.stride(1);
    list.grad_slot_stride = views->grad_output.stride(0);
  }
  return put_summed_dims_first(list.batch);
}

}  // namespace

Problem describe(const Operands& operands, const TensorView* distances, const TensorView* grad_output,
                 const Options& options) {
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  Problem problem;
  problem.metric = options.metric;
  problem.real = x1.dtype;
  problem.allow_mm = options.allow_mm;
  problem.same_points = operands.are_same();
  problem.rows = x1.size(1);
  problem.cols = x2.size(1);
  problem.features = x1.size(0);
  problem.x = operands.points1();
  problem.y = operands.points2();
  const auto matrix_of = [&](const TensorView* tensor) -> PairMatrix {
    if (!tensor) return {nullptr, problem.real, 0, 0, 0};
    if (options.condensed) return {tensor->data, tensor->dtype, 0, tensor->stride(0), problem.rows};
    return {tensor->data, tensor->dtype, tensor->stride(1), tensor->stride(0), 0};
  };
  problem.distances = matrix_of(distances);
  problem.grad_output = matrix_of(grad_output);
  describe_batch(problem.batch, operands, distances, grad_output ? grad_output : operands.scalings2,
                 options.condensed ? 1 : 2);
  return problem;
}

EdgeVjp describe_edges(const Operands& operands, const ListViews* of_x1, const ListViews* of_x2, MetricSpec metric,
                       const TensorView& gradient) {
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  EdgeVjp vjp{};
  vjp.metric = metric;
  vjp.real = computing_type(x1.dtype);
  vjp.x = operands.points1();
  vjp.y = operands.points2();
  vjp.matrices = 1;
  for (size_t d = 2; d < x1.rank(); ++d) vjp.matrices *= x1.size(d);
  vjp.rows = x1.size(1);
  vjp.cols = x2.size(1);
  vjp.features = x1.size(0);
  vjp.summed = describe_list(vjp.outgoing, operands, of_x1, traits_of(vjp).has_gradient);
  describe_list(vjp.incoming, operands, of_x2, traits_of(vjp).has_gradient);
  vjp.gradient = gradient_of(gradient);
  return vjp;
}

}  // namespace cdist::ops
