// The forward of radius. core/traversal.h describes its stages.
#include <cmath>
#include <utility>

#include "ops/checks.h"
#include "ops/forms.h"
#include "ops/ops.h"
#include "ops/search_operands.h"
#include "ops/trees.h"

namespace cdist::ops {
namespace {

// The largest distance in the computing type that is at most r once it is rounded to `dtype`.
double largest_distance_within(double r, Dtype dtype) {
  r = magnitude(r);  // -0 would sort as NaN does
  if (dtype == Dtype::float64 || std::isinf(r)) return r;
  const int fraction_bits = dtype == Dtype::float32 ? 23 : dtype == Dtype::float16 ? 10 : 7;
  const int max_exponent = dtype == Dtype::float16 ? 15 : 127;
  r = min(r, std::ldexp(2 - std::ldexp(1.0, -fraction_bits), max_exponent));
  const double unit = std::ldexp(1.0, max(std::ilogb(r), 1 - max_exponent) - fraction_bits);
  const int64_t units = int64_t(r / unit);
  if (dtype == Dtype::float32) return double(units) * unit;
  const float tie = float((double(units) + 0.5) * unit);
  return units % 2 == 0 ? tie : std::nextafter(tie, 0.0f);
}

// The largest value of the kernels whose final value is at most this one.
template <class T>
double largest_before_finishing(T limit, Form form, int64_t features) {
  if (form == Form::norm) return limit;
  if (limit >= (form == Form::cosine ? 2 : 1)) return RealTraits<double>::kInfinity;
  if (form == Form::cosine) return 2 * limit;
  double count = std::floor(double(limit) * double(features)) + 1;
  while (final_value(form, T(count), features) > limit) --count;
  return T(count);
}

void check_cell(const RadiusInputs& inputs, int64_t clouds) {
  const int64_t features = inputs.x1.size(0);
  require<std::invalid_argument>(inputs.p == 2, "a cell needs p=2, but p is ", inputs.p);
  require<std::invalid_argument>(!inputs.squared, "a cell needs the Euclidean distance, but squared is True");
  check_cell_shape(*inputs.cell, features, clouds);
  if (!inputs.pbc) return;
  require(inputs.pbc->dtype == Dtype::int64, "pbc must be int64, but is ", inputs.pbc->dtype_name);
  const Sizes axes{features}, each_axes{clouds, features};
  require(inputs.pbc->sizes == axes || inputs.pbc->sizes == each_axes, "pbc must have shape ", axes, " or ", each_axes,
          ", but has ", inputs.pbc->sizes);
}

class RadiusSearch {
 public:
  RadiusSearch(const Context& context, const RadiusInputs& inputs, MetricSpec metric)
      : context_(context),
        inputs_(inputs),
        operands_(context, inputs.x1, inputs.x2, inputs.cell ? Keeps::neither : Keeps::x2, inputs.normalizing2),
        sides_(context, operands_, inputs.ptr1, inputs.ptr2),
        features_(inputs.x1.size(0)),
        totals_(context.allocator.workspace(sizeof(PairTotals))) {
    job_.metric = metric;
    job_.real = operands_.x1.dtype;
    job_.exclude_self = inputs.exclude_self;
    PairList& pairs = job_.pairs;
    const double limit = largest_distance_within(inputs.r, inputs.rounded);
    pairs.radius = job_.real == Dtype::float64 ? largest_before_finishing(limit, metric.form, features_)
                                               : largest_before_finishing(float(limit), metric.form, features_);
    pairs.x = sides_.x.points;
    pairs.y = sides_.y.points;
    pairs.rows = sides_.x.clouds.rows;
    pairs.cols = sides_.y.clouds.rows;
    pairs.clouds = sides_.x.clouds.count;
    pairs.totals = static_cast<PairTotals*>(totals_.data);
    if (inputs.cell) wrap_into_cells();
  }

  Pairs run() {
    Pairs found;
    found.offsets = context_.allocator.allocate({job_.pairs.rows + 1}, Dtype::int64);
    offsets_ = found.offsets;
    const SearchShape shape = shape_of(sides_, {job_.metric, job_.real}, features_, 0);
    // A prepared tree does not hold the wrapped points.
    const TensorView* const prepared = inputs_.cell ? nullptr : inputs_.prepared2;
    const TreePair trees(context_, sides_, shape, prepared ? shape.allows_tree() : uses_tree(context_, shape), false,
                         prepared);
    job_.x = trees.x;
    job_.y = trees.y;
    // A cap of 0 is a search among no rows.
    if (inputs_.k == 0) job_.y.clouds.rows = job_.y.clouds.pitch = 0;

    const PairTotals totals = count_pairs();
    allocate_pairs(found, inputs_.capacity.value_or(totals.pairs));
    job_.collects = Collect::keys;
    if (job_.pairs.capacity > 0) traverse();
    join_splits();
    if (job_.pairs.capacity == 0) return found;
    context_.backend.write_pairs(job_, min(totals.longest_row, job_.pairs.capacity), context_.limits);
    finish_found(context_, found.distances, job_.metric, features_);
    return found;
  }

 private:
  void wrap_into_cells() {
    const int64_t clouds = job_.pairs.clouds;
    check_cell(inputs_, clouds);
    const Array cells = contiguous(context_, *inputs_.cell, {clouds, features_, features_}, Dtype::float64);
    const Array flags = inputs_.pbc ? contiguous(context_, *inputs_.pbc, {clouds, features_}, Dtype::int64) : Array{};
    lattices_ = context_.allocator.workspace(max<int64_t>(clouds, 1) * sizeof(Lattice));
    Lattice* const lattices = static_cast<Lattice*>(lattices_.data);
    job_.pairs.lattices = lattices;
    if (clouds == 0) return;
    context_.backend.set_up_lattices(
        {lattices, static_cast<const double*>(cells.data), static_cast<const int64_t*>(flags.data), clouds, features_,
         inputs_.periodic_axes, job_.pairs.radius},
        context_.limits);

    const auto wrapped = [&](const CloudRows& side, Array& storage) -> Points {
      storage = context_.allocator.allocate({side.clouds.rows, features_}, job_.real);
      if (!storage.is_empty())
        context_.backend.wrap({lattices, side.clouds, side.points, job_.real, features_, storage.data},
                              context_.limits);
      return {storage.data, features_};
    };
    const bool are_same = sides_.are_same();
    sides_.x.points = wrapped(sides_.x, wrapped_[0]);
    sides_.y.points = are_same ? sides_.x.points : wrapped(sides_.y, wrapped_[1]);
  }

  bool may_read_totals() const { return !inputs_.capacity || context_.backend.is_host(); }

  // If the totals cannot be read, this returns only a bound on the longest row.
  PairTotals count_pairs() {
    constexpr int64_t kLargeCap = 1024;
    const int64_t candidates = job_.y.clouds.rows * (inputs_.cell ? kMaxImages : 1);
    const int64_t cap = inputs_.k.value_or(candidates) < candidates ? *inputs_.k : 0;
    // A cap takes a heap for each query, which is wasted if no row reaches it.
    if (cap > kLargeCap && context_.backend.is_host()) {
      if (const PairTotals totals = count_up_to(0); totals.longest_row <= cap) return totals;
    }
    const PairTotals totals = count_up_to(cap);
    return may_read_totals() ? totals : PairTotals{0, cap > 0 ? cap : candidates, -1};
  }

  PairTotals count_up_to(int64_t cap) {
    job_.collects = Collect::counts;
    job_.k = cap;
    cutoffs_ = context_.allocator.workspace(cap > 0 ? job_.x.clouds.rows * sizeof(Neighbour<double>) : 0);
    job_.pairs.cutoffs = cutoffs_.data;
    split_columns();
    traverse();
    context_.backend.sum_counts(job_.pairs, context_.limits);
    PairTotals totals{0, 0, -1};
    if (may_read_totals()) context_.backend.copy_to_host(&totals, totals_.data, sizeof totals);
    if (totals.refused_cloud >= 0) refuse_cell(totals.refused_cloud);
    return totals;
  }

  void split_columns() {
    PairList& pairs = job_.pairs;
    const int64_t rows = job_.x.clouds.rows, room = context_.share_of_workspace(4) / int64_t(sizeof(int64_t));
    pairs.splits = max<int64_t>(min(context_.backend.column_splits(job_), room / (rows + 1)), 1);
    pairs.rows = rows * pairs.splits;
    if (pairs.splits > 1) split_offsets_ = context_.allocator.allocate({pairs.rows + 1}, Dtype::int64);
    pairs.offsets = static_cast<int64_t*>(pairs.splits > 1 ? split_offsets_.data : offsets_.data);
  }

  void join_splits() {
    PairList& pairs = job_.pairs;
    if (pairs.splits == 1) return;
    run_copy(context_, describe_copy(offsets_, {pairs.offsets, Dtype::int64, offsets_.sizes, {pairs.splits}}));
    pairs.offsets = static_cast<int64_t*>(offsets_.data);
    pairs.rows /= std::exchange(pairs.splits, 1);
  }

  void traverse() const {
    const int64_t split_bytes = job_.pairs.splits > 1 ? (job_.pairs.rows + 1) * sizeof(int64_t) : 0;
    if (job_.pairs.rows > 0) context_.backend.traverse(job_, context_.without(split_bytes).limits);
  }

  [[noreturn]] void refuse_cell(int64_t cloud) const {
    Lattice lattice;
    context_.backend.copy_to_host(&lattice, job_.pairs.lattices + cloud, sizeof lattice);
    std::string vectors;
    for (int axis = 0; axis < features_; ++axis) {
      for (int k = 0; k < features_; ++k) vectors += joined(k ? ", " : axis ? "), (" : "(", lattice.columns[k][axis]);
    }
    throw std::invalid_argument(
        joined("the cell of cloud ", cloud, ", whose periodic vectors are ", vectors, "), ",
               lattice.fault == CellFault::dependent
                   ? "has one that is zero, not finite or dependent on the others"
                   : joined("has over ", kMaxImages, " images of a point within reach of r=", inputs_.r)));
  }

  void allocate_pairs(Pairs& found, int64_t count) {
    found.edge_index = context_.allocator.allocate({2, count}, Dtype::int64);
    found.distances = context_.allocator.allocate({count}, job_.real);
    found.shifts = context_.allocator.allocate({count, inputs_.cell ? features_ : 0}, Dtype::int64);
    job_.pairs.capacity = count;
    job_.pairs.edge_index = static_cast<int64_t*>(found.edge_index.data);
    job_.pairs.distances = found.distances.data;
    job_.pairs.shifts = static_cast<int64_t*>(found.shifts.data);
  }

  const Context& context_;
  const RadiusInputs& inputs_;
  const SearchOperands operands_;
  CloudPair sides_;
  const int64_t features_;
  Array totals_, lattices_, wrapped_[2], cutoffs_, split_offsets_;
  TensorView offsets_;
  Traversal job_{};
};

}  // namespace

Pairs radius(const Context& context, const RadiusInputs& inputs) {
  const MetricSpec metric = checked_metric(inputs.p, inputs.squared, inputs.form);
  check_unit_rows(metric, inputs.x1, inputs.normalizing2.is_needed);
  require(metric.form != Form::product, "radius does not take the inner product");
  require(searched_pairs(inputs.x1, inputs.x2).size() == 2, "radius needs 2-D inputs, but they have shapes ",
          inputs.x1.sizes, " and ", inputs.x2.sizes, ". Give a batch by ptr1 and ptr2.");
  require<std::invalid_argument>(inputs.r >= 0, "r must not be negative or NaN, but is ", inputs.r);
  require<std::invalid_argument>(inputs.k.value_or(0) >= 0, "k must not be negative, but is ", inputs.k.value_or(0));
  require<std::invalid_argument>(inputs.capacity.value_or(0) >= 0, "capacity must not be negative, but is ",
                                 inputs.capacity.value_or(0));
  require(inputs.rounded <= Dtype::float64 && computing_type(inputs.rounded) == computing_type(inputs.x1.dtype),
          "distances of ", inputs.x1.dtype_name, " cannot be rounded to that type");
  return RadiusSearch(context, inputs, metric).run();
}

}  // namespace cdist::ops
