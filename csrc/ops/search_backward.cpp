// The backward of every search: for each side, a sum over the edges that touch its rows.
#include "metrics/metrics.h"
#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/forms.h"
#include "ops/search_operands.h"

namespace cdist::ops {
namespace {

// One side's lists, checked and ready for the kernels.
struct CheckedLists : ListViews {
  Array storage[2];

  // `sizes` are (..., rows).
  CheckedLists(const Context& context, const FoundLists& found, Sizes sizes, const MetricInType& metric,
               bool has_cosine_terms) {
    require(found.indices, "a gradient of distances needs their indices");
    const bool has_slots = found.indices->rank() > sizes.size();
    if (has_slots) sizes.push_back(found.indices->size(0));
    require(found.indices->sizes == sizes, "the indices must have shape ", sizes, ", but have ", found.indices->sizes);
    require(found.indices->dtype == Dtype::int64, "the indices must be int64, but are ", found.indices->dtype_name);
    const auto checked = [&](const TensorView& values, const char* name) {
      check_pair_values(values, sizes, metric.real, name);
      require(values.dtype == metric.real, name, " must not be ", values.dtype_name);
      return values;
    };
    grad_output = checked(*found.grad_output, "the gradient of the distances");
    indices = storage[0] = contiguous(context, *found.indices, sizes, Dtype::int64);
    distances.data = nullptr;
    if (has_cosine_terms || gradient_reads_distances(metric)) {
      require(found.distances, "the gradient for p=", metric.metric.p, " needs the distances");
      distances = storage[1] = contiguous(context, checked(*found.distances, "the distances"), sizes, metric.real);
    }
    if (has_slots) return;
    for (TensorView* view : {&grad_output, &indices}) {
      view->sizes.push_back(1);
      view->strides.push_back(1);
    }
  }
};

// A chunk takes all edges of as many matrices as the backend can sort. If one matrix has more, its edges go in turns,
// and the sums are carried from one to the next for as many rows as a quarter of the workspace holds.
void sum_edges(const Context& outer, EdgeVjp& vjp) {
  const int64_t carry_bytes = outer.limits.workspace_bytes / 4, entry_bytes = 2 * size_of(vjp.real);
  const Context context = outer.without(carry_bytes);
  const EdgeCapacity capacity = context.backend.edge_capacity(vjp, context.limits);
  vjp.sorts_outgoing = capacity.sorts_outgoing;
  const int64_t edges = vjp.sorted_edges();

  const int64_t matrices = edges > 0 ? max<int64_t>(capacity.edges / edges, 1) : vjp.matrices;
  int64_t rows = min(vjp.rows, kMaxChunkRows), features = min(vjp.features, capacity.features);
  Array carry{};
  if (edges > capacity.edges) {
    features = min(features, carry_bytes / entry_bytes);
    rows = min(rows, carry_bytes / entry_bytes / features);
    carry = context.allocator.workspace(rows * features * entry_bytes);
  }

  const Block region{{0, vjp.matrices}, {0, vjp.rows}, {0, vjp.features}, {0, max<int64_t>(edges, 1)}};
  for_each_block(region, {matrices, rows, features, capacity.edges}, [&](const Block& box) {
    const EdgeChunk chunk{box[0].begin, box[0].size(),     box[1].begin,       box[1].size(),
                          box[2].begin, box[2].size(),     box[3].begin,       min(box[3].size(), edges),
                          carry.data,   box[3].begin == 0, box[3].end >= edges};
    context.backend.edge_backward(vjp, chunk, context.limits);
  });
}

// EdgeVjp finds the scalings of several matrices only if they are contiguous.
Array with_rows_in_order(const Context& context, const TensorView& x2, const Normalizing& normalizing2) {
  const TensorView distinct = distinct_part(x2);
  if (!normalizing2.is_needed || count_of({distinct.sizes.begin(), distinct.sizes.end() - 2}) <= 1) return {x2};
  Sizes sizes = scaling_sizes(x2);
  sizes.back() = x2.size(0);
  Array copy = contiguous(context, distinct, sizes, x2.dtype);
  for (size_t d = 0; d + 2 < sizes.size(); ++d) copy.strides[d] *= sizes[d] == x2.sizes[d];
  copy.sizes = x2.sizes;
  return copy;
}

// The inputs, which the kernels read in their own types, and their gradients.
class EdgeSides {
 public:
  EdgeSides(const Context& context, const TensorView& x1, const TensorView& x2, Needs needs,
            const Normalizing& normalizing2)
      : gradients{allocate_gradient(context, x1, needs[0]), allocate_gradient(context, needs[1] ? x2 : x1, needs[1])},
        x2_(with_rows_in_order(context, x2, normalizing2)),
        operands_(context, x1, x2_, Keeps::both, normalizing2) {}

  // The given side comes first.
  Operands operands(int side) const { return side ? operands_.swapped() : Operands(operands_); }

  Gradients gradients;

 private:
  const Array x2_;
  const SearchOperands operands_;
};

MetricInType metric_of(const TensorView& x1, const TensorView& x2, double p, bool squared,
                       const Normalizing& normalizing2) {
  require(!normalizing2.is_needed || is_half(x2.dtype), "x2 must be of a half type, but is ", x2.dtype_name);
  return {checked_metric(p, squared), computing_type(x1.dtype)};
}

}  // namespace

Gradients search_backward(const Context& context, const TensorView& x1, const TensorView& x2,
                          const std::array<FoundLists, 2>& found, double p, bool squared, Needs needs,
                          const Normalizing& normalizing2) {
  const MetricInType metric = metric_of(x1, x2, p, squared, normalizing2);
  Sizes sizes = searched_pairs(x1, x2);
  sizes.pop_back();
  std::optional<CheckedLists> lists[2];
  for (int side = 0; side < 2; ++side) {
    sizes.back() = (side ? x2 : x1).size(1);
    if (found[side].grad_output)
      lists[side].emplace(context, found[side], sizes, metric, normalizing2.is_needed && needs[1]);
  }

  EdgeSides sides(context, x1, x2, needs, normalizing2);
  const auto lists_of = [&](int side) { return lists[side] ? &*lists[side] : nullptr; };
  for (int side = 0; side < 2; ++side) {
    if (sides.gradients[side].is_empty()) continue;
    EdgeVjp vjp =
        describe_edges(sides.operands(side), lists_of(side), lists_of(1 - side), metric.metric, sides.gradients[side]);
    sum_edges(context, vjp);
  }
  return std::move(sides.gradients);
}

Gradients pairs_backward(const Context& context, const TensorView& x1, const TensorView& x2, const FoundLists& pairs,
                         double p, bool squared, Needs needs, const Normalizing& normalizing2) {
  const MetricInType metric = metric_of(x1, x2, p, squared, normalizing2);
  const TensorView& given = *pairs.indices;
  require(searched_pairs(x1, x2).size() == 2, "pairs need 2-D inputs, but they have shapes ", x1.sizes, " and ",
          x2.sizes);
  require(given.rank() == 2 && given.size(1) == 2 && given.dtype == Dtype::int64,
          "edge_index must be int64 of shape (2, E), but is ", given.dtype_name, " of shape ", given.sizes);
  const Sizes count{given.size(0)};
  const Array edge_index = contiguous(context, given, given.sizes, Dtype::int64);
  const auto rows_of = [&](int side) { return static_cast<int64_t*>(edge_index.data) + side * count[0]; };

  EdgeSides sides(context, x1, x2, needs, normalizing2);
  for (int side = 0; side < 2; ++side) {
    if (sides.gradients[side].is_empty()) continue;
    const TensorView own_rows{rows_of(side), Dtype::int64, count, {1}};
    const CheckedLists lists(context, {pairs.grad_output, pairs.distances, &own_rows}, count, metric,
                             normalizing2.is_needed && side == 1);
    EdgeVjp vjp = describe_edges(sides.operands(side), nullptr, &lists, metric.metric, sides.gradients[side]);
    vjp.incoming.owners = rows_of(1 - side);
    vjp.incoming.is_sorted = side == 0;
    sum_edges(context, vjp);
  }
  return std::move(sides.gradients);
}

}  // namespace cdist::ops
