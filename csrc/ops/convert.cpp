#include "ops/convert.h"

#include "core/workspace.h"
#include "ops/blocks.h"
#include "ops/checks.h"

namespace cdist::ops {

TensorView distinct_part(TensorView tensor) {
  for (size_t d = 0; d + 1 < tensor.rank(); ++d) {
    if (tensor.strides[d] == 0) tensor.sizes[d] = min<int64_t>(tensor.sizes[d], 1);
  }
  return tensor;
}

std::optional<TensorView> kernel_layout(const TensorView& points, Dtype dtype) {
  if (points.dtype == dtype && (points.size(0) <= 1 || points.stride(0) == 1)) return std::nullopt;
  TensorView layout{nullptr, dtype, points.sizes, contiguous_strides(distinct_part(points).sizes)};
  for (size_t d = 0; d + 1 < points.rank(); ++d) {
    if (points.strides[d] == 0) layout.strides[d] = 0;
  }
  return layout;
}

std::array<Dtype, 2> kernel_types(const Operands& operands, Keeps keeps) {
  const Dtype type1 = operands.x1.dtype, type2 = operands.x2.dtype;
  if (keeps == Keeps::both) return {type1, type2};
  const bool keeps_x2 = keeps == Keeps::x2 && is_half(type2) && !operands.are_same();
  return {computing_type(type1), keeps_x2 ? type2 : computing_type(type2)};
}

ConvertedOperands::ConvertedOperands(const Context& context, const TensorView& given1, const TensorView& given2,
                                     Keeps keeps)
    : Operands{given1, given2} {
  const std::array<Dtype, 2> types = kernel_types(*this, keeps);
  std::optional<TensorView> layouts[2] = {kernel_layout(x1, types[0]), kernel_layout(x2, types[1])};
  if (!layouts[0] && !layouts[1]) return;
  const bool is_one_view = are_same();
  if (is_one_view) layouts[1].reset();

  TensorView* const sides[2] = {&x1, &x2};
  TensorView sources[2];
  WorkspaceLayout places;
  Slot slots[2];
  for (int side = 0; side < 2; ++side) {
    if (!layouts[side]) continue;
    sources[side] = distinct_part(*sides[side]);
    int64_t bytes = count_of(sources[side].sizes);
    require(multiply_checked(bytes, size_of(layouts[side]->dtype)) && bytes < INT64_MAX / 4, "a copy of shape ",
            sources[side].sizes, " would overflow");
    slots[side] = places.take(bytes);
  }
  storage = context.allocator.workspace(places.bytes);

  Copies copies;
  copies.count = 0;
  for (int side = 0; side < 2; ++side) {
    if (!layouts[side]) continue;
    *sides[side] = std::move(*layouts[side]);
    sides[side]->data = slots[side].in<char>(storage.data);
    if (sources[side].is_empty()) continue;
    copies.at[copies.count++] =
        describe_copy({sides[side]->data, sides[side]->dtype, sources[side].sizes, {}}, sources[side]);
  }
  if (is_one_view) x2 = x1;
  if (copies.count > 0) context.backend.copy(copies, context.limits);
}

Array contiguous(const Context& context, const TensorView& source, const Sizes& sizes, Dtype dtype) {
  Array result{{source.data, dtype, sizes, contiguous_strides(sizes)}};
  bool is_ready = source.dtype == dtype;
  for (size_t d = 0; d < sizes.size(); ++d) is_ready &= source.stride(d) == result.stride(d);
  if (is_ready || result.is_empty()) return result;
  result = context.allocator.allocate(sizes, dtype);
  run_copy(context, describe_copy(result, source));
  return result;
}

Copy describe_copy(const TensorView& destination, const TensorView& source) {
  Copy copy{destination.data,
            destination.dtype,
            nullptr,
            count_of(destination.sizes),
            {source.data, source.dtype, 0, 0, 0},
            0,
            0,
            1,
            {{1, 1}}};
  for (size_t d = 0; d < destination.rank(); ++d) {
    const Copy::Dim dim{destination.size(d), source.stride(d)};
    Copy::Dim& inner = copy.dims[copy.rank - 1];
    if (dim.size == 1) continue;
    if (inner.size == 1) {
      inner = dim;
    } else if (dim.stride == inner.size * inner.stride) {
      inner.size *= dim.size;
    } else {
      require(copy.rank < kMaxBatchRank + 2, "shape ", destination.sizes, " has over ", kMaxBatchRank,
              " batch dimensions above 1");
      copy.dims[copy.rank++] = dim;
    }
  }
  return copy;
}

void run_copy(const Context& context, const Copy& copy) { context.backend.copy({{copy}, 1}, context.limits); }

}  // namespace cdist::ops
