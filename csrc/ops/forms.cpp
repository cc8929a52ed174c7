#include "ops/forms.h"

#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/ops.h"

namespace cdist::ops {
namespace {

// The rows of all matrices, if they have adjacent features and are evenly spaced.
std::optional<Points> as_one_matrix(const TensorView& x) {
  if (x.size(0) > 1 && x.stride(0) != 1) return std::nullopt;
  int64_t rows = 1, stride = 0;
  for (size_t d = 1; d < x.rank(); rows *= x.size(d++)) {
    if (rows == 1) stride = x.stride(d);
    if (x.size(d) > 1 && x.stride(d) != rows * stride) return std::nullopt;
  }
  return Points{x.data, stride, {}, x.dtype};
}

}  // namespace

UnitRows unit_rows(const Context& context, const TensorView& x, bool centres) {
  pair_sizes(x, x);
  check_directions(x);
  const Dtype real = computing_type(x.dtype);
  Sizes sizes = x.sizes;
  sizes.back() = 1;
  UnitRows result{context.allocator.allocate(x.sizes, real), context.allocator.allocate(sizes, real)};
  if (x.is_empty()) return result;
  const std::optional<Points> in_place = as_one_matrix(x);
  if (!in_place) run_copy(context, describe_copy(result.rows, x));
  context.backend.normalize(
      {real, count_of(sizes), x.size(0), centres, in_place.value_or(Points{result.rows.data, x.size(0)}),
       result.rows.data, result.inverse_norms.data, nullptr},
      context.limits);
  return result;
}

Sizes scaling_sizes(const TensorView& x) {
  Sizes sizes = distinct_part(x).sizes;
  sizes[sizes.size() - 2] = x.size(1);  // the kernels take the scalings of a matrix to be adjacent
  sizes.back() = kScalingFloats;
  return sizes;
}

Array row_scalings(const Context& context, const TensorView& x, bool centres) {
  check_directions(x);
  const Sizes sizes = scaling_sizes(x);
  TensorView rows{x.data, x.dtype, sizes, x.strides};
  rows.sizes.back() = x.size(0);
  Array scalings = context.allocator.allocate(sizes, Dtype::float32);
  if (scalings.is_empty()) return scalings;
  const std::optional<Points> in_place = as_one_matrix(rows);
  const Array copy = in_place ? Array{} : contiguous(context, rows, rows.sizes, x.dtype);
  context.backend.normalize({Dtype::float32, count_of(sizes) / kScalingFloats, x.size(0), centres,
                             in_place.value_or(Points{copy.data, x.size(0), {}, x.dtype}), nullptr, nullptr,
                             static_cast<RowScaling*>(scalings.data)},
                            context.limits);
  return scalings;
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
