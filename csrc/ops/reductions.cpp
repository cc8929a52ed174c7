#include "ops/reductions.h"

#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/reduction_sweeps.h"

namespace cdist::ops {
namespace {

void broadcast_batch(Sizes& pairs, const TensorView& tensor, const char* name) {
  const Sizes batch(pairs.begin(), pairs.end() - 2);
  if (tensor.rank() > pairs.size()) pairs.insert(pairs.begin(), tensor.rank() - pairs.size(), 1);
  for (size_t d = 2; d < tensor.rank(); ++d) {
    int64_t& size = pairs[pairs.size() - 1 - d];
    require(size == tensor.size(d) || size == 1 || tensor.size(d) == 1, "the batch of ", name, ", ",
            Sizes(tensor.sizes.begin(), tensor.sizes.end() - 2), ", does not broadcast with ", batch);
    if (size == 1) size = tensor.size(d);
  }
}

Sizes checked_pairs(const ReductionInputs& inputs) {
  require<std::invalid_argument>(inputs.profile >= 0 && inputs.profile <= int(Profile::exponential),
                                 "there is no profile ", inputs.profile);
  const bool is_kernel = Profile(inputs.profile) != Profile::exponential;
  require(!is_kernel || (inputs.p == 2 && !inputs.squared), "a kernel needs unsquared distances at p=2");
  const TensorView &x1 = inputs.x1, &v = inputs.v, &scale = inputs.scale;
  const char *v_name = is_kernel ? "v" : "bias", *scale_name = is_kernel ? "lengthscale" : "scale";
  Sizes pairs = pair_sizes(x1, inputs.x2);
  require(v.rank() >= 2 && (is_kernel || v.size(0) == 1), v_name, " must not have shape ", v.sizes);
  require(v.size(1) == pairs.back(), v_name, " must have an entry for each of the ", pairs.back(),
          " rows of x2, but has ", v.size(1));
  require(v.dtype == x1.dtype, "x1 and ", v_name, " must have the same dtype, but are ", x1.dtype_name, " and ",
          v.dtype_name);
  require(scale.rank() >= 2 && scale.size(1) == 1, scale_name, " must not have shape ", scale.sizes);
  require(scale.size(0) == 1 || (is_kernel && scale.size(0) == x1.size(0)), scale_name, " has ", scale.size(0),
          " entries, but the points have ", x1.size(0), " columns");
  require(scale.dtype == computing_type(x1.dtype), scale_name, " must not be ", scale.dtype_name, " for points of ",
          x1.dtype_name);
  broadcast_batch(pairs, v, v_name);
  broadcast_batch(pairs, scale, scale_name);
  require(std::count_if(pairs.begin(), pairs.end() - 2, [](int64_t size) { return size > 1; }) <= kMaxBatchRank,
          "shape ", pairs, " has over ", kMaxBatchRank, " batch dimensions above 1");
  int64_t count = 1;
  for (const int64_t size : pairs)
    require(multiply_checked(count, size), "the pairs ", pairs, " are too many to index");
  return pairs;
}

// The inputs as the kernels read them, with the copies that this took.
struct ConvertedInputs {
  ReductionTensors tensors;
  ConvertedOperands points, others;

  ConvertedInputs(const Context& context, const ReductionInputs& inputs)
      : tensors{
            Profile(inputs.profile), checked_metric(inputs.p, inputs.squared), checked_pairs(inputs), {}, {}, {}, {}},
        points(context, inputs.x1, inputs.x2),
        others(context, inputs.scale, inputs.v) {
    tensors.points[0] = points.x1;
    tensors.points[1] = points.x2;
    tensors.scale = others.x1;
    (is_logsumexp() ? tensors.offsets : tensors.values)[1] = others.x2;
  }

  bool is_logsumexp() const { return tensors.profile == Profile::exponential; }
  Sizes row_sizes(int64_t channels) const {
    Sizes sizes = tensors.pairs;
    sizes.back() = channels;
    return sizes;
  }
};

}  // namespace

void check_scale_values(const ReductionInputs& inputs) {
  const TensorView& scale = inputs.scale;
  if (scale.dtype != Dtype::float32 && scale.dtype != Dtype::float64) return;  // the operation refuses it
  const bool is_kernel = Profile(inputs.profile) != Profile::exponential;
  for (int64_t entry = 0, count = count_of(scale.sizes); entry < count; ++entry) {
    int64_t offset = 0, digits = entry;
    for (size_t d = 0; d < scale.rank(); digits /= scale.size(d++)) offset += digits % scale.size(d) * scale.stride(d);
    const double value = scale.dtype == Dtype::float64 ? static_cast<const double*>(scale.data)[offset]
                                                       : static_cast<const float*>(scale.data)[offset];
    require<std::invalid_argument>(!(is_kernel ? value <= 0 : value < 0),
                                   is_kernel ? "lengthscale must be positive" : "scale must not be negative",
                                   ", but holds ", value);
  }
}

std::array<Array, 2> reduce(const Context& context, const ReductionInputs& inputs) {
  const ConvertedInputs converted(context, inputs);
  const Dtype real = inputs.scale.dtype;
  const int64_t columns = inputs.v.size(0);
  Array result = context.allocator.allocate(converted.row_sizes(columns), real);
  Array normalisers = context.allocator.allocate(converted.row_sizes(converted.is_logsumexp() ? 2 : 0), real);
  fill_outputs(context, converted.tensors,
               {converted.is_logsumexp() ? ReductionOutput{Summand::logsumexp, 0, normalisers, 2, result.data}
                                         : ReductionOutput{Summand::value, 0, result, columns}});
  return {std::move(result), std::move(normalisers)};
}

std::array<Array, 4> reduce_backward(const Context& context, const ReductionInputs& inputs,
                                     const TensorView& grad_output, const TensorView& normalisers, int64_t needs) {
  ConvertedInputs converted(context, inputs);
  ReductionTensors& tensors = converted.tensors;
  const Dtype real = inputs.scale.dtype;
  const int64_t columns = inputs.v.size(0), features = tensors.features();
  check_pair_values(grad_output, converted.row_sizes(columns), real, "the gradient of the result");
  check_pair_values(normalisers, converted.row_sizes(converted.is_logsumexp() ? 2 : 0), real, "the normalisers");
  const ConvertedOperands of_rows(context, grad_output, normalisers);
  tensors.values[0] = of_rows.x1;

  const TensorView* const sources[] = {&inputs.x1, &inputs.x2, &inputs.scale, &inputs.v};
  std::array<Array, 4> gradients;
  for (int n = 0; n < 4; ++n)
    gradients[n] = context.allocator.allocate(needs >> n & 1 ? sources[n]->sizes : Sizes{0}, real);
  std::vector<ReductionOutput> outputs{{Summand::gradient, 0, gradients[0], features},
                                       {Summand::gradient, 1, gradients[1], features},
                                       tensors.per_feature()
                                           ? ReductionOutput{Summand::moment, 0, gradients[2], features}
                                           : ReductionOutput{Summand::scale_derivative, 0, gradients[2], columns},
                                       {Summand::value, 1, gradients[3], columns}};

  // The last bits of a chunk's distances depend on the limits, which may have changed since forward, and a large scale
  // amplifies them. So the chunks that backward reads are normalised by their own logsumexp.
  Array recomputed{};
  if (converted.is_logsumexp() && is_fused(tensors, outputs)) {
    tensors.offsets[0] = of_rows.x2;
  } else if (converted.is_logsumexp()) {
    recomputed = context.allocator.allocate(normalisers.sizes, real);
    tensors.offsets[0] = recomputed;
    outputs.insert(outputs.begin(), {Summand::logsumexp, 0, recomputed, 2});
  }
  fill_outputs(context, tensors, outputs);
  return gradients;
}

}  // namespace cdist::ops
