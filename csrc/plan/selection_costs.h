// The costs that the selections of short and of long neighbour lists share.
#pragma once

#include <algorithm>
#include <cmath>

#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {

inline constexpr int64_t kListEntryBytes = 16;
inline constexpr int kBudgetShare = 64;  // refining one group in this many takes about as long as the GEMM

// The groups that a row may always refine before it falls back from the GEMM.
inline int64_t gemm_budget(int64_t k) { return 3 * k + 32; }

// The time that one warp spends on one item, in ns.
struct Price {
  double busy, waiting;

  Price operator+(Price other) const { return {busy + other.busy, waiting + other.waiting}; }
  Price operator*(double count) const { return {busy * count, waiting * count}; }
};

inline Price instructions(double count, const Device& device) {
  return {count * kWarp * Rates(device, Dtype::float32).instruction_ns, 3 * count / device.clock_ghz};
}

// The time to refine one column.
inline Price refine(const Problem& problem, double step, double reads, double read_share, const Device& device) {
  const Rates rates(device, problem.real);
  const double features = double(problem.features), bytes = features * size_of(problem.real);
  const double arithmetic = features * (step + 5 * reads);
  // Half-precision rows pass through registers, half a warp's rows at a time.
  const double rounds = reads * std::ceil(bytes / kRefineStepBytes) * (problem.y.is_half() ? 2 : 1);
  return {max((arithmetic + 40) * rates.instruction_ns, reads * bytes * read_share * rates.memory_ns),
          (rounds * read_share * kMemoryLatencyNs + (arithmetic + 40) * rates.alone_ns) / kWarp};
}

inline Price typical_refine(const Problem& problem, const Device& device) {
  return refine(problem, traits_of(problem).typical.accumulate, 1, 0.6, device);
}

// In the worst case a pair needs rescaling.
inline Price worst_refine(const Problem& problem, const Device& device) {
  return refine(problem, traits_of(problem).worst.accumulate, traits_of(problem).rescales ? 3 : 1, 1, device);
}

// The longest K with which `blocks` blocks, or one full wave if that is fewer, finish within the time limit.
inline int64_t longest_in_time(const Cost& cost, int blocks_per_sm, int64_t blocks, const Device& device,
                               const Limits& limits) {
  blocks = min<int64_t>(blocks, device.num_sms * blocks_per_sm);
  const double fixed = worst_ms(cost, blocks_per_sm, blocks, 0, device);
  const double length = (limits.launch_ms - fixed) / (worst_ms(cost, blocks_per_sm, blocks, 1 << 20, device) - fixed);
  return int64_t(std::clamp(length * (1 << 20), 0.0, double(kMaxInLaunch)));
}

// The most blocks that finish within the time limit: whole waves if one does, and at least one for each SM.
inline int64_t most_in_time(const Cost& cost, int blocks_per_sm, int64_t length, const Device& device,
                            const Limits& limits) {
  while (blocks_per_sm > 1 &&
         worst_ms(cost, blocks_per_sm, device.num_sms * blocks_per_sm, length, device) > limits.launch_ms)
    --blocks_per_sm;
  const int64_t wave = int64_t{device.num_sms} * blocks_per_sm;
  const double wave_ms = worst_ms(cost, blocks_per_sm, wave, length, device);
  return wave * int64_t(std::clamp(limits.launch_ms / wave_ms, 1.0, double(kMaxInLaunch / wave)));
}

}  // namespace cdist::plan
