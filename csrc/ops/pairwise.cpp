// The forward of cdist and pdist.
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/ops.h"
#include "ops/packed_rows.h"

namespace cdist::ops {
namespace {

void fill(const Context& context, const TensorView& result, const TensorView& x1, const TensorView& x2,
          const Options& options, const TensorView* prepared2 = nullptr) {
  const ConvertedOperands operands(context, x1, x2);
  Problem problem = simplified(describe(operands, &result, nullptr, options));
  if (prepared2) attach_packed_rows(context, problem, x2, *prepared2, PackedFor::distances);
  context.backend.forward(problem, context.limits);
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

Array pairwise(const Context& context, const TensorView& x1, const TensorView* x2, double p, bool allow_mm,
               bool squared, int64_t form, Dtype dtype, const TensorView* prepared2) {
  constexpr int64_t kLargestFloat16 = 65504;
  const Options options{checked_metric(p, squared, form), allow_mm, !x2};
  const Sizes sizes = x2 ? pair_sizes(x1, *x2) : condensed_sizes(x1);
  check_unit_rows(options.metric, x1);
  require(options.metric.form != Form::product, "only searches take the inner product");
  require(dtype <= Dtype::float64 && computing_type(dtype) == computing_type(x1.dtype), "distances of ", x1.dtype_name,
          " cannot have that type");
  // The kernels store a count before it becomes a fraction.
  const bool overflows =
      options.metric.form == Form::fraction && dtype == Dtype::float16 && x1.size(0) > kLargestFloat16;
  Array result = context.allocator.allocate(sizes, overflows ? Dtype::float32 : dtype);
  fill(context, result, x1, x2 ? *x2 : x1, options, x2 ? prepared2 : nullptr);
  return overflows ? rounded(context, result, dtype) : std::move(result);
}

Array prepare_distances(const Context& context, const TensorView& x2, double p) {
  return pack_rows(context, x2, checked_metric(p, false), PackedFor::distances);
}

}  // namespace cdist::ops
