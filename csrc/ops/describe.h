// Describes checked tensors, in the layout that convert.h gives them, as the jobs that the kernels take.
#pragma once

#include "core/edges.h"
#include "core/tensor.h"

namespace cdist::ops {

struct Options {
  MetricSpec metric;
  bool allow_mm;
  bool condensed;  // the pair matrices have pdist's layout
};

// The two sides of a call.
struct Operands {
  TensorView x1, x2;
  Segments segments1{}, segments2{};
  const TensorView *scalings1 = nullptr, *scalings2 = nullptr;  // from row_scalings

  bool are_same() const {
    return x1.data == x2.data && x1.dtype == x2.dtype && x1.sizes == x2.sizes && x1.strides == x2.strides;
  }
  Operands swapped() const { return {x2, x1, segments2, segments1, scalings2, scalings1}; }
  Points points1() const { return points_of(x1, segments1, scalings1); }
  Points points2() const { return points_of(x2, segments2, scalings2); }

  static Points points_of(const TensorView& side, Segments segments, const TensorView* scalings) {
    return {side.data, side.stride(1), segments, side.dtype,
            scalings ? static_cast<const RowScaling*>(scalings->data) : nullptr};
  }
};

// Either pair matrix may be null. The batch index runs in the order of a contiguous result.
Problem describe(const Operands& operands, const TensorView* distances, const TensorView* grad_output,
                 const Options& options);

// The neighbour lists that the rows of one side chose, of shape (..., rows, k). The last two are contiguous.
struct ListViews {
  TensorView grad_output, distances, indices;
};

// For the gradient of x1. Either of the lists may be null.
EdgeVjp describe_edges(const Operands& operands, const ListViews* of_x1, const ListViews* of_x2, MetricSpec metric,
                       const TensorView& gradient);

// What the functions of metrics.h need to know, before there is a whole job.
struct MetricInType {
  MetricSpec metric;
  Dtype real;
};

inline Gradient gradient_of(const TensorView& tensor) {
  return {tensor.is_empty() ? nullptr : tensor.data, tensor.dtype};
}

}  // namespace cdist::ops
