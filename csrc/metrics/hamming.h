// p = 0: the number of unequal coordinates. Its gradient is zero.
#pragma once

#include "metrics/base.h"

namespace cdist {

template <class T>
struct Hamming : MetricDefaults<T> {
  static constexpr int kRun = 4096;
  static constexpr bool kHasGradient = false, kGradientReadsDistances = false, kHasLargeTile = false;
  static constexpr Work kTypicalWork{4, 4, 4, 12}, kWorstWork{6, 12, 6, 40};

  static bool matches(double p) { return p == 0; }
  CDIST_INLINE explicit Hamming(const MetricSpec&) {}

  CDIST_INLINE T accumulate(T sum, T x, T y) const { return sum + (magnitude(x - y) > 0 ? T(1) : magnitude(x - y)); }
};

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

template <class T>
struct Vectorized<Hamming<T>> : VectorDefaults<Hamming<T>> {
  using V = Vector<T>;

  CDIST_INLINE V accumulate(V sum, V x, V y) const {
    return sum + (absolute(x - y) > 0 ? splat(T(1)) : absolute(x - y));
  }
};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
