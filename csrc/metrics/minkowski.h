// Any p: (sum |x - y|^p)^(1/p).
#pragma once

#include "metrics/base.h"

#ifdef CDIST_INSTRUCTION_SET
#include "simd/power.h"
#endif

namespace cdist {

template <class T>
struct Minkowski : MetricDefaults<T> {
  using Traits = RealTraits<T>;
  using Coefficient = GradCoefficient<T, 3>;
  using Merge = Minkowski<double>;
  using MetricDefaults<T>::kIsDouble;
  static constexpr bool kRescales = true, kHasLargeTile = false;
  static constexpr int kRun = 64, kStagedValues = 2;
  // The power function is many instructions, and in float64 it is an out-of-line call, so unroll less.
  static constexpr int kMainloopUnroll = kIsDouble ? 1 : 4, kGradientUnroll = 1, kMaxSkinnyRows = 1;
  static constexpr Work kTypicalWork = kIsDouble ? Work{120, 120, 150, 100} : Work{16, 24, 16, 25};
  static constexpr Work kWorstWork = kIsDouble ? Work{320, 450, 200, 200} : Work{43, 150, 24, 100};
  static constexpr double kMergeInstructions = 200, kCpuCost = 20;

  T p, inverse_p, p_minus_one;
  T lowest, highest, tiny_input = Traits::kInfinity;

  static bool matches(double) { return true; }

  // The error of a logarithm grows with its magnitude, so the unscaled sum is used only within `binades` binades of 1.
  explicit Minkowski(const MetricSpec& spec) {
    const double bounded = min(max(spec.p, 1e-30), 1e30);
    const double binades = kIsDouble ? 900.0 : min(20 * max(bounded, 1.0), 100.0);
    p = T(bounded);
    inverse_p = T(1 / double(p));
    p_minus_one = T(bounded - 1);
    // Subnormal terms are flushed to zero, so the sum must be far above them, however many there are.
    lowest = T(exp2(-min(binades, Traits::kMaxExponent - 50.0)));
    highest = T(exp2(binades));
  }

  CDIST_INLINE T accumulate(T sum, T x, T y) const { return sum + exp_two(p * log_two(magnitude(x - y))); }
  CDIST_INLINE T finalize(T sum) const { return exp_two(inverse_p * log_two_of_normal(sum)); }

  // The margins cover the errors of the powers, which are not monotonic, and those of the root.
  CDIST_INLINE T sum_bound(T distance) const {
    const T bound = exp_two(p * log_two(distance * T(1 + 0x1p-12)) + T(0x1p-10));
    return bound < highest / 2 ? max(bound, 2 * lowest) : Traits::kInfinity;
  }

  // For p >= 1 the power of a subnormal difference is flushed to zero anyway, so the logarithm may flush its input.
  struct WithoutSubnormals {
    T p;
    CDIST_INLINE T accumulate(T sum, T x, T y) const { return sum + exp_two(p * log_two_of_normal(magnitude(x - y))); }
  };
  template <class Visit>
  static CDIST_INLINE void with_fast_accumulate(const Minkowski& metric, Visit visit) {
    if constexpr (!kIsDouble) {
      if (metric.p >= 1) return visit(WithoutSubnormals{metric.p});
    }
    visit(metric);
  }

  struct Scale {
    T largest;
    SplitLog<T> log;
  };
  static CDIST_INLINE Scale scale(T largest) { return {largest, SplitLog<T>::of(largest)}; }
  CDIST_INLINE T scaled_accumulate(T sum, T x, T y, Scale by) const {
    return x - y == 0 ? sum : sum + exp_two(p * SplitLog<T>::of(magnitude(x - y)).below(by.log));
  }
  CDIST_INLINE T scaled_finalize(T sum, Scale by) const {
    // For a small p the factor alone can overflow where the product does not.
    const T growth = min(inverse_p * log_two_of_normal(sum), T(4 * Traits::kMaxExponent));
    const int whole = static_cast<int>(growth);
    const Unpacked<T> largest = unpack(by.largest);
    return times_power_of_two(largest.mantissa * exp_two(growth - whole), largest.exponent + whole);
  }

  // grad_output * sign(x - y) * (|x - y| / distance)^(p - 1)
  CDIST_INLINE Coefficient grad_coefficient(T grad_output, T distance) const {
    const SplitLog<T> log = SplitLog<T>::of(distance);
    return {{is_finite(distance) ? grad_output : distance - distance, log.whole, log.fraction}};
  }
  CDIST_INLINE T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    const T t = x - y;
    const T power =
        exp_two(p_minus_one * SplitLog<T>::of(magnitude(t)).below({coefficient.part[1], coefficient.part[2]}));
    return t == 0 ? sum : sum + coefficient.part[0] * with_sign_of(power, t);
  }
};

#ifdef __CUDACC__

template <class T>
struct FastPath<Minkowski<T>> : Minkowski<T> {
  using Coefficient = GradCoefficient<T, 2>;

  // For p this large, a ratio that underflows has a negligible power.
  __device__ __forceinline__ bool applies() const { return this->p >= T(1.25); }
  __device__ __forceinline__ Coefficient grad_coefficient(T grad_output, T distance) const {
    return distance == 0 ? Coefficient{{T(0), T(1)}} : Coefficient{{grad_output, fast_divide(T(1), distance)}};
  }
  __device__ __forceinline__ bool is_valid(Coefficient coefficient, T, T) const {
    const T inverse = coefficient.part[1];
    return is_finite(coefficient.part[0]) & (inverse >= RealTraits<T>::kMinNormal) & is_finite(inverse);
  }
  __device__ __forceinline__ T accumulate_gradient(T sum, T x, T y, Coefficient coefficient) const {
    const T ratio = at_most_one(magnitude(x - y) * coefficient.part[1]);
    return sum + times_sign_of(coefficient.part[0], x - y) * exp_two(this->p_minus_one * log_two_of_normal(ratio));
  }
};

#endif

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<Minkowski<T>> : VectorDefaults<Minkowski<T>> {
  using V = Vector<T>;
  using Log = VectorLog<T>;
  static constexpr int kTileRows = 2, kGradientVectors = 2, kChains = 2, kCoefficientParts = 3;

  CDIST_INLINE V accumulate(V sum, V x, V y) const {
    const V size = absolute(x - y);
    return sum + (ordinary(size) ? clamped_exp_two(this->scalar.p * Log::of(size).value()) : size);
  }
  CDIST_INLINE V finalize(V sum) const {
    const V exponent = this->scalar.inverse_p * Log::of(sum).value();
    return ordinary(sum) ? times_exp_two(splat(T(1)), exponent) : sum;
  }

  // Nonzero terms are clamped to the normal range, so a sum of 0 is always exact.
  CDIST_INLINE T tiny_input() const { return 0; }

  struct Rescaled : VectorDefaults<Minkowski<T>> {
    Log largest;
    CDIST_INLINE V accumulate(V sum, V x, V y) const {
      return sum + (x - y != 0 ? clamped_exp_two(this->scalar.p * Log::of(absolute(x - y)).below(largest)) : V{});
    }
  };
  CDIST_INLINE Rescaled rescaled(T largest) const { return {*this, Log::of(splat(largest))}; }

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* coefficient) const {
    const Log log = Log::of(distance);
    coefficient[0] = distance == 0 ? V{} : finite(distance) ? grad_output : distance - distance;
    coefficient[1] = log.whole;
    coefficient[2] = log.fraction;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V x, V y, const V* coefficient) const {
    const V t = x - y;
    const V exponent = this->scalar.p_minus_one * Log::of(absolute(t)).below({coefficient[1], coefficient[2]});
    return sum + times_exp_two(t != 0 ? times_sign_of(coefficient[0], t) : V{}, exponent);
  }

  // Zero, inf and NaN are their own powers.
  static CDIST_INLINE Mask<V> ordinary(V size) { return (size > 0) & (size <= RealTraits<T>::kMax); }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
