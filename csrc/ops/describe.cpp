#include "ops/describe.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <sstream>
#include <stdexcept>

namespace cdist {
namespace {

using Sizes = std::vector<int64_t>;

std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
  out << '(';
  for (size_t d = 0; d < sizes.size(); ++d) out << (d ? ", " : "") << sizes[d];
  return out << ')';
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// Dimensions are counted from the last, as broadcasting aligns them. A missing one has size 1.
template <class View>
int64_t size_at(const View& tensor, size_t from_end) {
  return from_end < tensor.sizes.size() ? tensor.sizes[tensor.sizes.size() - 1 - from_end] : 1;
}

template <class View>
int64_t stride_at(const View& tensor, size_t from_end) {
  return size_at(tensor, from_end) == 1 ? 0 : tensor.strides[tensor.sizes.size() - 1 - from_end];
}

bool has_zero(const Sizes& sizes) { return std::find(sizes.begin(), sizes.end(), 0) != sizes.end(); }

template <class View>
void require_contiguous(const View& tensor, const char* name) {
  if (has_zero(tensor.sizes)) return;
  int64_t expected = 1;
  for (size_t d = 0; d < tensor.sizes.size(); ++d) {
    require(size_at(tensor, d) == 1 || stride_at(tensor, d) == expected, name, " must be contiguous, but has sizes ",
            tensor.sizes, " and strides ", tensor.strides);
    expected *= size_at(tensor, d);
  }
}

template <class View>
void require_array(const View& tensor, const Sizes& sizes, const char* name) {
  require(tensor.sizes == sizes, name, " must have sizes ", sizes, ", but has ", tensor.sizes);
  require_contiguous(tensor, name);
}

void require_width(const TensorView& tensor, Dtype real, const char* name) {
  require((tensor.dtype == Dtype::float64) == (real == Dtype::float64), name, " has ", size_of(tensor.dtype),
          "-byte elements, which do not go with inputs of ", size_of(real), "-byte elements");
}

MetricSpec metric_of(const Options& options) {
  const double p = options.p;
  require(p >= 0, "p must not be negative or NaN, but is ", p);
  require(!options.squared || p == 2, "squared=True needs p=2, but p is ", p);
  const MetricKind kind = p == 0          ? MetricKind::hamming
                          : p == 1        ? MetricKind::manhattan
                          : p == 2        ? MetricKind::euclidean
                          : std::isinf(p) ? MetricKind::chebyshev
                                          : MetricKind::minkowski;
  return {kind, p, options.squared};
}

Points points_of(const TensorView& tensor, const char* name) {
  require(tensor.sizes.size() >= 2, name, " needs at least 2 dimensions, but has sizes ", tensor.sizes);
  require(size_of(tensor.dtype) >= 4, name, " must be float32 or float64, but has 2-byte elements");
  require(is_empty(tensor) || size_at(tensor, 0) == 1 || stride_at(tensor, 0) == 1, name,
          " must have adjacent features, but has strides ", tensor.strides);
  return {tensor.data, stride_at(tensor, 1)};
}

// The sizes that every pair matrix of this call must have.
Sizes pair_sizes(const TensorView& x1, const TensorView& x2, bool condensed) {
  Sizes sizes;
  for (size_t d = max(x1.sizes.size(), x2.sizes.size()) - 1; d >= 2; --d) {
    const int64_t a = size_at(x1, d), b = size_at(x2, d);
    require(a == b || a == 1 || b == 1, "the batches of ", x1.sizes, " and ", x2.sizes, " do not broadcast");
    sizes.push_back(a == 1 ? b : a);
  }
  const int64_t rows = size_at(x1, 1);
  if (condensed) {
    require(rows < (int64_t{1} << 31), "the pairs of ", rows, " rows are too many to index");
    sizes.push_back(rows * (rows - 1) / 2);
  } else {
    sizes.insert(sizes.end(), {rows, size_at(x2, 1)});
  }
  return sizes;
}

// With `slots`, the pair matrices have so many columns, not one for each row of x2.
Problem describe(const TensorView& x1, const TensorView& x2, const TensorView* distances, const TensorView* grad_output,
                 const Options& options, std::optional<int64_t> slots = std::nullopt) {
  Problem problem{};
  problem.metric = metric_of(options);
  problem.x = points_of(x1, "x1");
  problem.y = points_of(x2, "x2");
  problem.real = x1.dtype;
  require_width(x2, problem.real, "x2");
  require(size_at(x1, 0) == size_at(x2, 0), "x1 has ", size_at(x1, 0), " features, but x2 has ", size_at(x2, 0));
  problem.allow_mm = options.allow_mm;
  problem.same_points = x1.data == x2.data && x1.sizes == x2.sizes && x1.strides == x2.strides;
  require(problem.same_points || !options.condensed, "a condensed matrix needs x1 and x2 to be one tensor");
  problem.rows = size_at(x1, 1);
  problem.cols = size_at(x2, 1);
  problem.features = size_at(x1, 0);

  Sizes sizes = pair_sizes(x1, x2, options.condensed);
  if (slots) sizes.back() = *slots;
  const auto matrix_of = [&](const TensorView* tensor, const char* name) -> PairMatrix {
    if (!tensor) return {nullptr, problem.real, 0, 0, 0};
    require(tensor->sizes == sizes, name, " must have sizes ", sizes, ", but has ", tensor->sizes);
    require_width(*tensor, problem.real, name);
    if (options.condensed) return {tensor->data, tensor->dtype, 0, stride_at(*tensor, 0), problem.rows};
    return {tensor->data, tensor->dtype, stride_at(*tensor, 1), stride_at(*tensor, 0), 0};
  };
  problem.distances = matrix_of(distances, "the distances");
  problem.grad_output = matrix_of(grad_output, "the upstream gradient");

  Batch& batch = problem.batch;
  batch.count = 1;
  const size_t pair_dims = options.condensed ? 1 : 2;
  for (size_t d = 0; d + pair_dims < sizes.size(); ++d) {
    const int64_t size = sizes[sizes.size() - 1 - pair_dims - d];
    if (size == 1) continue;
    require(batch.rank < kMaxBatchRank, "sizes ", sizes, " have over ", kMaxBatchRank, " batch dimensions above 1");
    const BatchOffsets stride{stride_at(x1, d + 2), stride_at(x2, d + 2),
                              distances ? stride_at(*distances, d + pair_dims) : 0,
                              grad_output ? stride_at(*grad_output, d + pair_dims) : 0};
    batch.dims[batch.rank++] = {size, stride, size_at(x1, d + 2) == 1, size_at(x2, d + 2) == 1};
    require(!__builtin_mul_overflow(batch.count, size, &batch.count), "sizes ", sizes, " are too large to index");
  }
  return problem;
}

}  // namespace

bool is_empty(const TensorView& tensor) { return has_zero(tensor.sizes); }

Problem describe_forward(const TensorView& x1, const TensorView& x2, const TensorView& out, const Options& options) {
  require_contiguous(out, "the output");
  return simplified(describe(x1, x2, &out, nullptr, options));
}

Problem describe_backward(const TensorView& x1, const TensorView& x2, const TensorView& grad_output,
                          const TensorView* distances, const Options& options) {
  const MetricSpec metric = metric_of(options);
  const bool reads = metric.gradient_reads_distances();
  require(distances || !reads, "the gradient for p=", options.p, " needs the distances");
  return simplified(describe(x1, x2, reads || metric.squared ? distances : nullptr, &grad_output, options));
}

Gradient describe_gradient(const TensorView* gradient, const TensorView& input) {
  if (!gradient) return {nullptr, input.dtype};
  require_array(*gradient, input.sizes, "a gradient");
  require_width(*gradient, input.dtype, "a gradient");
  return {is_empty(*gradient) ? nullptr : gradient->data, gradient->dtype};
}

Search describe_search(const TensorView& x1, const TensorView& x2, const IntegerView* lengths1,
                       const IntegerView* lengths2, const TensorView& distances, const IntegerView& indices,
                       const Options& options, bool exclude_self) {
  const Problem problem = describe(x1, x2, nullptr, nullptr, options);
  const int64_t k = size_at(distances, 0);
  require(k >= 1 && k <= kMaxNeighbours, "k must be from 1 to ", kMaxNeighbours, ", but is ", k);
  Sizes sizes = pair_sizes(x1, x2, false);
  sizes.back() = k;
  require_array(distances, sizes, "the distances");
  require(distances.dtype == problem.real, "the distances must have the inputs' ", size_of(problem.real),
          "-byte elements, but have ", size_of(distances.dtype), "-byte elements");
  require_array(indices, sizes, "the indices");
  const auto lengths_of = [&](const IntegerView* lengths, const char* name) -> const int64_t* {
    if (!lengths) return nullptr;
    require_array(*lengths, {sizes.begin(), sizes.end() - 2}, name);
    return lengths->data;
  };
  // Folding the batch into the rows would lose a row's own number and its matrix's lengths.
  const bool may_merge = !lengths1 && !lengths2 && !exclude_self;
  return {may_merge ? simplified(problem) : problem,
          k,
          exclude_self,
          lengths_of(lengths1, "lengths1"),
          lengths_of(lengths2, "lengths2"),
          distances.data,
          indices.data};
}

Search describe_search_backward(const TensorView& x1, const TensorView& x2, const TensorView& grad_output,
                                const TensorView* distances, const IntegerView& indices,
                                const IntegerView* sorted_slots, const IntegerView* starts, const Options& options) {
  const bool reads = metric_of(options).gradient_reads_distances();
  require(distances || !reads, "the gradient for p=", options.p, " needs the distances");
  const Problem problem = describe(x1, x2, reads ? distances : nullptr, &grad_output, options, size_at(indices, 0));
  require_array(indices, grad_output.sizes, "the indices");
  require(problem.grad_output.dtype == problem.real && problem.distances.dtype == problem.real,
          "the upstream gradient and the distances must have the inputs' ", size_of(problem.real), "-byte elements");
  require(std::equal(x1.sizes.begin(), x1.sizes.end() - 2, x2.sizes.begin(), x2.sizes.end() - 2), "the batches of ",
          x1.sizes, " and ", x2.sizes, " must be equal");
  Search search{problem, size_at(indices, 0), false, nullptr, nullptr, nullptr, indices.data};
  require(!sorted_slots == !starts, "the sorted slots and their starts must be given together");
  if (sorted_slots) {
    require_array(*sorted_slots, {problem.batch.count, problem.rows * search.k}, "the sorted slots");
    require_array(*starts, {problem.batch.count, problem.cols + 1}, "the starts of the sorted slots");
    search.sorted_slots = sorted_slots->data;
    search.starts = starts->data;
  }
  return search;
}

Limits checked_limits(double launch_ms, int64_t workspace_bytes) {
  require(launch_ms >= kMinLimits.launch_ms, "launch_ms must be at least ", kMinLimits.launch_ms, ", but is ",
          launch_ms);
  require(workspace_bytes >= kMinLimits.workspace_bytes, "workspace_bytes must be at least ",
          kMinLimits.workspace_bytes, ", but is ", workspace_bytes);
  return {launch_ms, workspace_bytes};
}

}  // namespace cdist
