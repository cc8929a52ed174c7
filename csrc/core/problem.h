// All that a kernel is told: pointers, 64-bit sizes and strides. Strides count elements, not bytes.
#pragma once

#include <cstdint>

// Forced inline, so that no copy built for one CPU instruction set can be linked into another.
#ifdef __CUDACC__
#define CDIST_INLINE __host__ __device__ __forceinline__
#else
#define CDIST_INLINE inline __attribute__((always_inline))
#endif

namespace cdist {

template <class T>
CDIST_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
CDIST_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
CDIST_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
CDIST_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Dtype { float16, bfloat16, float32, float64 };

CDIST_INLINE constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

enum class MetricKind { hamming, manhattan, euclidean, chebyshev, minkowski };

struct MetricSpec {
  MetricKind kind;
  double p;
  bool squared;

  CDIST_INLINE bool gradient_reads_distances() const {
    return kind != MetricKind::hamming && kind != MetricKind::manhattan && !squared;
  }
};

// Rows of coordinates in the computing type. The features of a row are adjacent.
struct Points {
  const void* data;
  int64_t row_stride;
};

// One value for each pair of rows, stored in any dtype.
struct PairMatrix {
  void* data;
  Dtype dtype;
  int64_t row_stride, col_stride;
  // Nonzero for pdist's layout: the pairs i < j of so many rows, one after another, col_stride apart.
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
};

struct BatchDim {
  int64_t size;
  BatchOffsets stride;
  bool x_broadcast, y_broadcast;  // that input has size 1 here, so its gradient is summed over this dimension
};

// Adjacent dimensions are merged and those of size 1 dropped, so more than this takes over 2^32 matrices.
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

// distances[b, i, j] = norm(x[b, i, :] - y[b, j, :]) for i < rows and j < cols.
struct Problem {
  MetricSpec metric;
  Dtype real;  // the computing type, and that of x and y: float32 or float64
  bool allow_mm;
  bool same_points;  // x and y are one tensor, so the result must be symmetric to the bit
  int64_t rows, cols, features;
  Points x, y;
  PairMatrix distances;    // forward writes it, and there it is contiguous; backward reads it if the metric needs it
  PairMatrix grad_output;  // backward only
  Batch batch;
};

// A contiguous array in the shape of its input. Null data means that nobody wants it.
struct Gradient {
  void* data;
  Dtype dtype;
};

// The gradient of x alone: gradient[k, i, :] sums over every j and the batches k * summed ... (k + 1) * summed - 1.
// The gradient of y is the same job on the transposed problem.
struct Vjp {
  Problem problem;
  int64_t kept, summed;
  Gradient gradient;
};

// The k nearest rows of y for each row of x, nearest first. Ties go to the lowest index, and NaN follows all numbers.
// A slot with no neighbour holds inf and -1. Forward, the problem has no pair matrices; backward, they have a column
// for each slot.
struct Search {
  Problem problem;
  int64_t k;  // forward, from 1 to kMaxNeighbours
  bool exclude_self;
  const int64_t *x_lengths, *y_lengths;  // one for each batch, not yet clamped; null if all rows are real
  void* distances;                       // contiguous [batch][row][k], in the computing type
  int64_t* indices;                      // likewise

  // Backward may be given each matrix's slots, numbered row * k + slot, in the order of the rows of y that they name.
  // Those that name row j are from starts[batch][j] to starts[batch][j + 1].
  const int64_t *sorted_slots = nullptr, *starts = nullptr;

  // How many of `count` rows or columns from `first` on are not padding. It may be negative.
  static CDIST_INLINE int64_t unpadded(const int64_t* lengths, int64_t batch, int64_t first, int64_t count) {
    return lengths ? min(max<int64_t>(lengths[batch], 0) - first, count) : count;
  }
};

inline constexpr int64_t kMaxNeighbours = 128;

struct Limits {
  double launch_ms;
  int64_t workspace_bytes;
};

inline constexpr Limits kMinLimits{1.0, int64_t{1} << 19};

Problem transposed(const Problem& problem);

// Merges batch dimensions where the strides allow, and turns those over which only x varies into more rows.
Problem simplified(const Problem& problem);

Vjp vjp_of_x(const Problem& problem, Gradient gradient);

}  // namespace cdist
