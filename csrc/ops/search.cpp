// The forward of knn and nearest_both.
#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/forms.h"
#include "ops/ops.h"
#include "ops/packed_rows.h"
#include "ops/search_operands.h"
#include "ops/trees.h"

namespace cdist::ops {
namespace {

// The inputs of a search, checked and ready for the kernels.
class Searcher {
 public:
  Searcher(const Context& context, const SearchInputs& inputs, bool searches_x1)
      : context_(context),
        options_{checked_metric(inputs.p, inputs.squared, inputs.form), true, false},
        pairs_(searches_x1 ? pair_sizes(inputs.x1, inputs.x2) : searched_pairs(inputs.x1, inputs.x2)),
        operands_(context, inputs.x1, inputs.x2, searches_x1 ? Keeps::neither : Keeps::x2, {}),
        normalizing2_(inputs.normalizing2),
        prepared2_(inputs.prepared2) {
    check_unit_rows(options_.metric, inputs.x1, inputs.normalizing2.is_needed);
    if (inputs.labels1 || inputs.labels2) {
      require<std::invalid_argument>(inputs.labels1 && inputs.labels2, "labels1 and labels2 come together, but ",
                                     inputs.labels1 ? "labels2" : "labels1", " is None");
      labels_[0] = labels_for_batch(*inputs.labels1, 1, label_storage_[0]);
      labels_[1] = labels_for_batch(*inputs.labels2, 2, label_storage_[1]);
    }
    operands_.segments1.lengths = lengths_for_batch(inputs.lengths1, "lengths1", lengths_[0]);
    operands_.segments2.lengths = lengths_for_batch(inputs.lengths2, "lengths2", lengths_[1]);
    // Trees are built from normalised rows, and only a search over all pairs of one matrix can take on that work.
    const TensorView& x2 = operands_.x2;
    defers_normalizing_ = normalizing2_.is_needed && !normalizing2_.scalings && !prepared2_ && !inputs.ptr2 &&
                          operands_.x1.dtype == Dtype::float32 && x2.size(0) > kMaxTreeFeatures && !x2.is_empty();
    if (!defers_normalizing_) operands_.normalize(context, normalizing2_);
    if (!inputs.ptr1 && !inputs.ptr2) return;
    require<std::invalid_argument>(!inputs.lengths1 && !inputs.lengths2,
                                   "a batch has either lengths or offsets, but this one has both");
    ragged_.emplace(context, operands_, inputs.ptr1, inputs.ptr2);
  }

  Neighbours nearest(int64_t k, bool exclude_self) {
    Sizes sizes = pairs_;
    sizes.back() = k;
    Neighbours found = allocate(sizes);
    if (found.indices.is_empty()) return found;
    if (defers_normalizing_) {
      normalize_and_search(found, k, exclude_self);
    } else if (const std::optional<TreePair> trees = trees_for(k, exclude_self, false)) {
      traverse(trees->x, trees->y, found, k, exclude_self);
    } else {
      search_all_pairs(operands_, found, k, exclude_self);
    }
    finish(found);
    return found;
  }

  // These have no dimension for the slots.
  std::array<Neighbours, 2> nearest_both() const {
    Sizes sizes(pairs_.begin(), pairs_.end() - 1);
    Neighbours of_x1 = allocate(sizes);
    sizes.back() = pairs_.back();
    Neighbours of_x2 = allocate(sizes);
    if (const std::optional<TreePair> trees = trees_for(1, false, true)) {
      traverse(trees->x, trees->y, of_x1, 1, false);
      traverse(trees->y, trees->x, of_x2, 1, false);
    } else {
      search_all_pairs(operands_, of_x1, 1, false);
      search_all_pairs(operands_.swapped(), of_x2, 1, false);
    }
    finish(of_x1);
    finish(of_x2);
    return {std::move(of_x1), std::move(of_x2)};
  }

 private:
  const int64_t* lengths_for_batch(const TensorView* lengths, const char* name, Array& storage) const {
    if (!lengths) return nullptr;
    check_lengths(*lengths, pairs_, name);
    storage = contiguous(context_, *lengths, {pairs_.begin(), pairs_.end() - 2}, Dtype::int64);
    return static_cast<const int64_t*>(storage.data);
  }

  // Labels that all matrices share are not repeated.
  Labels labels_for_batch(const TensorView& labels, int side, Array& storage) const {
    check_labels(labels, pairs_, side);
    Sizes sizes(pairs_.begin(), pairs_.end() - 1);
    sizes.back() = labels.size(0);
    const bool is_shared = count_of(labels.sizes) == labels.size(0);
    storage = contiguous(context_, labels, is_shared ? Sizes{labels.size(0)} : sizes, Dtype::int64);
    return {static_cast<const int64_t*>(storage.data), is_shared ? 0 : labels.size(0)};
  }

  void finish(const Neighbours& found) const {
    finish_found(context_, found.distances, options_.metric, operands_.x1.size(0));
  }

  Neighbours allocate(const Sizes& sizes) const {
    return {context_.allocator.allocate(sizes, operands_.x1.dtype), context_.allocator.allocate(sizes, Dtype::int64)};
  }

  // None if the search over all pairs is to be used. That cannot take a ragged batch, which gets unsorted trees
  // instead.
  std::optional<TreePair> trees_for(int64_t k, bool exclude_self, bool searches_x) const {
    if (ragged_) {
      const SearchShape shape = shape_of(*ragged_, {options_.metric, operands_.x1.dtype}, operands_.x1.size(0), k);
      return TreePair(context_, *ragged_, shape, sorts(shape), searches_x, prepared2_);
    }
    const std::optional<SearchShape> shape =
        shape_as_clouds(operands_, options_.metric, k, exclude_self || searches_x || labels_[0].data);
    if (!shape || !sorts(*shape)) return std::nullopt;
    return TreePair(context_, CloudPair(context_, operands_, *shape), *shape, true, searches_x, prepared2_);
  }

  bool sorts(const SearchShape& shape) const { return prepared2_ ? shape.allows_tree() : uses_tree(context_, shape); }

  void traverse(const Tree& x, const Tree& y, const Neighbours& found, int64_t k, bool exclude_self) const {
    context_.backend.traverse({options_.metric,
                               operands_.x1.dtype,
                               x,
                               y,
                               exclude_self,
                               Collect::lists,
                               k,
                               found.distances.data,
                               static_cast<int64_t*>(found.indices.data),
                               {},
                               labels_[0],
                               labels_[1]},
                              context_.limits);
  }

  Search describe_search(const Operands& operands, const Neighbours& found, int64_t k, bool exclude_self) const {
    Search search{describe(operands, nullptr, nullptr, options_), k,          exclude_self, found.distances.data,
                  static_cast<int64_t*>(found.indices.data),      labels_[0], labels_[1]};
    // Merging the batch into the rows would lose each row's own number.
    if (!exclude_self && !labels_[0].data) search.problem = simplified(search.problem);
    return search;
  }

  void normalize_and_search(const Neighbours& found, int64_t k, bool exclude_self) {
    Search search = describe_search(operands_, found, k, exclude_self);
    Problem& problem = search.problem;
    problem.normalizes_y = true;
    problem.centres_y = normalizing2_.centres;
    if (problem.batch.count > 1 || !problem.is_dense() ||
        !context_.backend.fuses_normalizing(search, context_.limits)) {
      operands_.normalize(context_, normalizing2_);
      return search_all_pairs(operands_, found, k, exclude_self);
    }
    const Array scalings = context_.allocator.allocate({problem.cols, kScalingFloats}, Dtype::float32);
    problem.y.scalings = static_cast<const RowScaling*>(scalings.data);
    context_.backend.search(search, context_.limits);
  }

  void search_all_pairs(const Operands& operands, const Neighbours& found, int64_t k, bool exclude_self) const {
    if (found.indices.is_empty()) return;
    Search search = describe_search(operands, found, k, exclude_self);
    if (prepared2_ && operands.x2.size(0) > kMaxTreeFeatures)
      attach_packed_rows(context_, search.problem, operands.x2, *prepared2_, PackedFor::search);
    context_.backend.search(search, context_.limits);
  }

  const Context& context_;
  const Options options_;
  const Sizes pairs_;
  SearchOperands operands_;
  const Normalizing normalizing2_;
  bool defers_normalizing_;
  const TensorView* const prepared2_;
  Array lengths_[2], label_storage_[2];
  Labels labels_[2];
  std::optional<CloudPair> ragged_;
};

}  // namespace

Neighbours knn(const Context& context, const SearchInputs& inputs, int64_t k, bool exclude_self) {
  require<std::invalid_argument>(k >= 0, "k must not be negative, but is ", k);
  return Searcher(context, inputs, false).nearest(k, exclude_self);
}

std::array<Neighbours, 2> nearest_both(const Context& context, const SearchInputs& inputs) {
  return Searcher(context, inputs, true).nearest_both();
}

Array prepare_search(const Context& context, const TensorView& x2, const TensorView* ptr2, double p, bool squared,
                     int64_t form, const TensorView* scalings2) {
  require(pair_sizes(x2, x2).size() == 2, "only 2-D rows can be prepared, but these have shape ", x2.sizes);
  const MetricSpec metric = checked_metric(p, squared, form);
  if (ptr2 || x2.size(0) <= kMaxTreeFeatures) return prepare_tree(context, x2, ptr2, metric, scalings2);
  return pack_rows(context, x2, metric, PackedFor::search);
}

Array rounded(const Context& context, const TensorView& distances, Dtype dtype) {
  require(distances.dtype == Dtype::float32, "the distances must be float32, but are ", distances.dtype_name);
  require(dtype == Dtype::float16 || dtype == Dtype::bfloat16, "distances can only be rounded to a half type");
  Array result = context.allocator.allocate(distances.sizes, dtype);
  if (!result.is_empty()) run_copy(context, describe_copy(result, distances));
  return result;
}

}  // namespace cdist::ops
