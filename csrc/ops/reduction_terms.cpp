#include "ops/reduction_terms.h"

namespace cdist::ops {

Block side_block(Block pairs, int side, Range channels) {
  pairs[pairs.size() - 2] = pairs[pairs.size() - 2 + side];
  pairs.back() = channels;
  return pairs;
}

PairTerms describe_terms(const ReductionTensors& tensors, const Block& block, Range features, Range values,
                         const TensorView* matrix) {
  const size_t rank = block.size();
  PairTerms terms{};
  terms.profile = tensors.profile;
  terms.real = tensors.scale.dtype;
  terms.per_feature = tensors.per_feature();
  terms.squared = tensors.metric.squared;
  terms.rows = block[rank - 2].size();
  terms.cols = block[rank - 1].size();
  terms.features = features.size();
  terms.values = values.size();
  terms.batches = 1;
  for (size_t d = rank - 2; d-- > 0;) {
    if (block[d].size() == 1) continue;
    terms.batch_sizes[terms.batch_rank++] = block[d].size();
    terms.batches *= block[d].size();
  }

  const auto operand_of = [&](const TensorView& tensor, const Block& part, Range rows, Range columns) {
    Operand operand{nullptr, tensor.stride(1), {}};
    int64_t offset = rows.begin * tensor.stride(1) + columns.begin * tensor.stride(0);
    for (size_t d = rank - 2, place = 0; d-- > 0;) {
      offset += part[d].begin * tensor.stride(rank - 1 - d);
      if (part[d].size() != 1) operand.batch_strides[place++] = tensor.stride(rank - 1 - d);
    }
    operand.data = static_cast<const char*>(tensor.data) + offset * size_of(tensor.dtype);
    return operand;
  };
  for (int side = 0; side < 2; ++side) {
    ReductionSide& described = side == 0 ? terms.own : terms.other;
    const Range rows = block[rank - 2 + side];
    described.is_x1 = side == 0;
    if (features.size() > 0) described.points = operand_of(tensors.points[side], block, rows, features);
    if (tensors.values[side]) described.values = operand_of(*tensors.values[side], block, rows, values);
    if (tensors.offsets[side]) described.offsets = operand_of(*tensors.offsets[side], block, rows, {0, 2});
  }
  terms.scale = operand_of(tensors.scale, block, {0, 1}, features);
  if (matrix) {
    terms.matrix = operand_of(*matrix, whole(matrix->sizes), {}, {});
    terms.matrix_col_stride = matrix->stride(0);
  }
  return terms;
}

TensorView with_batch_of(const TensorView& tensor, const Sizes& sizes) {
  const size_t rank = sizes.size();
  TensorView repeated{tensor.data, tensor.dtype, sizes, Sizes(rank), tensor.dtype_name};
  for (size_t from_end = 0; from_end < rank; ++from_end) {
    if (from_end < 2) repeated.sizes[rank - 1 - from_end] = tensor.size(from_end);
    repeated.strides[rank - 1 - from_end] = tensor.stride(from_end);
  }
  return repeated;
}

}  // namespace cdist::ops
