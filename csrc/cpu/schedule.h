// How a call is partitioned into tasks. Block sizes depend on the number of threads, but never change a result's bits.
// The choices that do change them (the kernel and the splits of a sum) depend only on the problem.
#pragma once

#include "core/copy.h"
#include "core/edges.h"
#include "core/search.h"

namespace cdist::cpu {

// Blocks are sized to these buffers, which together stay in the L2 cache.
inline constexpr int kWidestVectorBytes = 64, kMaxFloatLanes = kWidestVectorBytes / sizeof(float);
inline constexpr int kSumsBytes = 48 << 10;        // a block of results; as much again holds its current runs
inline constexpr int kPanelBytes = 32 << 10;       // forward: a run of features of a block's columns
inline constexpr int kMaxPanelK = 128;             // forward: the maximum number of features in that run
inline constexpr int kCoefficientLineBytes = 384;  // backward: one coefficient for each row of a block
inline constexpr int kGradientLineBytes = 512;     // backward: the features of one row of a block
inline constexpr int kStepCols = 128;              // backward: the columns of one step

// Each thread has those buffers in the workspace, since a thread's stack may be as small as 128 KiB.
inline constexpr int64_t kForwardScratchBytes = 128 << 10, kBackwardScratchBytes = 312 << 10;
// The partial results of a call take at most this, whatever the limits, so that the limits never change its bits.
inline constexpr int64_t kMaxPartialsBytes = 512 << 10;

// The base of every schedule. A second pass, of merge_tasks, reduces the partial results of the first.
struct Tasks {
  bool threaded;
  int64_t tasks, merge_tasks;
  int64_t partials_bytes, scratch_bytes;  // per call and per thread, respectively
};

// [0, length) in pieces of `piece`; the last may be shorter.
struct Cut {
  int64_t length, piece, count;

  CDIST_INLINE Cut(int64_t length, int64_t piece) : length(length), piece(piece), count(ceil_div(length, piece)) {}

  // Removes this cut's index from a mixed-radix task number, and returns it.
  CDIST_INLINE int64_t take_index(int64_t& task) const {
    if (count == 1) return 0;
    const int64_t index = task % count;
    task /= count;
    return index;
  }
  CDIST_INLINE Range at(int64_t index) const { return {index * piece, min((index + 1) * piece, length)}; }
  CDIST_INLINE Range take(int64_t& task) const { return at(take_index(task)); }
};

// A task is one block of rows and columns of one matrix, over one split of the features. With several splits, their
// sums go to the workspace as [split, batch, row, column], and a second pass has a task for each row of each matrix.
// If `mirrors`, blocks below the diagonal are skipped, and the second pass fills them, kMirrorRows rows per task.
struct ForwardSchedule : Tasks {
  Problem problem;  // transposed, if that fills the vectors better
  bool lanes_hold_features, mirrors;
  Cut rows, cols, splits;
};
inline constexpr int kMirrorRows = 64;

// A task is one block of rows and features of one gradient matrix, over one split of the steps. A step is
// one run of columns of one summed batch. With several splits, their sums go to the workspace as [split, element], and
// a second pass has a task for each piece of the elements.
struct BackwardSchedule : Tasks {
  Vjp vjp;
  Cut rows, features, runs, splits, elements;
};

// A task is one block of rows of one matrix, over one part of the columns, which it reads step_cols at a time. With
// several parts, their lists go to the workspace as indices[part, batch, row, slot] and then the distances likewise,
// and a second pass has a task for each row of each matrix. The parts change no bits and depend on the threads.
struct SearchSchedule : Tasks {
  Search search;
  bool lanes_hold_features;
  Cut rows, parts;
  int64_t step_cols;
};

// Rows of a half type are widened into the scratch, this many floats apart. Other rows take no room there, unless a
// search normalises them, which leaves no gaps between rows of any type.
CDIST_INLINE int64_t widened_pitch(const Points& points, int64_t features) {
  return points.is_half() ? round_up(features, kMaxFloatLanes) : 0;
}
// They take at most this, or else one row.
inline constexpr int64_t kMaxWidenedBytes = 256 << 10;

// A task is one block of rows and features of one matrix of a chunk. The sorted edges are [matrix][edge]. The scratch
// has room to widen a vector's worth of rows of y, and then one of x.
struct EdgeSchedule : Tasks {
  const EdgeVjp& vjp;
  const EdgeChunk& chunk;
  const SortedEdge* entries;
  Cut rows, features;
};
inline constexpr int kEdgeFeatureBytes = 4096;

// A task is one piece of the elements.
struct CopySchedule : Tasks {
  const Copy& copy;
  Cut elements;
};

struct NormalizationSchedule : Tasks {
  const Normalization& job;
  Cut rows;
};

// A task is one block of rows and columns of one matrix.
struct FinishingSchedule : Tasks {
  const Problem& problem;
  Cut rows, cols;
};
inline constexpr int kFinishedCols = 2048;

// These need a problem with no empty dimension, but a search may have no columns or features.
ForwardSchedule schedule_forward(const Problem& problem, int threads);
BackwardSchedule schedule_backward(const Vjp& vjp, int threads);
SearchSchedule schedule_search(const Search& search, int threads);
EdgeSchedule schedule_edges(const EdgeVjp& vjp, const EdgeChunk& chunk, const SortedEdge* entries);
NormalizationSchedule schedule_normalization(const Normalization& job);
FinishingSchedule schedule_finishing(const Problem& problem);
CopySchedule schedule_copy(const Copy& copy);

}  // namespace cdist::cpu
