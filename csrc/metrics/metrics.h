// One struct for each norm, shared by the CPU and CUDA kernels. t is a difference of coordinates, x - y.
//
// Forward:   sum = step(sum, t) for every feature, then distance = finish(sum).
//            kAdds: step adds, so long rows are summed in runs of kRun features (see fold).
//            kRescales: a sum outside [lowest, highest] may have over- or underflowed. Such a pair is redone with
//            scale(largest |t|), scaled_accumulate and scaled_finalize. A sum of 0 is exact unless the rows hold a
//            nonzero coordinate below tiny_input.
// Backward:  gradient = pull(gradient, x, y, weigh(upstream, distance)) for every pair.
#pragma once

#include "core/problem.h"
#include "core/real.h"

namespace cdist {

// Gradients are summed in runs of so many pairs.
inline constexpr int kGradientRun = 64;

// What backward needs to know of one pair.
template <class T, int kParts>
struct GradCoefficient {
  static constexpr int kSize = kParts;
  T part[kParts];
};

// p = 0: the number of unequal coordinates. Its gradient is zero.
template <class T>
struct Hamming {
  using Real = T;
  static constexpr MetricKind kKind = MetricKind::hamming;
  static constexpr bool kAdds = true, kRescales = false;
  static constexpr int kRun = 4096;

  CDIST_INLINE explicit Hamming(const MetricSpec&) {}
  CDIST_INLINE T accumulate(T sum, T t) const { return sum + (magnitude(t) > 0 ? T(1) : magnitude(t)); }
  CDIST_INLINE T finalize(T sum) const { return sum; }
};

// p = 1: sum |t|.
template <class T>
struct Manhattan {
  using Real = T;
  using Coefficient = GradCoefficient<T, 1>;
  static constexpr MetricKind kKind = MetricKind::manhattan;
  static constexpr bool kAdds = true, kRescales = false;
  static constexpr int kRun = 128;

  CDIST_INLINE explicit Manhattan(const MetricSpec&) {}
  CDIST_INLINE T accumulate(T sum, T t) const { return sum + magnitude(t); }
  CDIST_INLINE T finalize(T sum) const { return sum; }

  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T) const { return {{grad_output}}; }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    if (x > y) sum += weight.part[0];
    if (x < y) sum -= weight.part[0];
    return sum;
  }
};

// p = 2: sqrt(sum t^2), or the sum itself when squared.
template <class T>
struct Euclidean {
  using Real = T;
  using Traits = RealTraits<T>;
  using Coefficient = GradCoefficient<T, 2>;
  static constexpr MetricKind kKind = MetricKind::euclidean;
  static constexpr bool kAdds = true, kRescales = true;
  static constexpr int kRun = 128;

  bool squared;
  T lowest, highest, tiny_input = Traits::kTinyInput;

  // A square that leaves the range is the right answer, so only roots are redone.
  CDIST_INLINE explicit Euclidean(const MetricSpec& metric)
      : squared(metric.squared),
        lowest(squared ? T(0) : Traits::kMinSafeSum),
        highest(squared ? Traits::kInfinity : Traits::kMax) {}

  CDIST_INLINE T accumulate(T sum, T t) const { return sum + t * t; }
  CDIST_INLINE T finalize(T sum) const { return squared ? sum : root(sum); }

  struct Scale {
    T factor, inverse;  // powers of two
  };
  static CDIST_INLINE Scale scale(T largest) {
    const int exponent = min(max(unpack(largest).exponent, -Traits::kMaxExponent), +Traits::kMaxExponent);
    return {power_of_two(-exponent, T()), power_of_two(exponent, T())};
  }
  CDIST_INLINE T scaled_accumulate(T sum, T t, Scale by) const { return accumulate(sum, t * by.factor); }
  CDIST_INLINE T scaled_finalize(T sum, Scale by) const { return root(sum) * by.inverse; }

  // upstream * t / distance, in two factors that cannot leave the range.
  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    if (squared) return {{grad_output, T(2)}};
    if (distance == 0) return {{T(0), T(0)}};
    const T factor = scale(distance).factor;
    return {{fast_divide(grad_output, distance * factor), factor}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    return x == y ? sum : sum + weight.part[0] * ((x - y) * weight.part[1]);
  }
};

// p = inf: max |t|. Every coordinate that ties for the maximum gets the whole gradient.
template <class T>
struct Chebyshev {
  using Real = T;
  using Coefficient = GradCoefficient<T, 2>;
  static constexpr MetricKind kKind = MetricKind::chebyshev;
  static constexpr bool kAdds = false, kRescales = false;
  static constexpr int kRun = 1 << 30;

  CDIST_INLINE Chebyshev() {}
  CDIST_INLINE explicit Chebyshev(const MetricSpec&) {}
  CDIST_INLINE T accumulate(T largest, T t) const { return max_keeping_nan(largest, magnitude(t)); }
  CDIST_INLINE T finalize(T largest) const { return largest; }

  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    return {{distance == 0 ? T(0) : grad_output, distance}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    const T t = x - y;
    if (magnitude(t) == weight.part[1]) sum += weight.part[0] * with_sign_of(T(1), t);
    return sum;
  }
};

// Any other p: (sum |t|^p)^(1/p).
template <class T>
struct Minkowski {
  using Real = T;
  using Traits = RealTraits<T>;
  using Coefficient = GradCoefficient<T, 3>;
  static constexpr MetricKind kKind = MetricKind::minkowski;
  static constexpr bool kAdds = true, kRescales = true;
  static constexpr int kRun = 64;

  T p, inverse_p, p_minus_one;
  T lowest, highest, tiny_input = Traits::kInfinity;

  // The error of a logarithm grows with its size, so the plain sum serves only within so many binades of 1.
  explicit Minkowski(const MetricSpec& metric) {
    const double bounded = min(max(metric.p, 1e-30), 1e30);
    const double binades = sizeof(T) == 4 ? min(20 * max(bounded, 1.0), 100.0) : 900.0;
    p = T(bounded);
    inverse_p = T(1 / double(p));
    p_minus_one = T(bounded - 1);
    // Terms below the normal range are dropped, however many there are.
    lowest = T(exp2(-min(binades, Traits::kMaxExponent - 50.0)));
    highest = T(exp2(binades));
  }

  CDIST_INLINE T accumulate(T sum, T t) const { return sum + exp_two(p * log_two(magnitude(t))); }
  CDIST_INLINE T finalize(T sum) const { return exp_two(inverse_p * log_two_of_normal(sum)); }

  struct Scale {
    T largest;
    SplitLog<T> log;
  };
  static CDIST_INLINE Scale scale(T largest) { return {largest, SplitLog<T>::of(largest)}; }
  CDIST_INLINE T scaled_accumulate(T sum, T t, Scale by) const {
    return t == 0 ? sum : sum + exp_two(p * SplitLog<T>::of(magnitude(t)).below(by.log));
  }
  CDIST_INLINE T scaled_finalize(T sum, Scale by) const {
    // For a small p the factor alone can overflow where the product does not.
    const T growth = min(inverse_p * log_two_of_normal(sum), T(4 * Traits::kMaxExponent));
    const int whole = static_cast<int>(growth);
    const Unpacked<T> largest = unpack(by.largest);
    return times_power_of_two(largest.mantissa * exp_two(growth - whole), largest.exponent + whole);
  }

  // upstream * sign(t) * (|t| / distance)^(p - 1)
  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    const SplitLog<T> log = SplitLog<T>::of(distance);
    return {{is_finite(distance) ? grad_output : distance - distance, log.whole, log.fraction}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient weight) const {
    const T t = x - y;
    const T power = exp_two(p_minus_one * SplitLog<T>::of(magnitude(t)).below({weight.part[1], weight.part[2]}));
    return t == 0 ? sum : sum + weight.part[0] * with_sign_of(power, t);
  }
};

// The distance of a pair that was redone. Zero, inf and NaN need no sum: the largest difference is the answer.
template <class Metric, class T>
CDIST_INLINE T rescaled_distance(const Metric& metric, T largest, T scaled_sum) {
  return largest > 0 && is_finite(largest) ? metric.scaled_finalize(scaled_sum, Metric::scale(largest)) : largest;
}

// Calls visit(norm) with the struct for this metric.
template <class T, class Visit>
void with_metric(const MetricSpec& metric, Visit&& visit) {
  switch (metric.kind) {
    case MetricKind::hamming: return visit(Hamming<T>(metric));
    case MetricKind::manhattan: return visit(Manhattan<T>(metric));
    case MetricKind::euclidean: return visit(Euclidean<T>(metric));
    case MetricKind::chebyshev: return visit(Chebyshev<T>(metric));
    case MetricKind::minkowski: return visit(Minkowski<T>(metric));
  }
}

template <class Visit>
void with_metric(const Problem& problem, Visit&& visit) {
  if (problem.real == Dtype::float64) return with_metric<double>(problem.metric, visit);
  with_metric<float>(problem.metric, visit);
}

}  // namespace cdist
