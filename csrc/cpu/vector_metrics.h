// The structs of norms.h with a vector in place of each number. Their constants and the rules for using them are there.
//
// weigh() fills kCoefficientParts vectors, and pull() takes them with x - y. A quick form has a cheaper pull, which is
// right wherever serves() says so. There the full form gives the same bits, so it does not matter which pairs share a
// block.
#pragma once

#include "metrics/metrics.h"
#include "simd/power.h"
#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class Metric>
struct VectorForm {
  using Real = typename Metric::Real;
  static constexpr bool kAdds = Metric::kAdds, kRescales = Metric::kRescales;
  static constexpr int kRun = Metric::kRun;
  // The register tiles: the rows of forward's, and the vectors of backward's.
  static constexpr int kTileRows = kRegisters / 4, kGradientVectors = kRegisters / 4;
  // Backward keeps so many sums for each vector, which take the columns in turn. Two halve both the wait and the error.
  static constexpr int kChains = 1;
  static constexpr bool kHasFastPath = false, kIsFastPath = false, kBoundByLoads = false;

  Metric scalar;

  // A pair with a sum above this is farther than `distance`, even if redone. A bound of inf or NaN rules out nothing.
  CDIST_INLINE Real sum_bound(Real distance) const { return kRescales ? RealTraits<Real>::kInfinity : distance; }
};

template <class T>
struct VectorHamming : VectorForm<Hamming<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 0;

  CDIST_INLINE V accumulate(V sum, V t) const { return sum + (absolute(t) > 0 ? splat(T(1)) : absolute(t)); }
  CDIST_INLINE V finalize(V sum) const { return sum; }
};

template <class T>
struct VectorFastManhattan : VectorForm<Manhattan<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 1, kChains = 2;
  static constexpr bool kIsFastPath = true;

  CDIST_INLINE void grad_coefficient(V grad_output, V, V* weight) const { weight[0] = grad_output * T(0.5); }
  CDIST_INLINE Mask<V> is_valid(V weight, V grad_output, V) const {
    return finite(weight) & (weight + weight == grad_output);
  }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const {
    return multiply_add(weight[0], twice_sign(t), sum);
  }
};

template <class T>
struct VectorManhattan : VectorForm<Manhattan<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 1, kChains = VectorFastManhattan<T>::kChains;
  static constexpr bool kHasFastPath = kHasSignInstruction<T>;

  CDIST_INLINE V accumulate(V sum, V t) const { return sum + absolute(t); }
  CDIST_INLINE V finalize(V sum) const { return sum; }

  CDIST_INLINE VectorFastManhattan<T> fast() const { return {*this}; }
  CDIST_INLINE void grad_coefficient(V grad_output, V, V* weight) const { weight[0] = grad_output; }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const {
    return sum + (t != 0 ? times_sign_of(weight[0], t) : V{});
  }
};

template <class T>
struct VectorFastEuclidean : VectorForm<Euclidean<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 1, kChains = 2;
  static constexpr bool kIsFastPath = true, kBoundByLoads = true;

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* weight) const {
    weight[0] = this->scalar.squared ? grad_output + grad_output : distance == 0 ? V{} : grad_output / distance;
  }
  CDIST_INLINE Mask<V> is_valid(V weight, V grad_output, V distance) const {
    if (this->scalar.squared) return finite(weight);
    return finite(weight) & ((absolute(weight) >= RealTraits<T>::kMinNormal) | (grad_output == 0) | (distance == 0));
  }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const { return multiply_add(weight[0], t, sum); }
};

template <class T>
struct VectorEuclidean : VectorForm<Euclidean<T>> {
  using V = Vector<T>;
  using Traits = RealTraits<T>;
  static constexpr int kTileRows = kRegisters == 16 ? 6 : 8;
  static constexpr int kCoefficientParts = 2, kChains = VectorFastEuclidean<T>::kChains;
  static constexpr bool kHasFastPath = true;

  CDIST_INLINE V accumulate(V sum, V t) const { return multiply_add(t, t, sum); }
  CDIST_INLINE V finalize(V sum) const { return this->scalar.squared ? sum : square_root(sum); }

  // The margin covers the rounding of the square and the root. Near overflow, a sum of inf may yet be the nearer.
  CDIST_INLINE T sum_bound(T distance) const {
    if (this->scalar.squared) return distance;
    const T bound = distance * distance * T(1 + 0x1p-20);
    return bound < Traits::kMax / 2 ? max(bound, this->scalar.lowest) : Traits::kInfinity;
  }

  CDIST_INLINE T lowest() const { return this->scalar.lowest; }
  CDIST_INLINE T tiny_input() const { return this->scalar.squared ? 0 : this->scalar.tiny_input; }

  struct Rescaled : VectorForm<Euclidean<T>> {
    T factor;
    CDIST_INLINE V accumulate(V sum, V t) const { return multiply_add(t * factor, t * factor, sum); }
  };
  CDIST_INLINE Rescaled rescaled(T largest) const { return {*this, Euclidean<T>::scale(largest).factor}; }

  CDIST_INLINE VectorFastEuclidean<T> fast() const { return {*this}; }
  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* weight) const {
    V fast_weight;
    fast().grad_coefficient(grad_output, distance, &fast_weight);
    const Mask<V> valid = fast().is_valid(fast_weight, grad_output, distance);
    const V binade = V(Bits<V>(distance) & Bits<V>(splat(Traits::kInfinity)));
    const V factor = 1 / min(max(binade, splat(Traits::kMinNormal)), splat(1 / Traits::kMinNormal));
    weight[0] = valid ? fast_weight : this->scalar.squared ? grad_output : grad_output / (distance * factor);
    weight[1] = valid ? splat(T(1)) : this->scalar.squared ? splat(T(2)) : factor;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const {
    return multiply_add(t != 0 ? weight[0] : V{}, t * weight[1], sum);
  }
};

template <class T>
struct VectorChebyshev : VectorForm<Chebyshev<T>> {
  using V = Vector<T>;
  static constexpr int kCoefficientParts = 2;

  // As integers, magnitudes keep their order and NaN is above them all. Few CPUs have a 64-bit integer maximum, so
  // doubles take in the bits of a NaN instead.
  CDIST_INLINE V accumulate(V largest, V t) const {
    if constexpr (sizeof(T) == 4) return V(max(Mask<V>(largest), Mask<V>(absolute(t))));
    return V(Bits<V>(max(largest, absolute(t))) | Bits<V>(t != t ? absolute(t) : V{}));
  }
  CDIST_INLINE V finalize(V largest) const { return largest; }

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* weight) const {
    weight[0] = distance == 0 ? V{} : grad_output;
    weight[1] = distance;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const {
    return sum + (absolute(t) == weight[1] ? times_sign_of(weight[0], t) : V{});
  }
};

template <class T>
struct VectorMinkowski : VectorForm<Minkowski<T>> {
  using V = Vector<T>;
  using Log = VectorLog<T>;
  static constexpr int kTileRows = 2, kGradientVectors = 2, kChains = 2, kCoefficientParts = 3;

  CDIST_INLINE V accumulate(V sum, V t) const {
    const V size = absolute(t);
    return sum + (ordinary(size) ? clamped_exp_two(this->scalar.p * Log::of(size).value()) : size);
  }
  CDIST_INLINE V finalize(V sum) const {
    const V exponent = this->scalar.inverse_p * Log::of(sum).value();
    return ordinary(sum) ? times_exp_two(splat(T(1)), exponent) : sum;
  }

  CDIST_INLINE T lowest() const { return this->scalar.lowest; }
  // A term never underflows below the smallest normal number, so a sum of 0 is always exact.
  CDIST_INLINE T tiny_input() const { return 0; }

  struct Rescaled : VectorForm<Minkowski<T>> {
    Log largest;
    CDIST_INLINE V accumulate(V sum, V t) const {
      return sum + (t != 0 ? clamped_exp_two(this->scalar.p * Log::of(absolute(t)).below(largest)) : V{});
    }
  };
  CDIST_INLINE Rescaled rescaled(T largest) const { return {*this, Log::of(splat(largest))}; }

  CDIST_INLINE void grad_coefficient(V grad_output, V distance, V* weight) const {
    const Log log = Log::of(distance);
    weight[0] = distance == 0 ? V{} : finite(distance) ? grad_output : distance - distance;
    weight[1] = log.whole;
    weight[2] = log.fraction;
  }
  CDIST_INLINE V accumulate_gradient(V sum, V t, const V* weight) const {
    const V exponent = this->scalar.p_minus_one * Log::of(absolute(t)).below({weight[1], weight[2]});
    return sum + times_exp_two(t != 0 ? times_sign_of(weight[0], t) : V{}, exponent);
  }

  // Zero, inf and NaN are their own powers.
  static CDIST_INLINE Mask<V> ordinary(V size) { return (size > 0) & (size <= RealTraits<T>::kMax); }
};

template <class T>
CDIST_INLINE VectorHamming<T> vector_form(const Hamming<T>& metric) {
  return {{metric}};
}
template <class T>
CDIST_INLINE VectorManhattan<T> vector_form(const Manhattan<T>& metric) {
  return {{metric}};
}
template <class T>
CDIST_INLINE VectorEuclidean<T> vector_form(const Euclidean<T>& metric) {
  return {{metric}};
}
template <class T>
CDIST_INLINE VectorChebyshev<T> vector_form(const Chebyshev<T>& metric) {
  return {{metric}};
}
template <class T>
CDIST_INLINE VectorMinkowski<T> vector_form(const Minkowski<T>& metric) {
  return {{metric}};
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
