// The arithmetic of the profiles, for both devices. V is a scalar or a vector, and Math holds its special functions.
//
// With s = |a - b| / lengthscale, a kernel K(s) has the slope -K'(s) / s. Its derivative by a coordinate of a is
// -slope (a - b) / lengthscale^2, and by the lengthscale it is slope s^2 / lengthscale. So only matern12 divides by s.
// The exponential profile is exp(bias - scale d - reference), and is its own slope.
#pragma once

#include "core/reduction.h"

namespace cdist {

inline constexpr double kLogTwoOfE = 1.442695040888963407360;

// The online maximum of logsumexp moves its reference only when an exponent passes it by this much. Each move rounds
// the sum, but also shrinks all earlier errors by e^4, so they do not add up on sorted data.
inline constexpr int kMaxExcess = 4;
inline constexpr int kMaxTerm = 55;  // e^kMaxExcess, rounded up

template <class Math, class V>
CDIST_INLINE V natural_exp(V a) {
  return Math::exp_two(a * Math::splat(kLogTwoOfE));
}

// The constants of one matrix of a job. Its functions take q, a distance in the form that the profile reads: a square
// for the kernels, which `unit` squared turns into s^2, and d for the exponential profile.
template <class T>
struct ProfileConstants {
  enum class Form { gaussian, matern, matern_over_s, exponential };

  // A Matern kernel moves this power of two from its polynomial to its exponential, which would otherwise underflow
  // before their product does.
  static constexpr int kShift = sizeof(T) == 4 ? 12 : 18;

  const T* scales;
  bool per_feature;
  Form form;
  // Whether differences must be multiplied by weight(k) before they are squared. Scaling the points themselves would
  // round away the differences of offset data.
  bool weighs_differences;
  T inverse_lengthscale, unit, rate;
  T polynomial[3];

  ProfileConstants() = default;
  CDIST_INLINE ProfileConstants(const PairTerms& terms, int64_t batch, bool is_slope)
      : ProfileConstants(terms.profile, terms.start<T>(terms.scale, batch), terms.per_feature, terms.matrix.data,
                         is_slope) {}
  CDIST_INLINE ProfileConstants(Profile profile, const T* scales, bool per_feature, bool reads_matrix, bool is_slope)
      : scales(scales),
        per_feature(per_feature),
        form(Form::exponential),
        weighs_differences(false),
        inverse_lengthscale(1),
        unit(1),
        rate(0),
        polynomial{1, 0, 0} {
    if (profile == Profile::exponential) {
      rate = -scales[0];
      return;
    }
    form = Form::matern;
    // With a moderate lengthscale, the square of a distance leaves the range only where that no longer matters.
    if (!per_feature) unit = inverse_lengthscale = magnitude(weight(0));
    weighs_differences = per_feature || reads_matrix || !(unit >= T(0x1p-20) && unit <= T(0x1p20));
    if (weighs_differences) unit = 1;
    if (profile == Profile::rbf) {
      form = Form::gaussian;
      rate = T(-kLogTwoOfE / 2) * unit * unit;
    } else if (profile == Profile::matern12) {
      if (is_slope) form = Form::matern_over_s;
      rate = unit;
    } else if (profile == Profile::matern32) {
      rate = T(1.732050807568877293527) * unit;
      polynomial[0] = is_slope ? 3 : 1;
      polynomial[1] = is_slope ? 0 : 1;
    } else {
      rate = T(2.236067977499789696409) * unit;
      polynomial[0] = polynomial[1] = is_slope ? T(5.0 / 3) : 1;
      polynomial[2] = is_slope ? 0 : T(1.0 / 3);
    }
    for (T& coefficient : polynomial) coefficient *= T(1) / (1 << kShift);
  }

  CDIST_INLINE bool is_exponential() const { return form == Form::exponential; }

  CDIST_INLINE T weight(int64_t k) const {
    if (is_exponential()) return 1;
    const T inverse = 1 / scales[per_feature ? k : 0];
    return with_sign_of(min(magnitude(inverse), +RealTraits<T>::kMax), inverse);
  }

  // A matrix of plain distances must be multiplied by weight(0) and squared, to give q.
  CDIST_INLINE bool squares_matrix() const { return !is_exponential() && !per_feature; }

  // What a finished sum is multiplied by. `is_weighed` says that the differences in its terms were.
  CDIST_INLINE T final_factor(Summand summand, int64_t k, bool is_weighed) const {
    if (summand == Summand::scale_derivative) return is_exponential() ? -1 : unit * unit * weight(0);
    if (summand == Summand::gradient) return is_exponential() ? 2 * rate : is_weighed ? -weight(k) : -unit * unit;
    return summand == Summand::moment ? weight(k) : 1;
  }

  template <class Math, class V>
  CDIST_INLINE V gaussian(V q) const {
    return Math::exp_two(q * Math::splat(rate));
  }

  template <class Math, class V>
  CDIST_INLINE V matern(V q) const {
    // Far beyond where the exponential is 0, the polynomial would overflow.
    const V r = Math::at_most(Math::root(q) * Math::splat(rate), Math::splat(1024));
    const V inner = Math::multiply_add(r, Math::splat(polynomial[2]), Math::splat(polynomial[1]));
    const V exponent = Math::multiply_add(r, Math::splat(-kLogTwoOfE), Math::splat(kShift));
    return Math::multiply_add(r, inner, Math::splat(polynomial[0])) * Math::exp_two(exponent);
  }

  // The slope of matern12, which is 0 at equal rows, as the gradient of a distance is.
  template <class Math, class V>
  CDIST_INLINE V matern_over_s(V q) const {
    const V s = Math::root(q) * Math::splat(rate);
    const V slope = Math::divide(natural_exp<Math>(-s), s);  // before the choice, which then takes no branch
    return q < Math::splat(RealTraits<T>::kMinNormal) ? V{} : slope;
  }

  // Backward must get the same bits as forward, since a large scale amplifies any difference without bound.
  template <class Math, class V>
  CDIST_INLINE V exponent(V q, V bias) const {
    return Math::multiply_add(q, Math::splat(rate), bias);
  }

  // The derivative by the unsquared distance, from the slope. That distance is `root` if the exponential is `squared`.
  template <class Math, class V>
  CDIST_INLINE V distance_derivative(V slope, V root, bool squared) const {
    const V finite_root = Math::at_most(root, Math::splat(RealTraits<T>::kMax));
    if (is_exponential()) return (squared ? slope * finite_root * Math::splat(2) : slope) * Math::splat(rate);
    const V inverse = Math::splat(inverse_lengthscale);
    return -(slope * Math::at_most(finite_root * inverse, Math::splat(RealTraits<T>::kMax))) * inverse;
  }
};

}  // namespace cdist
