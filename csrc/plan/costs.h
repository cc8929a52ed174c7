// How long arithmetic and memory take on a device. Typical costs choose between kernels; worst costs size launches.
#pragma once

#include "plan/plan.h"

namespace cdist::plan {

// Covers a throttled clock and issue slots that go unused.
inline constexpr double kSafetyFactor = 2;

// On the host, which a small call waits for.
inline constexpr double kLaunchNs = 8000;
inline constexpr double kAllocationNs = 10000;

inline constexpr double kMemoryLatencyNs = 600;

// Instructions of the computing type, per lane. A special-function instruction counts as 8.
struct Work {
  double accumulate, finalize;        // forward: per pair and feature; per pair
  double gradient, grad_coefficient;  // backward: likewise
};

struct MetricWork {
  Work typical, worst;  // the worst includes redoing every pair rescaled
};

inline MetricWork work_of(const Problem& problem) {
  const bool wide = problem.real == Dtype::float64;
  switch (problem.metric.kind) {
    case MetricKind::hamming: return {{4, 4, 4, 12}, {6, 12, 6, 40}};
    case MetricKind::manhattan: return {{2, 4, 4, 12}, {2.5, 12, 6, 40}};
    case MetricKind::euclidean:
      return wide ? MetricWork{{2, 30, 2, 40}, {14, 150, 5, 150}} : MetricWork{{2, 6, 2, 24}, {10, 80, 5, 100}};
    case MetricKind::chebyshev:
      return wide ? MetricWork{{5, 4, 4, 20}, {6, 12, 6, 60}} : MetricWork{{2, 4, 4, 20}, {6, 12, 6, 60}};
    case MetricKind::minkowski: break;
  }
  return wide ? MetricWork{{120, 120, 150, 100}, {320, 450, 200, 200}}
              : MetricWork{{16, 24, 16, 25}, {43, 150, 24, 100}};
}

inline bool rescales(const Problem& problem) {
  return problem.metric.kind == MetricKind::euclidean || problem.metric.kind == MetricKind::minkowski;
}

// The rates of one multiprocessor.
struct Rates {
  double instruction_ns;  // one lane's instruction, when all lanes are busy
  double alone_ns;        // one instruction of a warp that has its scheduler to itself
  double memory_ns;       // one byte to or from device memory, when all multiprocessors draw on it
  double cache_ns;        // one byte from the L2 cache

  Rates(const Device& device, Dtype real) {
    const int lanes = device.capability <= 80 ? 64 : 128;
    const int slowdown = real == Dtype::float64 ? device.float64_slowdown : 1;
    instruction_ns = slowdown / (lanes * device.clock_ghz);
    alone_ns = (real == Dtype::float64 ? 3 : 1.5) / device.clock_ghz;
    memory_ns = device.num_sms / device.bytes_per_ns;
    cache_ns = memory_ns / 2;
  }
};

inline BlockTime slower(BlockTime a, BlockTime b) { return {max(a.fixed, b.fixed), max(a.per_k, b.per_k)}; }

inline BlockTime scaled(BlockTime time, double factor) { return {time.fixed * factor, time.per_k * factor}; }

inline Cost with_margin(Cost cost) { return {scaled(cost.busy, kSafetyFactor), scaled(cost.waiting, kSafetyFactor)}; }

}  // namespace cdist::plan
