// A GPU as the planner sees it: what the driver reports, and a table of what it does not.
#pragma once

#include "core/compiler.h"

namespace cdist::plan {

struct Device {
  int capability;           // 90 for sm_90
  int compiled_capability;  // of the kernels that it runs, which may be older
  int num_sms;
  int threads_per_sm;
  int shared_bytes_per_sm;
  int float64_slowdown;
  double clock_ghz;
  double bytes_per_ns;
};

struct Arch {
  int first_capability;
  int lanes_per_sm;
  // The multiply-adds that the GEMM kernels reach on one SM in a cycle. 0 if they do not run.
  double fp16_rate, fp64_rate;
  // The guard of the fp16x3 format. Tensor cores before Hopper's keep one bit fewer when they add.
  double fp16x3_guard;
  // Whether a launch may start before the one before it ends. A card that can drive a display must not allow it, since
  // the display gets its turn between the two.
  bool overlaps_launches;
};

// Only sm_90 was timed. The other rates are estimates from the data sheets.
inline constexpr Arch kArchTable[] = {
    {0, 64, 0, 0, 0.4375, false},      // Turing
    {80, 64, 600, 50, 0.4375, false},  // A100
    {86, 128, 220, 2, 0.4375, false},  // consumer Ampere, Orin and Ada
    {90, 128, 3000, 100, 0.25, true},  // Hopper
    {100, 128, 600, 50, 0.25, true},   // B200
    {103, 128, 220, 2, 0.25, false},   // later Blackwell, with few float64 units
};

inline const Arch& arch_row(int capability) {
  const Arch* found = kArchTable;
  for (const Arch& row : kArchTable) {
    if (row.first_capability <= capability) found = &row;
  }
  return *found;
}

// Kernels that were compiled for an older card cannot use what that card lacks.
inline Arch arch_of(const Device& device) {
  Arch arch = arch_row(device.capability);
  const Arch& compiled = arch_row(device.compiled_capability);
  arch.fp16_rate = min(arch.fp16_rate, compiled.fp16_rate);
  arch.fp64_rate = min(arch.fp64_rate, compiled.fp64_rate);
  arch.overlaps_launches &= compiled.overlaps_launches;
  return arch;
}

}  // namespace cdist::plan
