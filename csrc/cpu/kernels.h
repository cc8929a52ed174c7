// The entry points of kernels.cpp, once for each instruction set that it is compiled for.
#pragma once

#include "cpu/workers.h"

namespace cdist::cpu {

template <class Schedule>
struct Passes {
  using Pass = void (*)(const Schedule& schedule, Worker& worker, Range tasks);
  Pass first, merge;
};

struct Kernels {
  Passes<ForwardSchedule> forward;
  Passes<BackwardSchedule> backward;
  Passes<SearchSchedule> search;
  Passes<EdgeSchedule> edges;
  Passes<CopySchedule> copy;
  Passes<NormalizationSchedule> normalize;
  Passes<FinishingSchedule> finish;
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

// The kernels of the best instruction set, or of the one that TORCH_CDIST_SAFE_CPU names.
const Kernels& kernels();

// A task is one matrix of the chunk. `entries` has room for its edges twice, and gets them sorted in its first half.
struct SortSchedule : Tasks {
  const EdgeVjp& vjp;
  const EdgeChunk& chunk;
  SortedEdge* entries;
};
void sort_edges(const SortSchedule& schedule, Worker& worker, Range tasks);

}  // namespace cdist::cpu
