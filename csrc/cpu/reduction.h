// How the jobs of core/reduction.h are partitioned into tasks, and the entry points of their kernels.
#pragma once

#include "core/reduction.h"
#include "cpu/kernels.h"

namespace cdist::cpu {

// A tile of pairs stays in the L1 cache. Its lanes hold this many bytes of own rows, against kTileCols other rows.
inline constexpr int kTileRowBytes = 256, kTileCols = 64;
inline constexpr int kTileChannels = 64;  // also the features or values in one run of a pair's sum
inline constexpr int64_t kReductionScratchBytes = 256 << 10;
// A chunk of distances should stay in the last level of cache until it is read.
inline constexpr int64_t kMaxChunkBytes = 16 << 20;

// A task is one block of rows and channels of one matrix, over one split of the columns.
struct RowSumSchedule : Tasks {
  const RowSums& job;
  Cut rows, channels, splits;
};

// A task is one tile. The terms are transposed, so that the lanes of a vector are adjacent in the output.
struct PairMapSchedule : Tasks {
  PairTerms terms;
  void* output;
  Cut rows, cols;
};

// A task is one piece of the entries.
struct AccumulationSchedule : Tasks {
  const Accumulation& job;
  Cut entries;
};

struct ReductionKernels {
  Passes<RowSumSchedule> sum_rows;
  Passes<PairMapSchedule> map_pairs;
};

namespace baseline {
extern const ReductionKernels kReductionKernels;
}
namespace avx2 {
extern const ReductionKernels kReductionKernels;
}
namespace avx512 {
extern const ReductionKernels kReductionKernels;
}

// For the same instruction set as kernels().
const ReductionKernels& reduction_kernels();

// It depends on the shape alone, so the number of threads changes no bits.
int64_t choose_split_length(const RowSums& job);

RowSumSchedule schedule_row_sums(const RowSums& job);
PairMapSchedule schedule_pair_map(const PairMap& job);
AccumulationSchedule schedule_accumulation(const Accumulation& job);
void accumulate_entries(const AccumulationSchedule& schedule, Worker& worker, Range tasks);

}  // namespace cdist::cpu
