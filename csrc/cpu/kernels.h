// The entry points of kernels.cpp, once for each instruction set that it is compiled for.
#pragma once

#include "cpu/schedule.h"

namespace cdist::cpu {

template <class Schedule>
struct Passes {
  using Pass = void (*)(const Schedule& schedule, void* workspace, Range tasks);
  Pass sum, merge;
};

struct Kernels {
  Passes<ForwardSchedule> forward;
  Passes<BackwardSchedule> backward;
  Passes<SearchSchedule> search;
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace cdist::cpu
