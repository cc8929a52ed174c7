// Whole operations. Each checks its arguments, converts them, allocates its results and runs all of its stages.
// Optional tensors are null if they are absent.
#pragma once

#include <array>
#include <optional>

#include "ops/context.h"

namespace cdist::ops {

// With `widens`, half types give float32.
Array cdist(const Context& context, const TensorView& x1, const TensorView& x2, double p, bool allow_mm, bool squared,
            bool widens);

Array pdist(const Context& context, const TensorView& x, double p);

// cdist, or pdist without x2, in any form but the inner product. The result has this type.
Array pairwise(const Context& context, const TensorView& x1, const TensorView* x2, double p, bool allow_mm,
               bool squared, int64_t form, Dtype dtype, const TensorView* prepared2);

// The `prepared2` of pairwise, which is empty if it would not help.
Array prepare_distances(const Context& context, const TensorView& x2, double p);

// Both are in the computing type. See Normalization.
struct UnitRows {
  Array rows, inverse_norms;
};

UnitRows unit_rows(const Context& context, const TensorView& x, bool centres);

// Of x1 and x2. One that is not needed is empty.
using Gradients = std::array<Array, 2>;
using Needs = std::array<bool, 2>;

// Without x2 this is the backward of pdist. Without the distances, they are computed again if they are needed.
// `are_added` says that x1 and x2 are one variable, so that only the sum of the two gradients has to be right.
Gradients cdist_backward(const Context& context, const TensorView& grad_output, const TensorView& x1,
                         const TensorView* x2, const TensorView* distances, double p, bool allow_mm, bool squared,
                         Needs needs, bool are_added);

// The distances are in the computing type.
struct Neighbours {
  Array distances, indices;
};

// For a search by cosine whose x2 is not yet unit rows.
struct Normalizing {
  bool is_needed = false, centres = false;
  const TensorView* scalings = nullptr;  // from prepare_scalings
};

struct SearchInputs {
  const TensorView &x1, &x2;
  const TensorView *lengths1, *lengths2;
  double p;
  bool squared;
  int64_t form;
  const TensorView *ptr1 = nullptr, *ptr2 = nullptr, *labels1 = nullptr, *labels2 = nullptr;
  const TensorView* prepared2 = nullptr;  // from prepare_search
  Normalizing normalizing2{};
};

Neighbours knn(const Context& context, const SearchInputs& inputs, int64_t k, bool exclude_self);

std::array<Neighbours, 2> nearest_both(const Context& context, const SearchInputs& inputs);

// The bytes that searches of a 2-D x2 can reuse: a tree of narrow rows, or wide rows packed for the GEMM, or none.
Array prepare_search(const Context& context, const TensorView& x2, const TensorView* ptr2, double p, bool squared,
                     int64_t form, const TensorView* scalings2);

// A RowScaling for each row of an x2 of a half type.
Array prepare_scalings(const Context& context, const TensorView& x2, bool centres);

struct RadiusInputs {
  const TensorView &x1, &x2;
  const TensorView *ptr1, *ptr2, *cell, *pbc;
  int periodic_axes;  // bit a is clear if axis a is periodic in no cloud, whatever pbc says
  double r, p;
  bool exclude_self;
  std::optional<int64_t> k, capacity;
  bool squared;
  int64_t form;
  Dtype rounded;  // the type that the distances will be rounded to
  const TensorView* prepared2;
  Normalizing normalizing2;
};

// The distances are in the computing type. Without a cell, the shifts have no columns.
struct Pairs {
  Array edge_index, distances, offsets, shifts;
};

Pairs radius(const Context& context, const RadiusInputs& inputs);

// The (E, D) vectors of pairs of a radius search in a cell, in the computing type.
Array pair_vectors(const Context& context, const TensorView& x1, const TensorView& x2, const TensorView& cell,
                   const TensorView* ptr1, const TensorView& rows, const TensorView& cols, const TensorView& shifts);

// The distances of a search, in the half type of its points.
Array rounded(const Context& context, const TensorView& distances, Dtype dtype);

// What a search found for the rows of one side, as (..., rows, k) or (..., rows), and the gradient of its distances.
struct FoundLists {
  const TensorView *grad_output, *distances, *indices;
};

// If x2 is to be normalised, it must be of a half type, and its gradient needs the cosine distances.
Gradients search_backward(const Context& context, const TensorView& x1, const TensorView& x2,
                          const std::array<FoundLists, 2>& lists, double p, bool squared, Needs needs,
                          const Normalizing& normalizing2 = {});

// The backward of radius without a cell. The indices are its edge_index, whose rows rise.
Gradients pairs_backward(const Context& context, const TensorView& x1, const TensorView& x2, const FoundLists& pairs,
                         double p, bool squared, Needs needs, const Normalizing& normalizing2 = {});

inline Array allocate_gradient(const Context& context, const TensorView& input, bool is_needed) {
  return context.allocator.allocate(is_needed ? input.sizes : Sizes{0}, input.dtype);
}

}  // namespace cdist::ops
