// How a call is cut into tasks. Block sizes follow the number of threads, but never change a result's bits. What does
// change them (the kernel, slices and parts) follows the problem's shape alone.
#pragma once

#include "core/problem.h"

namespace cdist::cpu {

// Blocks are sized to these stack buffers, which together stay in the L2 cache.
inline constexpr int kWidestVectorBytes = 64;
inline constexpr int kSumsBytes = 48 << 10;     // a block of results; as much again holds its current runs
inline constexpr int kPanelBytes = 32 << 10;    // forward: a run of features of a block's columns
inline constexpr int kMaxPanelK = 128;          // forward: the most features in that run
inline constexpr int kWeightLineBytes = 384;    // backward: one weight for each row of a block
inline constexpr int kGradientLineBytes = 512;  // backward: the features of one row of a block
inline constexpr int kStepCols = 128;           // backward: the columns of one step

struct Range {
  int64_t begin, end;

  CDIST_INLINE int64_t size() const { return end - begin; }
};

// [0, length) in pieces of `piece`; the last may be shorter.
struct Cut {
  int64_t length, piece, count;

  CDIST_INLINE Cut(int64_t length, int64_t piece) : length(length), piece(piece), count(ceil_div(length, piece)) {}

  // Takes this cut's digit off a task number.
  CDIST_INLINE int64_t take_index(int64_t& task) const {
    if (count == 1) return 0;
    const int64_t index = task % count;
    task /= count;
    return index;
  }
  CDIST_INLINE Range at(int64_t index) const { return {index * piece, min((index + 1) * piece, length)}; }
  CDIST_INLINE Range take(int64_t& task) const { return at(take_index(task)); }
};

// A task is one block of rows and columns of one matrix, over one slice of the features. With several slices, their
// sums go to the workspace as [slice, batch, row, column], and a second pass has a task for each row of each matrix.
struct ForwardSchedule {
  Problem problem;  // transposed, if that fills the vectors better
  bool lanes_hold_features;
  Cut rows, cols, splits;
  bool threaded;
  int64_t tasks, merge_tasks, workspace_bytes;
};

// A task is one block of rows and features of one gradient matrix, over one part of the walk. A step of the walk is
// one run of columns of one summed batch. With several parts, their sums go to the workspace as [part, element], and
// a second pass has a task for each piece of the elements.
struct BackwardSchedule {
  Vjp vjp;
  Cut rows, features, runs, parts, elements;
  bool threaded;
  int64_t tasks, merge_tasks, workspace_bytes;
};

// A task is one block of rows of one matrix, over one part of the columns, which it walks step_cols at a time. With
// several parts, their lists go to the workspace as indices[part, batch, row, slot] and then the distances likewise,
// and a second pass has a task for each row of each matrix. These parts change no bits, so they follow the threads.
struct SearchSchedule {
  Search search;
  bool lanes_hold_features;
  Cut rows, parts;
  int64_t step_cols;
  bool threaded;
  int64_t tasks, merge_tasks, workspace_bytes;
};

// All ask for no more workspace than the least limit allows. They need a problem with no empty dimension, but a search
// may have no columns or features.
ForwardSchedule schedule_forward(const Problem& problem, int threads);
BackwardSchedule schedule_backward(const Vjp& vjp, int threads);
SearchSchedule schedule_search(const Search& search, int threads);

}  // namespace cdist::cpu
