// The metrics that are a function of what the kernels compute, and the two stages before and after those kernels.
//
// Cosine is half the squared distance of unit rows, and Hamming's fraction is the count of p = 0 over the width.
#pragma once

#include "core/real.h"

namespace cdist {

// No norm has this p, so it selects the inner product from the list of metrics.
inline constexpr double kInnerProductP = -1;

// Maps [-inf, inf] to [0, inf] in rising order, and drops the last bit. NaN stays.
template <class T>
CDIST_INLINE T code_of_signed(T value) {
  const auto size = bits_of(magnitude(value)) >> 1, zero = bits_of(RealTraits<T>::kInfinity) >> 1;
  return value != value ? value : from_bits(value < 0 ? zero - size : zero + size);
}

template <class T>
CDIST_INLINE T signed_of_code(T code) {
  const auto bits = bits_of(code), zero = bits_of(RealTraits<T>::kInfinity) >> 1;
  return code != code ? code : bits < zero ? -from_bits((zero - bits) << 1) : from_bits((bits - zero) << 1);
}

// A unit row that stands for a zero row is all zeros, and is the only kind that starts with -0.
template <class T>
CDIST_INLINE bool is_zero_row(const T* unit_row) {
  return bits_of(unit_row[0]) == bits_of(-T(0));
}

// The squared distance of unit rows, if a zero row is at a right angle to all others. That is never less than the sum
// over their coordinates, so the sum remains a safe bound in a search.
template <class T>
CDIST_INLINE T at_right_angle_if(bool has_zero_row, T squared) {
  return has_zero_row && squared == squared ? T(2) : squared;
}

// From the squared distance of unit rows. NaN stays.
template <class T>
CDIST_INLINE T cosine_distance(T squared) {
  return min(squared * T(0.5), T(2));
}

// Inf, which is an empty slot, stays the farthest value.
template <class T>
CDIST_INLINE T final_value(Form form, T value, int64_t features) {
  if (form == Form::cosine) return is_finite(value) ? cosine_distance(value) : value;
  if (form == Form::fraction) return value / T(max<int64_t>(features, 1));
  return form == Form::product ? T(0) - signed_of_code(value) : value;
}

// Replaces each of the problem's distances with its final value. The problem has points only if its pairs have not yet
// been checked for zero rows.
struct Finishing {
  Problem problem;

  // For the distances that forward has written. There is nothing to do for a norm.
  static Finishing after_forward(Problem problem) {
    if (problem.metric.form != Form::cosine) problem.x.data = problem.y.data = nullptr;
    return {problem};
  }
};

// Scales rows to unit length, after subtracting their means if `centres`. Sums are in float64, and in an order that
// depends only on the width, so that equal rows stay equal, in any type. A row that is not finite becomes NaN.
struct Normalization {
  Dtype real;
  int64_t rows, features;
  bool centres;
  Points source;
  // The results are contiguous, and any may be null. But float64 rows need unit_rows, and have no scalings.
  void* unit_rows;      // may be the source
  void* inverse_norms;  // 0 for a row that is zero or not finite
  RowScaling* scalings;

  // The job that a search with Problem::normalizes_y takes on.
  static CDIST_INLINE Normalization of_y(const Problem& problem) {
    RowScaling* const scalings = const_cast<RowScaling*>(problem.y.scalings);
    return {problem.real, problem.cols, problem.features, problem.centres_y, problem.y, nullptr, nullptr, scalings};
  }

  // A power of two that brings a size near 1.
  template <class T>
  static CDIST_INLINE double scale_for(double size) {
    constexpr int kMax = RealTraits<T>::kMaxExponent;
    if (!(size > 0 && is_finite(size))) return 1;
    const int exponent = int(bits_of(size) >> 52) - 1023;  // that of a subnormal is wrong, but is clamped anyway
    return power_of_two(-min(max(exponent, -kMax), +kMax), 0.0);
  }

  // Stores a row's inverse norm, from the squares of its scaled coordinates. Returns the factor for those coordinates.
  template <class T>
  CDIST_INLINE double factor_for(int64_t row, double squares, double scale, bool stores) const {
    const double factor = !is_finite(squares) ? RealTraits<double>::kNan : squares > 0 ? 1 / sqrt(squares) : 0;
    const double inverse = factor > 0 ? min(factor * scale, double(RealTraits<T>::kMax)) : 0;
    if (stores && inverse_norms) static_cast<T*>(inverse_norms)[row] = T(inverse);
    return factor;
  }

  // Stores what is wanted of a row that is computed in float32. The sums are of the coordinates less `mean`, which is
  // the float32 nearest to their mean, or 0. No coordinate is nearer, so taking out the rest cancels at most one bit.
  CDIST_INLINE RowScaling scaling_for(int64_t row, float mean, double sum, double squares, bool stores) const {
    const double rest = centres ? sum / double(features) : 0;
    const double factor = factor_for<float>(row, squares - sum * rest, 1, stores);
    const double inverse_scale = scale_for<float>(factor), scale = scale_for<double>(inverse_scale);
    const RowScaling scaling = factor == 0 ? RowScaling{-0.0f, 0, 0, 0}
                                           : RowScaling{float(scale), float(0 - mean * scale),
                                                        float(factor * inverse_scale), float(0 - rest * factor)};
    if (stores && scalings) scalings[row] = scaling;
    return scaling;
  }

  template <class T>
  static CDIST_INLINE T first_coordinate(T value, double factor) {
    return factor == 0 ? -T(0) : value == 0 ? T(0) : value;
  }
};

}  // namespace cdist
