// Copies tensors that are not in the type or the layout that the kernels read.
#pragma once

#include <optional>

#include "ops/context.h"
#include "ops/describe.h"

namespace cdist::ops {

// The part of a tensor that it does not merely repeat.
TensorView distinct_part(TensorView tensor);

// The layout of the copy that points need, if they need one: the computing type, with adjacent features. The copy does
// not repeat what the points only repeat by a stride of 0.
std::optional<TensorView> kernel_layout(const TensorView& points);

// Whether a search of x2 reads it in its half type. Narrow rows are copied, as a tree would copy them anyway, and so
// are rows that are also the queries.
bool is_searched_in_place(const Operands& operands, int64_t max_half_features);

// Both sides, ready for the kernels. One view is copied once, so that they still see that the result is symmetric.
struct ConvertedOperands : Operands {
  Array storage;

  ConvertedOperands(const Context& context, const TensorView& x1, const TensorView& x2, bool keeps_x2 = false);
};

// A contiguous tensor of this type and these sizes, to which the source broadcasts. It is a copy only if it must be.
Array contiguous(const Context& context, const TensorView& source, const Sizes& sizes, Dtype dtype);

// Fills a contiguous tensor from a source that broadcasts to it.
Copy describe_copy(const TensorView& destination, const TensorView& source);

void run_copy(const Context& context, const Copy& copy);

}  // namespace cdist::ops
