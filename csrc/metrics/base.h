// The interface of a metric, and its defaults. x and y are one coordinate of each row of a pair.
//
// Forward:   sum = accumulate(sum, x, y) for every feature, then distance = finalize(sum).
// Backward:  gradient = accumulate_gradient(gradient, x, y, grad_coefficient(grad_output, distance)) for every pair.
// Dispatch:  static bool matches(double p).
// Cost:      kTypicalWork and kWorstWork. The limit on launch time relies on kWorstWork.
//
// The struct itself is the scalar form, which the CUDA kernels use. Its header also holds the CPU's SIMD form.
#pragma once

#include "core/problem.h"
#include "core/real.h"

#ifdef CDIST_INSTRUCTION_SET
#include "simd/vector.h"
#endif

namespace cdist {

// Gradients are summed in runs of this many pairs (see compensated_add).
inline constexpr int kGradientRun = 64;

// The per-pair values that backward computes once and then uses for every feature.
template <class T, int kParts>
struct GradCoefficient {
  static constexpr int kSize = kParts;
  T part[kParts];
};

// GPU instruction counts per lane, in the computing type. A special-function instruction counts as 8.
struct Work {
  double accumulate, finalize;        // forward: per pair and feature, and per pair
  double gradient, grad_coefficient;  // backward: likewise
};

// Several kernels must get the same bits. Left to itself, nvcc may round either product of a * a + b * b.
template <class T>
CDIST_INLINE T add_product(T sum, T a, T b) {
#ifdef __CUDA_ARCH__
  return fma(a, b, sum);
#else
  return sum + a * b;
#endif
}

// Merges partial results by adding them.
struct Sum {
  static constexpr bool kAdds = true, kRescales = false;

  CDIST_INLINE explicit Sum(const MetricSpec&) {}
  CDIST_INLINE double accumulate(double sum, double partial, double) const { return sum + partial; }
};

template <class T>
struct MetricDefaults {
  using Real = T;
  static constexpr bool kIsDouble = sizeof(T) == 8;

  // Whether accumulate adds. If so, long rows are summed in runs of kRun features (see compensated_add). If not, it
  // takes a maximum.
  static constexpr bool kAdds = true;
  static constexpr int kRun = 128;
  // Whether a sum outside [lowest, highest] may have overflowed or underflowed. Such a pair is recomputed with
  // scale(largest difference), scaled_accumulate and scaled_finalize. A sum of 0 is exact unless the rows hold a
  // nonzero coordinate below tiny_input.
  static constexpr bool kRescales = false;
  // Whether a sum can be negative. Such sums are never split, and are compared as bits only once they are finalized.
  static constexpr bool kHasSignedSums = false;
  // Split-K: accumulates the distances over parts of the features, as differences from 0, into the whole distance.
  using Merge = Sum;

  static constexpr bool kHasGradient = true, kGradientReadsDistances = true;
  // The number of values that gradient_tiles stages per pair. It must cover the fast path's coefficient, and half of
  // the metric's general one.
  static constexpr int kStagedValues = 1;
  // Whether the GEMM kernels and gradient_low_dim apply.
  static constexpr bool kIsEuclidean = false;
  // Whether group_min_gemm can bound the sums of a search.
  static constexpr bool kHasGemmBounds = false;
  // The largest register tile pays off only if accumulate is two float32 instructions.
  static constexpr bool kHasLargeTile = !kIsDouble;
  static constexpr int kMainloopUnroll = 8, kGradientUnroll = 4;
  static constexpr int kMaxSkinnyRows = 8;  // the most rows that one thread of distance_skinny takes
  static constexpr double kMergeInstructions = 20;
  static constexpr double kCpuCost = 1;  // per feature, relative to the cheapest metric

  // False if finalize would change nothing.
  CDIST_INLINE bool needs_finalize() const { return true; }
  CDIST_INLINE T finalize(T sum) const { return sum; }
  // A pair whose sum exceeds this is farther than `distance`, even if recomputed. Inf or NaN rules out nothing.
  CDIST_INLINE T sum_bound(T distance) const { return distance; }
  // A pair whose sum is at most this is no farther than `distance`. A negative number says nothing.
  CDIST_INLINE T inner_sum_bound(T) const { return -1; }
  // Whether a distance is at least as large as each of its differences. Only trees ask, and only for p >= 1.
  CDIST_INLINE bool bounds_differences() const { return true; }

  // Calls visit with the fastest variant whose accumulate is bitwise equal to the metric's.
  template <class Metric, class Visit>
  static CDIST_INLINE void with_fast_accumulate(const Metric& metric, Visit visit) {
    visit(metric);
  }
};

// The distance of a recomputed pair. Zero, inf and NaN need no sum: the largest difference is the answer.
template <class Metric, class T>
CDIST_INLINE T rescaled_distance(const Metric& metric, T largest, T scaled_sum) {
  return largest > 0 && is_finite(largest) ? metric.scaled_finalize(scaled_sum, Metric::scale(largest)) : largest;
}

#ifdef __CUDACC__

// An optional form of the gradient without branches or predicates, which is correct for the pairs that is_valid
// accepts. A step with any other pair falls back to the metric itself.
template <class Metric>
struct FastPath : Metric {
  __device__ __forceinline__ bool applies() const { return true; }
  template <class... Pair>
  __device__ __forceinline__ bool is_valid(Pair...) const {
    return true;
  }
};

// Whether a fast path also checks each coordinate, with is_valid_x and is_valid_y.
template <class Rule>
inline constexpr bool kLimitsCoordinates = false;

#endif

}  // namespace cdist

#ifdef CDIST_INSTRUCTION_SET
namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The SIMD form of a metric, with a vector in place of each scalar. grad_coefficient fills kCoefficientParts vectors. A
// fast path has a cheaper accumulate_gradient, which is correct wherever is_valid holds. The general form gives the
// same bits there, so the result does not depend on which pairs share a block.
template <class Metric>
struct Vectorized;

template <class Metric>
struct VectorDefaults {
  using Real = typename Metric::Real;
  using V = Vector<Real>;
  static constexpr bool kAdds = Metric::kAdds, kRescales = Metric::kRescales;
  static constexpr int kRun = Metric::kRun;
  // The register tile sizes: rows in forward, and vectors in backward.
  static constexpr int kTileRows = kRegisters / 4, kGradientVectors = kRegisters / 4;
  // Backward's accumulators per vector, which take the columns in turn. Using two halves the latency and the error.
  static constexpr int kChains = 1;
  static constexpr bool kHasFastPath = false, kIsFastPath = false, kBoundByLoads = false;

  Metric scalar;

  CDIST_INLINE V merge(V a, V b) const { return a + b; }
  CDIST_INLINE V finalize(V sum) const { return sum; }
};

template <class Metric>
CDIST_INLINE Vectorized<Metric> vector_form(const Metric& metric) {
  return {{metric}};
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
#endif
