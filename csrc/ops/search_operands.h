// Prepares the two sides of a search, or of its backward.
#pragma once

#include "ops/convert.h"
#include "ops/ops.h"

namespace cdist::ops {

// The sizes of pair_sizes, where the queries may be float32 and x2 of a half type.
Sizes searched_pairs(const TensorView& x1, const TensorView& x2);

// Both sides, ready for the kernels. If x2 is still to be normalised, it gets scalings, or else becomes unit rows.
class SearchOperands : public ConvertedOperands {
 public:
  SearchOperands(const Context& context, const TensorView& x1, const TensorView& x2, Keeps keeps,
                 const Normalizing& normalizing2);
  SearchOperands(const SearchOperands&) = delete;

  // For operands that were constructed without it.
  void normalize(const Context& context, const Normalizing& normalizing2);

 private:
  Array normalized_;
};

}  // namespace cdist::ops
