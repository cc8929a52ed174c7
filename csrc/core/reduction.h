// The jobs of kernel_matmul and logsumexp: sums, over the other side's rows, of a function of each pair's distance.
#pragma once

#include "core/real.h"

namespace cdist {

// The function of the distance. Saved programs store these numbers. `exponential` is the term of logsumexp.
enum class Profile { rbf, matern12, matern32, matern52, exponential };

// Up to these sizes, a kernel keeps a row's coordinates and values in registers and computes the distances itself.
inline constexpr int kMaxFusedFeatures = 16, kMaxFusedValues = 16;

// What is summed for own row i, and what the channels of its result are. K is the profile.
enum class Summand {
  value,             // K_ij other.value(j, e) own.value(i, e), for each column e of the values
  scale_derivative,  // the same with the derivative of K by a scale that all features share
  logsumexp,         // two channels: a reference near the largest exponent, and the sum of exp(exponent - reference)
  gradient,          // the derivative of K by own coordinate k, times the dot product of the rows' values
  moment,            // the same with the derivative by the lengthscale of feature k
};

// A batch of matrices in the computing type. Null data means that it is absent.
struct Operand {
  const void* data;
  int64_t row_stride;
  int64_t batch_strides[kMaxBatchRank];
};

struct ReductionSide {
  Operand points, values;  // absent values count as 1
  // For the exponential profile only. x2 has its bias here, and x1 the two channels of its logsumexp, if it is known.
  Operand offsets;
  bool is_x1;
};

// A row of logsumexp without terms passes no gradient, whatever its grad_output is.
template <class T>
CDIST_INLINE T normalised(T grad_output, T sum) {
  return sum == 0 ? T(0) : grad_output / sum;
}

// One matrix of a ReductionSide.
template <class T>
struct SideRows {
  const T *points, *values, *offsets;
  int64_t point_stride, value_stride, offset_stride;
  bool is_normalised;

  CDIST_INLINE T coordinate(int64_t row, int64_t k) const { return points[row * point_stride + k]; }
  CDIST_INLINE T offset(int64_t row) const { return offsets ? offsets[row * offset_stride] : T(0); }
  CDIST_INLINE T value(int64_t row, int64_t e) const {
    const T given = values ? values[row * value_stride + e] : T(1);
    return is_normalised ? normalised(given, offsets[row * offset_stride + 1]) : given;
  }
};

// A block of pairs. The matrix is absent if the kernel is to compute the distances from the points.
struct PairTerms {
  Profile profile;
  Dtype real;
  bool per_feature;  // each feature has its own lengthscale, and a matrix of distances holds their scaled squares
  bool squared;      // of the exponential profile's distances
  int64_t rows, cols, features, values;
  ReductionSide own, other;
  Operand scale, matrix;
  int64_t matrix_col_stride;
  int64_t batches;
  int batch_rank;
  int64_t batch_sizes[kMaxBatchRank];  // innermost first

  template <class T>
  CDIST_INLINE const T* start(const Operand& operand, int64_t batch) const {
    const T* data = static_cast<const T*>(operand.data);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; data && d < batch_rank; ++d) {
      const int64_t outer = d + 1 == batch_rank ? 0 : batch / batch_sizes[d];
      data += (batch - outer * batch_sizes[d]) * operand.batch_strides[d];
      batch = outer;
    }
    return data;
  }

  template <class T>
  CDIST_INLINE SideRows<T> rows_of(const ReductionSide& side, int64_t batch) const {
    return {start<T>(side.points, batch),   start<T>(side.values, batch), start<T>(side.offsets, batch),
            side.points.row_stride,         side.values.row_stride,       side.offsets.row_stride,
            side.is_x1 && side.offsets.data};
  }
};

inline PairTerms transposed(PairTerms terms) {
  const PairTerms given = terms;
  terms.rows = given.cols;
  terms.cols = given.rows;
  terms.own = given.other;
  terms.other = given.own;
  terms.matrix.row_stride = given.matrix_col_stride;
  terms.matrix_col_stride = given.matrix.row_stride;
  return terms;
}

// output[split, batch, row, channel] is the sum over one split of the columns. No size is 0, but for the features.
// For a gradient or a moment under per_feature, a matrix holds the weights of a PairMap in place of distances.
struct RowSums {
  PairTerms terms;
  Summand summand;
  int64_t split_length;
  void* output;

  CDIST_INLINE bool is_by_feature() const { return summand == Summand::gradient || summand == Summand::moment; }
  CDIST_INLINE int64_t channels() const {
    return summand == Summand::logsumexp ? 2 : is_by_feature() ? terms.features : terms.values;
  }
  CDIST_INLINE int64_t splits() const { return ceil_div(terms.cols, split_length); }
};

// Fills output[batch, row, column], where the own side is x1.
//
// Without a matrix, these are the squared distances under a lengthscale for each feature. With one, they are the
// weights that backward needs: the derivative by each unsquared distance, or under per_feature the slope (see
// profiles.h), times the dot product of the rows' values. Squared exponential distances are replaced by their roots.
struct PairMap {
  PairTerms terms;
  void* output;
};

// Adds up partial results in float64. They are kept in `totals` from the first job to the last, which rounds them.
struct Accumulation {
  struct KeptDim {
    int64_t size, partial_stride, total_stride, output_stride;
  };
  struct SummedDim {
    int64_t size, stride;
  };

  Dtype real;
  const void* partials;
  double* totals;
  void* output;
  // An entry is then the two channels of Summand::logsumexp, and `logarithms`, unless null, gets its value.
  bool is_logsumexp;
  void* logarithms;
  bool is_first, is_last;
  int64_t entries, terms;
  int kept_rank, summed_rank;
  KeptDim kept[kMaxBatchRank + 2];  // both innermost first
  SummedDim summed[kMaxBatchRank + 3];

  struct Place {
    int64_t partial, total, output;
  };

  CDIST_INLINE Place place_of(int64_t entry) const {
    Place place{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; d < kept_rank; ++d) {
      const int64_t outer = d + 1 == kept_rank ? 0 : entry / kept[d].size, digit = entry - outer * kept[d].size;
      place.partial += digit * kept[d].partial_stride;
      place.total += digit * kept[d].total_stride;
      place.output += digit * kept[d].output_stride;
      entry = outer;
    }
    return place;
  }

  CDIST_INLINE int64_t offset_of(int64_t term) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 1; d < summed_rank; ++d) {
      const int64_t outer = term / summed[d - 1].size;
      offset += (term - outer * summed[d - 1].size) * summed[d - 1].stride;
      term = outer;
    }
    return offset + term * summed[summed_rank - 1].stride;
  }
};

// The running result of one entry of an Accumulation.
struct PlainTotal {
  double sum = 0;

  template <class T>
  static CDIST_INLINE PlainTotal at(const T* stored) {
    return {*stored};
  }
  CDIST_INLINE void add(PlainTotal other) { sum += other.sum; }
  CDIST_INLINE void keep(double* total) const { *total = sum; }
  template <class T>
  CDIST_INLINE void finish(const Accumulation& job, int64_t offset) const {
    static_cast<T*>(job.output)[offset] = T(sum);
  }
};

// The same for reference + log(sum).
struct LogTotal {
  double reference = -RealTraits<double>::kMax, sum = 0;

  template <class T>
  static CDIST_INLINE LogTotal at(const T* stored) {
    return {stored[0], stored[1]};
  }
  CDIST_INLINE void add(LogTotal other) {
    const bool rises = other.reference > reference;
    const double factor = exp(-magnitude(other.reference - reference));
    sum = rises ? sum * factor + other.sum : sum + other.sum * factor;
    if (rises) reference = other.reference;
  }
  CDIST_INLINE void keep(double* total) const {
    total[0] = reference;
    total[1] = sum;
  }
  template <class T>
  CDIST_INLINE void finish(const Accumulation& job, int64_t offset) const {
    T* const output = static_cast<T*>(job.output) + offset;
    output[0] = T(max(reference, -double(RealTraits<T>::kMax)));
    output[1] = T(sum);
    if (job.logarithms)
      static_cast<T*>(job.logarithms)[offset / 2] = T(is_finite(reference) ? reference + log(sum) : reference);
  }
};

}  // namespace cdist
