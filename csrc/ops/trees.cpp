#include "ops/trees.h"

#include <utility>

#include "core/switches.h"
#include "core/workspace.h"
#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/search_operands.h"

namespace cdist::ops {
namespace {

void check_offset_values(const Clouds& clouds, const char* name) {
  const int64_t* const offsets = clouds.offsets;
  require(offsets[0] == 0, name, " must start at 0, but starts at ", offsets[0]);
  for (int64_t n = 0; n < clouds.count; ++n) {
    require(offsets[n] <= offsets[n + 1], name, " must not fall, but goes from ", offsets[n], " to ", offsets[n + 1],
            " at position ", n + 1);
  }
  require(offsets[clouds.count] == clouds.rows, name, " must end at the number of rows, ", clouds.rows,
          ", but ends at ", offsets[clouds.count]);
}

int64_t matrices_of(const TensorView& points) { return count_of({points.sizes.begin(), points.sizes.end() - 2}); }

bool repeats_matrices(const TensorView& points) {
  for (size_t d = 2; d < points.rank(); ++d) {
    if (points.size(d) > 1 && points.stride(d) == 0) return true;
  }
  return false;
}

// Where the arrays of a tree are in its storage.
class TreeLayout : public WorkspaceLayout {
 public:
  TreeLayout(const Tree& tree, Dtype real, bool has_boxes) : has_boxes_(has_boxes) {
    const int64_t row_bytes = tree.features * size_of(real), nodes = has_boxes ? tree.stored_nodes() : 0;
    points_ = take(tree.clouds.rows * row_bytes);
    rows_ = take(tree.clouds.rows * sizeof(uint32_t));
    boxes_ = take(nodes * 2 * row_bytes);
    ties_ = take(nodes * sizeof(NodeTies));
  }

  void place(Tree& tree, void* storage) const {
    tree.points = {points_.in<char>(storage), tree.features};
    tree.rows = rows_.in<uint32_t>(storage);
    if (!has_boxes_) return;
    tree.boxes = boxes_.in<char>(storage);
    tree.ties = ties_.in<NodeTies>(storage);
  }

 private:
  bool has_boxes_;
  Slot points_, rows_, boxes_, ties_;
};

// Turns an unsorted tree into a sorted one, and returns its storage.
Array sort_into(const Context& context, Tree& tree, Dtype real, bool has_boxes) {
  const TreeLayout layout(tree, real, has_boxes);
  Array storage = context.allocator.workspace(layout.bytes);
  const Points source = tree.points;
  layout.place(tree, storage.data);
  context.backend.build_tree({tree, real, source}, context.limits);
  return storage;
}

void restore(Tree& tree, Dtype real, const TensorView& prepared) {
  const TreeLayout layout(tree, real, true);
  require(prepared.dtype == Dtype::uint8 && prepared.sizes == Sizes{layout.bytes} && prepared.stride(0) == 1,
          "the tree of these rows has ", layout.bytes, " bytes, but the given one has shape ", prepared.sizes);
  layout.place(tree, prepared.data);
}

}  // namespace

CloudPair::CloudPair(const Context& context, const Operands& operands, const TensorView* ptr1, const TensorView* ptr2) {
  const auto one_cloud = [](int64_t rows) { return Clouds{1, rows, nullptr, rows}; };
  x = {one_cloud(operands.x1.size(1)), operands.points1()};
  y = {one_cloud(operands.x2.size(1)), operands.points2()};
  if (!ptr1 && !ptr2) return;
  check_offsets(ptr1, ptr2, operands.x1, operands.x2);
  const bool is_one_view = ptr1->data == ptr2->data && ptr1->dtype == ptr2->dtype && ptr1->strides == ptr2->strides;
  storage_[0] = contiguous(context, *ptr1, ptr1->sizes, Dtype::int64);
  if (!is_one_view) storage_[1] = contiguous(context, *ptr2, ptr2->sizes, Dtype::int64);
  x.clouds.count = y.clouds.count = ptr1->size(0) - 1;
  x.clouds.offsets = static_cast<const int64_t*>(storage_[0].data);
  y.clouds.offsets = static_cast<const int64_t*>(storage_[!is_one_view].data);
  if (!context.backend.is_host()) return;
  check_offset_values(x.clouds, "ptr1");
  check_offset_values(y.clouds, "ptr2");
}

CloudPair::CloudPair(const Context& context, const Operands& operands, const SearchShape& shape) {
  const auto rows_of = [&](const TensorView& side, Points points, Array& storage) {
    if (matrices_of(side) == 1) return points;
    storage = contiguous(context, side, side.sizes, side.dtype);
    points.data = storage.data;
    points.row_stride = shape.features;
    return points;
  };
  x = {{shape.batches, shape.batches * shape.rows, nullptr, shape.rows, operands.segments1},
       rows_of(operands.x1, operands.points1(), storage_[0])};
  y = {{shape.batches, shape.batches * shape.cols, nullptr, shape.cols, operands.segments2},
       operands.are_same() ? x.points : rows_of(operands.x2, operands.points2(), storage_[1])};
}

bool CloudPair::are_same() const {
  return x.points.data == y.points.data && x.points.dtype == y.points.dtype &&
         x.points.row_stride == y.points.row_stride && x.clouds.rows == y.clouds.rows &&
         x.clouds.offsets == y.clouds.offsets && x.clouds.padding.lengths == y.clouds.padding.lengths;
}

std::optional<SearchShape> shape_as_clouds(const Operands& operands, MetricSpec metric, int64_t k,
                                           bool keeps_matrices) {
  const TensorView &x1 = operands.x1, &x2 = operands.x2;
  if (x1.is_empty() || x2.is_empty() || repeats_matrices(x1) || repeats_matrices(x2)) return std::nullopt;
  SearchShape shape{metric,     x1.dtype, matrices_of(x1),     x1.size(1), x2.size(1),
                    x1.size(0), k,        operands.are_same(), true};
  bool batches_match = true;
  for (size_t d = 2; d < max(x1.rank(), x2.rank()); ++d) batches_match &= x1.size(d) == x2.size(d);
  if (batches_match) return shape;
  // All matrices of x1 can be one cloud if they share x2, unless a row's place in its matrix matters.
  if (matrices_of(x2) > 1 || keeps_matrices || !operands.segments1.is_dense() || !operands.segments2.is_dense())
    return std::nullopt;
  shape.rows *= std::exchange(shape.batches, 1);
  return shape;
}

SearchShape shape_of(const CloudPair& sides, MetricInType metric, int64_t features, int64_t k) {
  return {metric.metric,    metric.real, 1, sides.x.clouds.rows, sides.y.clouds.rows, features, k,
          sides.are_same(), false};
}

bool uses_tree(const SearchShape& shape, bool is_preferred) {
  return shape.allows_tree() && switches.tree.value_or(is_preferred);
}

TreePair::TreePair(const Context& context, const CloudPair& sides, const SearchShape& shape, bool sorts,
                   bool searches_x, const TensorView* prepared)
    : x{sides.x.clouds, shape.features, context.backend.leaf_bits(), sides.x.points},
      y{sides.y.clouds, shape.features, context.backend.leaf_bits(), sides.y.points} {
  if (!sorts) return;
  if (prepared) {
    restore(y, shape.real, *prepared);
  } else {
    storage_[1] = sort_into(context, y, shape.real, true);
  }
  if (sides.are_same()) {
    x = y;
  } else {
    storage_[0] = sort_into(context, x, shape.real, searches_x);
  }
}

Array prepare_tree(const Context& context, const TensorView& x2, const TensorView* ptr2, MetricSpec metric,
                   const TensorView* scalings2) {
  constexpr int64_t kTypicalK = 16;
  if (ptr2) check_offsets(ptr2, ptr2, x2, x2);
  const SearchShape shape{metric, computing_type(x2.dtype), 1, x2.size(1), x2.size(1), x2.size(0), kTypicalK, true,
                          !ptr2};
  if (!uses_tree(context, shape)) return context.allocator.allocate({0}, Dtype::uint8);
  const SearchOperands operands(context, x2, x2, Keeps::both, {scalings2 != nullptr, false, scalings2});
  const CloudPair sides(context, operands, ptr2, ptr2);
  Tree tree{sides.y.clouds, shape.features, context.backend.leaf_bits(), sides.y.points};
  return sort_into(context, tree, shape.real, true);
}

}  // namespace cdist::ops
