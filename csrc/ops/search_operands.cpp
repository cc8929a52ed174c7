#include "ops/search_operands.h"

#include "ops/checks.h"
#include "ops/forms.h"

namespace cdist::ops {

Sizes searched_pairs(const TensorView& x1, const TensorView& x2) {
  if (x1.dtype != Dtype::float32 || !is_half(x2.dtype)) return pair_sizes(x1, x2);
  return pair_sizes(x1, {x2.data, x1.dtype, x2.sizes, x2.strides});
}

SearchOperands::SearchOperands(const Context& context, const TensorView& given1, const TensorView& given2, Keeps keeps,
                               const Normalizing& normalizing2)
    : ConvertedOperands(context, given1, given2, keeps) {
  normalize(context, normalizing2);
}

void SearchOperands::normalize(const Context& context, const Normalizing& normalizing2) {
  if (!normalizing2.is_needed) return;
  if (!is_half(x2.dtype)) {
    x2 = normalized_ = unit_rows(context, x2, normalizing2.centres).rows;
    return;
  }
  scalings2 =
      normalizing2.scalings ? normalizing2.scalings : &(normalized_ = row_scalings(context, x2, normalizing2.centres));
  const Sizes sizes = scaling_sizes(x2);
  require(scalings2->dtype == Dtype::float32 && scalings2->sizes == sizes &&
              scalings2->strides == contiguous_strides(sizes) &&
              reinterpret_cast<uintptr_t>(scalings2->data) % alignof(RowScaling) == 0,
          "the scalings of shape ", scalings2->sizes, " are not those of an x2 of shape ", x2.sizes);
}

Array prepare_scalings(const Context& context, const TensorView& x2, bool centres) {
  pair_sizes(x2, x2);
  require(is_half(x2.dtype), "only rows of a half type have scalings, but these are ", x2.dtype_name);
  return row_scalings(context, x2, centres);
}

}  // namespace cdist::ops
