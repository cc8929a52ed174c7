// The cost model's device rates. Typical costs choose between kernels, and worst-case costs size the launches.
#pragma once

#include "metrics/metrics.h"
#include "plan/plan.h"

namespace cdist::plan {

// Covers a throttled clock and issue slots that go unused.
inline constexpr double kSafetyFactor = 2;

// Host-side overheads, which add to the time of a small call.
inline constexpr double kLaunchNs = 8000;
inline constexpr double kAllocationNs = 10000;

inline constexpr double kMemoryLatencyNs = 600;

inline constexpr double kNsPerMs = 1e6;

// The rates of one SM.
struct Rates {
  double instruction_ns;  // one lane's instruction, when all lanes are busy
  double alone_ns;        // one instruction of a warp that has its scheduler to itself
  double memory_ns;       // one byte to or from device memory, when all SMs share the bandwidth
  double cache_ns;        // one byte from the L2 cache

  Rates(const Device& device, Dtype real) {
    const int lanes = arch_row(device.capability).lanes_per_sm;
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
