// Prepares both sides of a search that walks a tree.
#pragma once

#include <optional>

#include "ops/context.h"
#include "ops/describe.h"

namespace cdist::ops {

struct CloudRows {
  Clouds clouds;
  Points points;
};

// The rows of both sides, each as one 2-D array of clouds.
class CloudPair {
 public:
  // From 2-D operands. Without offsets, each is one cloud.
  CloudPair(const Context& context, const Operands& operands, const TensorView* ptr1, const TensorView* ptr2);
  // From operands for which shape_as_clouds gave this shape.
  CloudPair(const Context& context, const Operands& operands, const SearchShape& shape);

  CloudRows x, y;

  bool are_same() const;

 private:
  Array storage_[2];
};

// The shape of a dense or padded search, unless a side would have to be repeated to make it a batch of clouds.
// With `keeps_matrices`, the matrices of x1 are not joined into one cloud.
std::optional<SearchShape> shape_as_clouds(const Operands& operands, MetricSpec metric, int64_t k, bool keeps_matrices);

SearchShape shape_of(const CloudPair& sides, MetricInType metric, int64_t features, int64_t k);

// `is_preferred` is what the backend says.
bool uses_tree(const SearchShape& shape, bool is_preferred);

inline bool uses_tree(const Context& context, const SearchShape& shape) {
  return shape.allows_tree() && uses_tree(shape, context.backend.prefers_tree(shape));
}

// Both sides, sorted or not. If they are the same points, they share one tree.
class TreePair {
 public:
  // x gets boxes only if it is searched too. `prepared` may hold the bytes of y's tree.
  TreePair(const Context& context, const CloudPair& sides, const SearchShape& shape, bool sorts, bool searches_x,
           const TensorView* prepared = nullptr);

  Tree x, y;

 private:
  Array storage_[2];
};

// The bytes of a tree over a 2-D x2. There are none if searches with many queries need no tree.
Array prepare_tree(const Context& context, const TensorView& x2, const TensorView* ptr2, MetricSpec metric,
                   const TensorView* scalings2);

}  // namespace cdist::ops
