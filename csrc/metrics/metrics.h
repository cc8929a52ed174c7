// One struct for each norm, shared by the CPU and CUDA kernels. t is a difference of coordinates, x - y.
//
// Forward:   sum = step(sum, t) for every feature, then distance = finish(sum).
//            kAdds: step adds, so long rows are summed in runs of kRun features (see fold).
//            kRescales: a sum outside [lowest, highest] may have over- or underflowed. Such a pair is redone with
//            scale(largest |t|), scaled_step and scaled_finish. A sum of 0 is exact unless the rows hold a nonzero
//            coordinate below tiny_input.
// Backward:  gradient = pull(gradient, x, y, weigh(upstream, distance)) for every pair.
#pragma once

#include "core/problem.h"
#include "core/real.h"

namespace cdist {

// Gradients are summed in runs of so many pairs.
inline constexpr int kGradientRun = 64;

// What backward needs to know of one pair.
template <class T, int kParts>
struct Weight {
  static constexpr int kSize = kParts;
  T part[kParts];
};

// p = 0: the number of unequal coordinates. Its gradient is zero.
template <class T>
struct Hamming {
  using Real = T;
  static constexpr NormKind kKind = NormKind::hamming;
  static constexpr bool kAdds = true, kRescales = false;
  static constexpr int kRun = 4096;

  CDIST_INLINE explicit Hamming(const Metric&) {}
  CDIST_INLINE T step(T sum, T t) const { return sum + (magnitude(t) > 0 ? T(1) : magnitude(t)); }
  CDIST_INLINE T finish(T sum) const { return sum; }
};

// p = 1: sum |t|.
template <class T>
struct Manhattan {
  using Real = T;
  using PairWeight = Weight<T, 1>;
  static constexpr NormKind kKind = NormKind::manhattan;
  static constexpr bool kAdds = true, kRescales = false;
  static constexpr int kRun = 128;

  CDIST_INLINE explicit Manhattan(const Metric&) {}
  CDIST_INLINE T step(T sum, T t) const { return sum + magnitude(t); }
  CDIST_INLINE T finish(T sum) const { return sum; }

  CDIST_INLINE PairWeight weigh(T upstream, T) const { return {{upstream}}; }
  CDIST_INLINE T pull(T sum, T x, T y, PairWeight weight) const {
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
  using PairWeight = Weight<T, 2>;
  static constexpr NormKind kKind = NormKind::euclidean;
  static constexpr bool kAdds = true, kRescales = true;
  static constexpr int kRun = 128;

  bool squared;
  T lowest, highest, tiny_input = Traits::kTinyInput;

  // A square that leaves the range is the right answer, so only roots are redone.
  CDIST_INLINE explicit Euclidean(const Metric& metric)
      : squared(metric.squared),
        lowest(squared ? T(0) : Traits::kLeastSafeSum),
        highest(squared ? Traits::kInfinity : Traits::kMax) {}

  CDIST_INLINE T step(T sum, T t) const { return sum + t * t; }
  CDIST_INLINE T finish(T sum) const { return squared ? sum : root(sum); }

  struct Scale {
    T factor, inverse;  // powers of two
  };
  static CDIST_INLINE Scale scale(T largest) {
    const int exponent = lesser(greater(unpack(largest).exponent, -Traits::kMaxExponent), +Traits::kMaxExponent);
    return {power_of_two(-exponent, T()), power_of_two(exponent, T())};
  }
  CDIST_INLINE T scaled_step(T sum, T t, Scale by) const { return step(sum, t * by.factor); }
  CDIST_INLINE T scaled_finish(T sum, Scale by) const { return root(sum) * by.inverse; }

  // upstream * t / distance, in two factors that cannot leave the range.
  CDIST_INLINE PairWeight weigh(T upstream, T distance) const {
    if (squared) return {{upstream, T(2)}};
    if (distance == 0) return {{T(0), T(0)}};
    const T factor = scale(distance).factor;
    return {{quick_quotient(upstream, distance * factor), factor}};
  }
  CDIST_INLINE T pull(T sum, T x, T y, PairWeight weight) const {
    return x == y ? sum : sum + weight.part[0] * ((x - y) * weight.part[1]);
  }
};

// p = inf: max |t|. Every coordinate that ties for the maximum gets the whole gradient.
template <class T>
struct Chebyshev {
  using Real = T;
  using PairWeight = Weight<T, 2>;
  static constexpr NormKind kKind = NormKind::chebyshev;
  static constexpr bool kAdds = false, kRescales = false;
  static constexpr int kRun = 1 << 30;

  CDIST_INLINE Chebyshev() {}
  CDIST_INLINE explicit Chebyshev(const Metric&) {}
  CDIST_INLINE T step(T largest, T t) const { return max_keeping_nan(largest, magnitude(t)); }
  CDIST_INLINE T finish(T largest) const { return largest; }

  CDIST_INLINE PairWeight weigh(T upstream, T distance) const { return {{distance == 0 ? T(0) : upstream, distance}}; }
  CDIST_INLINE T pull(T sum, T x, T y, PairWeight weight) const {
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
  using PairWeight = Weight<T, 3>;
  static constexpr NormKind kKind = NormKind::minkowski;
  static constexpr bool kAdds = true, kRescales = true;
  static constexpr int kRun = 64;

  T p, inverse_p, p_minus_one;
  T lowest, highest, tiny_input = Traits::kInfinity;

  // The error of a logarithm grows with its size, so the plain sum serves only within so many binades of 1.
  explicit Minkowski(const Metric& metric) {
    const double bounded = lesser(greater(metric.p, 1e-30), 1e30);
    const double binades = sizeof(T) == 4 ? lesser(20 * greater(bounded, 1.0), 100.0) : 900.0;
    p = T(bounded);
    inverse_p = T(1 / double(p));
    p_minus_one = T(bounded - 1);
    // Terms below the normal range are dropped, however many there are.
    lowest = T(exp2(-lesser(binades, Traits::kMaxExponent - 50.0)));
    highest = T(exp2(binades));
  }

  CDIST_INLINE T step(T sum, T t) const { return sum + exp_two(p * log_two(magnitude(t))); }
  CDIST_INLINE T finish(T sum) const { return exp_two(inverse_p * log_two_of_normal(sum)); }

  struct Scale {
    T largest;
    SplitLog<T> log;
  };
  static CDIST_INLINE Scale scale(T largest) { return {largest, SplitLog<T>::of(largest)}; }
  CDIST_INLINE T scaled_step(T sum, T t, Scale by) const {
    return t == 0 ? sum : sum + exp_two(p * SplitLog<T>::of(magnitude(t)).below(by.log));
  }
  CDIST_INLINE T scaled_finish(T sum, Scale by) const {
    // For a small p the factor alone can overflow where the product does not.
    const T growth = lesser(inverse_p * log_two_of_normal(sum), T(4 * Traits::kMaxExponent));
    const int whole = static_cast<int>(growth);
    const Unpacked<T> largest = unpack(by.largest);
    return times_power_of_two(largest.mantissa * exp_two(growth - whole), largest.exponent + whole);
  }

  // upstream * sign(t) * (|t| / distance)^(p - 1)
  CDIST_INLINE PairWeight weigh(T upstream, T distance) const {
    const SplitLog<T> log = SplitLog<T>::of(distance);
    return {{is_finite(distance) ? upstream : distance - distance, log.whole, log.fraction}};
  }
  CDIST_INLINE T pull(T sum, T x, T y, PairWeight weight) const {
    const T t = x - y;
    const T power = exp_two(p_minus_one * SplitLog<T>::of(magnitude(t)).below({weight.part[1], weight.part[2]}));
    return t == 0 ? sum : sum + weight.part[0] * with_sign_of(power, t);
  }
};

// The distance of a pair that was redone. Zero, inf and NaN need no sum: the largest difference is the answer.
template <class Norm, class T>
CDIST_INLINE T rescaled_distance(const Norm& norm, T largest, T scaled_sum) {
  return largest > 0 && is_finite(largest) ? norm.scaled_finish(scaled_sum, Norm::scale(largest)) : largest;
}

// Calls visit(norm) with the struct for this metric.
template <class T, class Visit>
void with_norm(const Metric& metric, Visit&& visit) {
  switch (metric.kind) {
    case NormKind::hamming: return visit(Hamming<T>(metric));
    case NormKind::manhattan: return visit(Manhattan<T>(metric));
    case NormKind::euclidean: return visit(Euclidean<T>(metric));
    case NormKind::chebyshev: return visit(Chebyshev<T>(metric));
    case NormKind::minkowski: return visit(Minkowski<T>(metric));
  }
}

template <class Visit>
void with_norm(const Problem& problem, Visit&& visit) {
  if (problem.real == Dtype::float64) return with_norm<double>(problem.metric, visit);
  with_norm<float>(problem.metric, visit);
}

}  // namespace cdist
