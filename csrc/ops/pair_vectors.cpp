// The vectors of the pairs of a radius search in a periodic cell, which its derivatives are made of.
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/ops.h"
#include "ops/trees.h"

namespace cdist::ops {

Array pair_vectors(const Context& context, const TensorView& x1, const TensorView& x2, const TensorView& cell,
                   const TensorView* ptr1, const TensorView& rows, const TensorView& cols, const TensorView& shifts) {
  require(pair_sizes(x1, x2).size() == 2, "pairs need 2-D inputs, but they have shapes ", x1.sizes, " and ", x2.sizes);
  const int64_t features = x1.size(0), count = rows.size(0);
  const auto checked = [&](const TensorView& tensor, const Sizes& sizes, const char* name) {
    require(tensor.dtype == Dtype::int64 && tensor.sizes == sizes, name, " must be int64 of shape ", sizes,
            ", but are ", tensor.dtype_name, " of shape ", tensor.sizes);
    return contiguous(context, tensor, sizes, Dtype::int64);
  };
  const Array of_pairs[] = {checked(rows, {count}, "the rows"), checked(cols, {count}, "the columns"),
                            checked(shifts, {count, features}, "the shifts")};
  const ConvertedOperands operands(context, x1, x2);
  const CloudPair side(context, {operands.x1, operands.x1}, ptr1, ptr1);
  const Clouds& clouds = side.x.clouds;
  check_cell_shape(cell, features, clouds.count);
  const Array cells = contiguous(context, cell, {clouds.count, features, features}, Dtype::float64);

  Array vectors = context.allocator.allocate({count, features}, operands.x1.dtype);
  if (count == 0) return vectors;
  const auto integers = [&](int n) { return static_cast<const int64_t*>(of_pairs[n].data); };
  context.backend.subtract({side.x.points,
                            {operands.x2.data, operands.x2.stride(1)},
                            clouds,
                            vectors.dtype,
                            x2.size(1),
                            features,
                            count,
                            integers(0),
                            integers(1),
                            integers(2),
                            static_cast<const double*>(cells.data),
                            vectors.data},
                           context.limits);
  return vectors;
}

}  // namespace cdist::ops
