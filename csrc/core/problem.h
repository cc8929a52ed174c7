// The problem description that kernels receive: pointers, 64-bit sizes and strides. Strides count elements, not bytes.
#pragma once

#include "core/compiler.h"
#include "core/row_scaling.h"
#include "core/segments.h"

namespace cdist {

enum class Dtype { float16, bfloat16, float32, float64, int32, int64, uint8, other };

// The size in bytes. Only valid for floating-point types.
CDIST_INLINE constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

CDIST_INLINE constexpr bool is_half(Dtype dtype) { return dtype == Dtype::float16 || dtype == Dtype::bfloat16; }

CDIST_INLINE constexpr Dtype computing_type(Dtype dtype) { return dtype == Dtype::float64 ? dtype : Dtype::float32; }

// How a metric follows from what the kernels compute (see core/forms.h). Saved programs store these numbers.
enum class Form : uint8_t { norm, cosine, fraction, product };

struct MetricSpec {
  int index;  // in the list of metrics/metrics.h
  double p;
  bool squared;
  Form form = Form::norm;
};

// Rows of coordinates, with adjacent features. They are in the computing type, except that a search reads y in a half
// type as it is, and its backward reads both sides so. By cosine, rows that are not unit rows have a scaling each.
struct Points {
  const void* data;
  int64_t row_stride;
  Segments segments{};
  Dtype dtype = Dtype::other;  // need be set only for a half type
  const RowScaling* scalings = nullptr;

  CDIST_INLINE bool is_half() const { return cdist::is_half(dtype); }
  // Null if the rows have none.
  CDIST_INLINE const RowScaling* scaling_of(int64_t row) const { return scalings ? scalings + row : nullptr; }
};

// One value for each pair of rows, stored in any floating-point type.
struct PairMatrix {
  void* data;
  Dtype dtype;
  int64_t row_stride, col_stride;
  // Nonzero for pdist's condensed layout, which stores the pairs i < j of this many rows in order, col_stride apart.
  int64_t condensed_rows;

  // A condensed matrix is symmetric and has no diagonal.
  CDIST_INLINE bool holds(int64_t i, int64_t j) const { return condensed_rows == 0 || i != j; }
  CDIST_INLINE int64_t offset(int64_t i, int64_t j) const {
    if (condensed_rows == 0) return i * row_stride + j * col_stride;
    const int64_t low = min(i, j), high = max(i, j);
    return (low * (2 * condensed_rows - low - 3) / 2 + high - 1) * col_stride;
  }
};

struct BatchOffsets {
  int64_t x, y, distances, grad_output;

  // No job has both a grad_output and scalings. A fifth stride would take kernel arguments near their limit in size.
  CDIST_INLINE int64_t y_scalings() const { return grad_output / kScalingFloats; }
};

struct BatchDim {
  int64_t size;
  BatchOffsets stride;
  bool x_broadcast, y_broadcast;  // that input has size 1 here, so its gradient is summed over this dimension
};

// Adjacent dimensions are merged and those of size 1 dropped, so a higher rank would need over 2^32 matrices.
inline constexpr int kMaxBatchRank = 32;

// The broadcast batch, innermost dimension first. It is never expanded: a broadcast input has stride 0.
struct Batch {
  int64_t count;
  int rank;
  BatchDim dims[kMaxBatchRank];

  CDIST_INLINE BatchOffsets offsets(int64_t index) const {
    BatchOffsets at{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; d < rank; ++d) {
      const int64_t outer = d + 1 == rank ? 0 : index / dims[d].size;
      const int64_t digit = index - outer * dims[d].size;
      at.x += digit * dims[d].stride.x;
      at.y += digit * dims[d].stride.y;
      at.distances += digit * dims[d].stride.distances;
      at.grad_output += digit * dims[d].stride.grad_output;
      index = outer;
    }
    return at;
  }
};

// distances[b, i, j] = metric(x[b, i, :], y[b, j, :]) for i < rows and j < cols. Pairs with a row of padding are
// neither read nor written.
struct Problem {
  MetricSpec metric;
  Dtype real;  // the computing type, and that of x and y: float32 or float64
  bool allow_mm;
  bool same_points;  // x and y are the same tensor, so the result must be bitwise symmetric
  // Whether a search computes y.scalings itself, as it reads y, and whether it centres the rows (see Normalization).
  bool normalizes_y = false, centres_y = false;
  int64_t rows, cols, features;
  Points x, y;
  PairMatrix distances;    // contiguous output of forward; backward reads it if the metric needs it
  PairMatrix grad_output;  // backward only
  Batch batch;
  void* packed_y = nullptr;  // from Backend::pack_rows, for a y that all matrices share

  CDIST_INLINE bool is_dense() const { return x.segments.is_dense() && y.segments.is_dense(); }
  // Null if y has no scalings.
  CDIST_INLINE const RowScaling* y_scaling(const BatchOffsets& at, int64_t col) const {
    return y.scalings ? y.scalings + at.y_scalings() + col : nullptr;
  }
};

// Distances need more precise packed rows than the bounds of a search do.
enum class PackedFor { distances, search };

// A contiguous array in the shape of its input. Null data means that the gradient is not needed.
struct Gradient {
  void* data;
  Dtype dtype;
};

// The vector-Jacobian product for x alone: gradient[k, i, :] sums over every j and over the batches from k * summed
// to (k + 1) * summed - 1. The gradient of y is the same job on the transposed problem.
struct Vjp {
  Problem problem;
  int64_t kept, summed;
  Gradient gradient;
};

struct Limits {
  double launch_ms;
  int64_t workspace_bytes;
};

// The smallest limits that a user may set.
inline constexpr Limits kMinLimits{1.0, int64_t{1} << 20};

Problem transposed(const Problem& problem);

// Merges batch dimensions where the strides allow, and turns those over which only x varies into more rows.
Problem simplified(const Problem& problem);

// Puts the dimensions over which x is broadcast first, and returns how many matrices they span.
int64_t put_summed_dims_first(Batch& batch);

Vjp vjp_of_x(const Problem& problem, Gradient gradient);

}  // namespace cdist
