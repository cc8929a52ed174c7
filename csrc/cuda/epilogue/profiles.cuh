// Turns a register tile of distances into the terms of a reduction.
#pragma once

#include "core/profiles.h"

namespace cdist::cuda {

template <class T>
struct ScalarMath {
  static CDIST_INLINE T splat(T a) { return a; }
  static CDIST_INLINE T multiply_add(T a, T b, T c) { return fma(a, b, c); }
  static CDIST_INLINE T root(T a) { return cdist::root(a); }
  static CDIST_INLINE T divide(T a, T b) {
    const T quotient = fast_divide(a, b);
    return is_finite(b) ? quotient : a;  // a is then 0 or NaN
  }
  static CDIST_INLINE T at_most(T a, T bound) { return min(a, bound); }  // keeps a NaN
  static CDIST_INLINE T exp_two(T a) { return cdist::exp_two(a); }
};

template <int kRows, int kCols, class Visit>
__device__ __forceinline__ void for_each_pair(Visit visit) {
#pragma unroll
  for (int c = 0; c < kCols; ++c) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) visit(r, c);
  }
}

// `form` is the profile's, which the caller may know as a constant. If not, it costs one branch for a tile. Only the
// exponential form calls other_offset(c).
template <class T, int kRows, int kCols, class Offset>
__device__ __forceinline__ void apply_profile(const ProfileConstants<T>& profile,
                                              typename ProfileConstants<T>::Form form, const T (&q)[kRows][kCols],
                                              T (&terms)[kRows][kCols], bool owns_x1, const T (&own_offsets)[kRows],
                                              Offset other_offset) {
  using Math = ScalarMath<T>;
  using Form = typename ProfileConstants<T>::Form;
  const auto fill = [&](auto term) { for_each_pair<kRows, kCols>([&](int r, int c) { terms[r][c] = term(r, c); }); };
  const auto softmax = [&](T distance, T bias, T reference) {
    return natural_exp<Math>(profile.template exponent<Math>(distance, bias) - reference);
  };
  if (form == Form::gaussian) {
    fill([&](int r, int c) { return profile.template gaussian<Math>(q[r][c]); });
  } else if (form == Form::exponential && owns_x1) {
    fill([&](int r, int c) { return softmax(q[r][c], other_offset(c), own_offsets[r]); });
  } else if (form == Form::exponential) {
    fill([&](int r, int c) { return softmax(q[r][c], own_offsets[r], other_offset(c)); });
  } else if (form == Form::matern) {
    fill([&](int r, int c) { return profile.template matern<Math>(q[r][c]); });
  } else {
    fill([&](int r, int c) { return profile.template matern_over_s<Math>(q[r][c]); });
  }
}

}  // namespace cdist::cuda
