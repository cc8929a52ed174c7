#include "ops/packed_rows.h"

#include "ops/checks.h"
#include "ops/convert.h"

namespace cdist::ops {

Array pack_rows(const Context& context, const TensorView& x2, MetricSpec metric, PackedFor use) {
  require(pair_sizes(x2, x2).size() == 2, "only 2-D rows can be prepared, but these have shape ", x2.sizes);
  // Rows that each call would copy gain little from being packed as well, and packed rows of a half type are no
  // smaller.
  if (kernel_layout(x2, computing_type(x2.dtype))) return context.allocator.allocate({0}, Dtype::uint8);
  Problem problem = describe({x2, x2}, nullptr, nullptr, {metric, true, false});
  Array packed = context.allocator.allocate({context.backend.packed_bytes(problem, use)}, Dtype::uint8);
  problem.packed_y = packed.data;
  if (!packed.is_empty()) context.backend.pack_rows(problem, use, context.limits);
  return packed;
}

void attach_packed_rows(const Context& context, Problem& problem, const TensorView& x2, const TensorView& packed,
                        PackedFor use) {
  const Sizes sizes{context.backend.packed_bytes(problem, use)};
  require(x2.rank() == 2 && packed.dtype == Dtype::uint8 && packed.sizes == sizes && packed.stride(0) == 1,
          "the prepared rows of shape ", packed.sizes, " are not those of an x2 of shape ", x2.sizes);
  problem.packed_y = packed.data;
}

}  // namespace cdist::ops
