// The inner product, for searches. The sum is its negative, so that the largest product is the nearest.
//
// Searches order distances by their bits, and need them not to be negative. So the distance here is a code that rises
// with the sum. It gives up the sum's last bit to hold its sign, and core/forms.h turns it back into the product.
#pragma once

#include "core/forms.h"
#include "metrics/base.h"

namespace cdist {

template <class T>
struct InnerProduct : MetricDefaults<T> {
  // Python derives the gradient from that of squared distances.
  static constexpr bool kHasSignedSums = true, kHasGradient = false, kGradientReadsDistances = false;
  static constexpr bool kHasGemmBounds = true;
  static constexpr Work kTypicalWork{1, 8, 4, 12}, kWorstWork{1.5, 16, 6, 40};
  static constexpr double kCpuCost = 0.6;

  static bool matches(double p) { return p == kInnerProductP; }
  CDIST_INLINE explicit InnerProduct(const MetricSpec&) {}

  CDIST_INLINE T accumulate(T sum, T x, T y) const { return add_product(sum, -x, y); }
  // A sum of these terms, in any order that the kernels use, is no larger than that of accumulate in any other.
  CDIST_INLINE T accumulate_lower_bound(T sum, T x, T y) const {
    constexpr T kMargin = sizeof(T) == 4 ? 0x1p-15 : 0x1p-44;
    const T product = x * y;
    return sum - product * (product > 0 ? 1 + kMargin : 1 - kMargin);
  }
  CDIST_INLINE T finalize(T sum) const { return code_of_signed(sum); }
  CDIST_INLINE T sum_bound(T code) const {
    return is_finite(code) ? signed_of_code(from_bits(bits_of(code) + 1)) : RealTraits<T>::kInfinity;
  }
};

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<InnerProduct<T>> : VectorDefaults<InnerProduct<T>> {
  using V = Vector<T>;
  static constexpr int kTileRows = kRegisters == 16 ? 6 : 8;

  CDIST_INLINE V accumulate(V sum, V x, V y) const { return multiply_subtract(x, y, sum); }
  CDIST_INLINE V finalize(V sum) const {
    const Bits<V> size = Bits<V>(absolute(sum)) >> 1, zero = Bits<V>(splat(RealTraits<T>::kInfinity)) >> 1;
    return sum != sum ? sum : V(sum < 0 ? zero - size : zero + size);
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
