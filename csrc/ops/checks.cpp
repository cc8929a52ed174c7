#include "ops/checks.h"

#include "core/lattice.h"
#include "metrics/metrics.h"

namespace cdist::ops {
namespace {

bool is_floating(Dtype dtype) { return dtype <= Dtype::float64; }

}  // namespace

std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
  out << '(';
  for (size_t d = 0; d < sizes.size(); ++d) out << (d ? ", " : "") << sizes[d];
  return out << (sizes.size() == 1 ? ",)" : ")");
}

MetricSpec checked_metric(double p, bool squared, int64_t form) {
  require(p >= 0, "p must not be negative or NaN, but is ", p);
  require<std::invalid_argument>(!squared || p == 2, "squared=True needs p=2, but p is ", p);
  const bool fits =
      form == int(Form::fraction) ? p == 0 : form == 0 || (form > 0 && form <= int(Form::product) && squared);
  require<std::invalid_argument>(fits, "form ", form, " does not go with p=", p, squared ? " squared" : "");
  if (form == int(Form::product)) return {Metrics::index_for(kInnerProductP), kInnerProductP, false, Form::product};
  return {Metrics::index_for(p), p, squared, Form(form)};
}

Sizes pair_sizes(const TensorView& x1, const TensorView& x2) {
  require(x1.rank() >= 2 && x2.rank() >= 2, "x1 and x2 need at least 2 dimensions, but have shapes ", x1.sizes, " and ",
          x2.sizes);
  require(x1.size(0) == x2.size(0), "x1 and x2 must have the same number of columns, but have ", x1.size(0), " and ",
          x2.size(0));
  require(x1.dtype == x2.dtype, "x1 and x2 must have the same dtype, but are ", x1.dtype_name, " and ", x2.dtype_name);
  require(is_floating(x1.dtype), "the inputs must be float16, bfloat16, float32 or float64, but are ", x1.dtype_name);
  const size_t rank = max(x1.rank(), x2.rank());
  Sizes sizes(rank);
  for (size_t d = 2; d < rank; ++d) {
    const int64_t a = x1.size(d), b = x2.size(d);
    require(a == b || a == 1 || b == 1, "the batches of x1 ", x1.sizes, " and x2 ", x2.sizes, " do not broadcast");
    sizes[rank - 1 - d] = a == 1 ? b : a;
  }
  sizes[rank - 2] = x1.size(1);
  sizes[rank - 1] = x2.size(1);
  return sizes;
}

Sizes condensed_sizes(const TensorView& x) {
  require(x.rank() >= 2, "the input needs at least 2 dimensions, but has shape ", x.sizes);
  const int64_t rows = x.size(1);
  require(rows < (int64_t{1} << 31), "the pairs of ", rows, " rows are too many to index");
  Sizes sizes = pair_sizes(x, x);
  sizes.pop_back();
  sizes.back() = rows * (rows - 1) / 2;
  return sizes;
}

void check_pair_values(const TensorView& tensor, const Sizes& sizes, Dtype real, const char* name) {
  require(tensor.sizes == sizes, name, " must have shape ", sizes, ", but has ", tensor.sizes);
  require(is_floating(tensor.dtype) && computing_type(tensor.dtype) == real, name, " must not be ", tensor.dtype_name,
          " for inputs that are computed in ", real == Dtype::float64 ? "float64" : "float32");
}

void check_lengths(const TensorView& lengths, const Sizes& sizes, const char* name) {
  require(lengths.dtype == Dtype::int64 || lengths.dtype == Dtype::int32, name, " must be int32 or int64, but is ",
          lengths.dtype_name);
  const Sizes batch(sizes.begin(), sizes.end() - 2);
  bool broadcasts = lengths.rank() <= batch.size();
  for (size_t d = 0; broadcasts && d < lengths.rank(); ++d)
    broadcasts = lengths.size(d) == 1 || lengths.size(d) == batch[batch.size() - 1 - d];
  require(broadcasts, name, " must broadcast to the batch ", batch, ", but has shape ", lengths.sizes);
}

void check_labels(const TensorView& labels, const Sizes& sizes, int side) {
  require(labels.dtype == Dtype::int64 || labels.dtype == Dtype::int32, "labels", side, " must be integers, but are ",
          labels.dtype_name);
  Sizes wanted(sizes.begin(), sizes.end() - 1);
  wanted.back() = sizes[sizes.size() + side - 3];
  bool fits = labels.rank() >= 1 && labels.rank() <= wanted.size() && labels.size(0) == wanted.back();
  for (size_t d = 1; fits && d < labels.rank(); ++d)
    fits = labels.size(d) == 1 || labels.size(d) == wanted[wanted.size() - 1 - d];
  require(fits, "labels", side, " must have shape ", wanted, ", or a batch that broadcasts to it, but has ",
          labels.sizes);
}

void check_directions(const TensorView& x) {
  require(x.size(0) > 0, "rows without features have no direction, but the shape is ", x.sizes);
}

void check_unit_rows(MetricSpec metric, const TensorView& x, bool normalizes) {
  require<std::invalid_argument>(!normalizes || metric.form == Form::cosine, "form ", int(metric.form),
                                 " has no unit rows");
  if (metric.form == Form::cosine) check_directions(x);
}

void check_offsets(const TensorView* ptr1, const TensorView* ptr2, const TensorView& x1, const TensorView& x2) {
  require<std::invalid_argument>(ptr1 && ptr2, "ptr1 and ptr2 come together, but ", ptr1 ? "ptr2" : "ptr1", " is None");
  require(x1.rank() == 2 && x2.rank() == 2, "ptr1 and ptr2 need 2-D inputs, but these have shapes ", x1.sizes, " and ",
          x2.sizes);
  for (const TensorView* ptr : {ptr1, ptr2}) {
    require(ptr->dtype == Dtype::int64 || ptr->dtype == Dtype::int32, ptr == ptr1 ? "ptr1" : "ptr2",
            " must be int32 or int64, but is ", ptr->dtype_name);
  }
  require(ptr1->rank() == 1 && ptr1->size(0) > 0 && ptr1->sizes == ptr2->sizes,
          "ptr1 and ptr2 must both have shape (B + 1,), but have ", ptr1->sizes, " and ", ptr2->sizes);
  require(ptr1->size(0) > 1 || x1.size(1) + x2.size(1) == 0, "ptr1 and ptr2 hold no cloud, but the inputs have ",
          x1.size(1), " and ", x2.size(1), " rows");
}

void check_cell_shape(const TensorView& cell, int64_t features, int64_t clouds) {
  require<std::invalid_argument>(features >= 1 && features <= kLatticeAxes,
                                 "a cell needs points of 1 to 3 dimensions, but they have ", features);
  require(cell.dtype == Dtype::float64, "the cell must be float64, but is ", cell.dtype_name);
  const Sizes one{features, features}, each{clouds, features, features};
  require(cell.sizes == one || cell.sizes == each, "cell must have shape ", one, " or ", each, ", but has ",
          cell.sizes);
}

}  // namespace cdist::ops
