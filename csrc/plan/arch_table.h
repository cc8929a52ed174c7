// The planner's model of a GPU: the properties that the driver reports, and a table of those that it does not.
#pragma once

#include "core/compiler.h"

namespace cdist::plan {

struct Device {
  int capability;           // 90 for sm_90
  int compiled_capability;  // the target of the kernels that it runs, which may be older
  int num_sms;
  int threads_per_sm;
  int shared_bytes_per_sm;
  int float64_slowdown;
  double clock_ghz;
  double bytes_per_ns;
};

// The driver keeps this much shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

// The blocks that an SM holds at once, if its registers allow `maximum` of them.
inline int resident_blocks(const Device& device, int shared_bytes, int maximum) {
  return max(min(device.shared_bytes_per_sm / (shared_bytes + kReservedSharedBytes), maximum), 1);
}

// The thresholds of the GEMM's guards, which docs/accuracy.md derives.
struct Guards {
  double centre, pivots, pivots_if_squared, gradient;
};

// Tensor cores before Hopper accumulate with one bit fewer.
inline constexpr Guards kAmpereGuards{0.4375, 0.4375, 0.6, 0.64}, kHopperGuards{0.25, 0.41, 0.41, 0.45};

struct Arch {
  int first_capability;
  int lanes_per_sm;
  // Multiply-adds per SM per cycle that the GEMM kernels achieve, or 0 if they cannot run.
  double fp16_rate, fp64_rate;
  Guards fp16x3_guards;
  // Whether a launch may start before the previous one ends. This must be off on a card that can drive a display, since
  // the display only gets the GPU between launches.
  bool overlaps_launches;
};

// Only the sm_90 rates were measured. The others are estimates from the data sheets.
inline constexpr Arch kArchTable[] = {
    {0, 64, 0, 0, kAmpereGuards, false},        // Turing
    {80, 64, 600, 50, kAmpereGuards, false},    // A100
    {86, 128, 220, 2, kAmpereGuards, false},    // consumer Ampere, Orin and Ada
    {90, 128, 3000, 100, kHopperGuards, true},  // Hopper
    {100, 128, 600, 50, kHopperGuards, true},   // B200
    {103, 128, 220, 2, kHopperGuards, false},   // later Blackwell, with few float64 units
};

inline const Arch& arch_row(int capability) {
  const Arch* found = kArchTable;
  for (const Arch& row : kArchTable) {
    if (row.first_capability <= capability) found = &row;
  }
  return *found;
}

// Kernels compiled for an older architecture are limited to that architecture's features and rates.
inline Arch arch_of(const Device& device) {
  Arch arch = arch_row(device.capability);
  const Arch& compiled = arch_row(device.compiled_capability);
  arch.fp16_rate = min(arch.fp16_rate, compiled.fp16_rate);
  arch.fp64_rate = min(arch.fp64_rate, compiled.fp64_rate);
  arch.overlaps_launches &= compiled.overlaps_launches;
  return arch;
}

}  // namespace cdist::plan
