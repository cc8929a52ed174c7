// The schedules and entry points of the CPU's trees. spatial_kernels.cpp is compiled once for each instruction set.
#pragma once

#include <vector>

#include "core/traversal.h"
#include "cpu/kernels.h"

namespace cdist::cpu {

inline constexpr int kLeafBits = 4, kLeafSlots = 1 << kLeafBits;

// Lists of up to this many slots are kept in vectors, with a query in each lane. Longer ones are heaps.
inline constexpr int kMaxVectorList = 128;
// The transposed queries of a group are kept for up to this many features. Wider ones are transposed at each leaf.
inline constexpr int kMaxKeptFeatures = 2048;
// The scratch of a traversal has this much for those arrays, and for a run of a leaf's widened rows. Then it has room
// to widen one whole row, and a heap for each lane if there is a cap.
inline constexpr int64_t kGroupScratchBytes =
    (2 * kMaxVectorList + kMaxKeptFeatures + kLeafSlots + kMaxPanelK) * kWidestVectorBytes;

// How many of a row's pairs the last stage of a radius search takes at a time. Their rows are widened into its scratch.
CDIST_INLINE int64_t pairs_at_once(const Traversal& job) {
  const int64_t row_bytes = widened_pitch(job.pairs.y, job.y.features) * sizeof(float);
  return row_bytes * kMaxFloatLanes <= kMaxWidenedBytes ? kMaxFloatLanes
                                                        : max<int64_t>(kMaxWidenedBytes / row_bytes, 1);
}

// A task is one piece of the rows, or of the query slots.
template <class Job>
struct RowSchedule : Tasks {
  const Job& job;
  Cut rows;
};

// For a job that makes each of `count` points by itself.
template <class Job>
RowSchedule<Job> schedule_points(const Job& job, int64_t count) {
  const Cut rows{count, 4096};
  return {{rows.count > 1, rows.count, 0, 0, 0}, job, rows};
}

RowSchedule<Traversal> schedule_traversal(const Traversal& job);
// The tasks after the rows' own are pieces of the spare entries.
RowSchedule<Traversal> schedule_writing(const Traversal& job);
inline constexpr int64_t kSpareEntriesPerTask = 1 << 16;

// A task is one node of a level. An entry is a row in its low half, and the key for the current split in its high half.
struct BuildSchedule : Tasks {
  enum class Step { split, finish_subtree, fit_upper_boxes };

  const TreeBuild& build;
  uint64_t* entries;
  Step step;
  int level;
};

std::vector<BuildSchedule> schedule_build(const TreeBuild& build, uint64_t* entries);
void build_nodes(const BuildSchedule& schedule, Worker& worker, Range tasks);

bool prefers_tree(const SearchShape& shape);
void set_up_lattices(const LatticeSetup& setup);
void sum_counts(const PairList& pairs);
// std::sort, which the kernels must not instantiate.
void sort_keys(int64_t* keys, int64_t count);

struct SpatialKernels {
  Passes<RowSchedule<Wrapping>> wrap;
  Passes<RowSchedule<PairVectors>> subtract;
  Passes<RowSchedule<Traversal>> traverse, write_pairs;
};

namespace baseline {
extern const SpatialKernels kSpatialKernels;
}
namespace avx2 {
extern const SpatialKernels kSpatialKernels;
}
namespace avx512 {
extern const SpatialKernels kSpatialKernels;
}

const SpatialKernels& spatial_kernels();

}  // namespace cdist::cpu
