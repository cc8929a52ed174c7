// Copies tensors that are not in the type or the layout that the kernels read.
#pragma once

#include <array>
#include <optional>

#include "ops/context.h"
#include "ops/describe.h"

namespace cdist::ops {

// The part of a tensor that it does not merely repeat.
TensorView distinct_part(TensorView tensor);

// The layout of the copy that points need to be of this type and have adjacent features, if they need one. The copy
// does not repeat what the points only repeat by a stride of 0.
std::optional<TensorView> kernel_layout(const TensorView& points, Dtype dtype);

// The sides that keep their own type, even a half type. The others get the computing type.
enum class Keeps { neither, x2, both };

// The types in which the kernels get the two sides. If x2 is also x1, it shares the copy of x1.
std::array<Dtype, 2> kernel_types(const Operands& operands, Keeps keeps);

// Both sides, ready for the kernels. One view is copied once, so that they still see that the result is symmetric.
struct ConvertedOperands : Operands {
  Array storage;

  ConvertedOperands(const Context& context, const TensorView& x1, const TensorView& x2, Keeps keeps = Keeps::neither);
};

// A contiguous tensor of this type and these sizes, to which the source broadcasts. It is a copy only if it must be.
Array contiguous(const Context& context, const TensorView& source, const Sizes& sizes, Dtype dtype);

// Fills a contiguous tensor from a source that broadcasts to it.
Copy describe_copy(const TensorView& destination, const TensorView& source);

void run_copy(const Context& context, const Copy& copy);

}  // namespace cdist::ops
