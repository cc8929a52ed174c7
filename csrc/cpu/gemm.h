// The guarded GEMM for p = 2: when it applies, how it is partitioned into tasks, and its entry points.
//
// The direct formula takes a subtraction and a multiply-add per term, and a GEMM only the multiply-add. But the error
// of a GEMM grows with the rows' distances from the origin. So the rows of x are sorted into groups of nearby rows, and
// each group's pairs take its centre as the origin. A pair that is still too close is flagged and computed directly. If
// a sample flags too many, the direct kernels take the whole call. None of these choices depends on the threads.
#pragma once

#include "core/workspace.h"
#include "cpu/kernels.h"

namespace cdist::cpu {

inline constexpr int kGemmBlock = 128;       // the maximum rows in a group, and terms in a step
inline constexpr int kGemmLineBytes = 2048;  // one row of a block of results
inline constexpr int kSketchFeatures = 16;
inline constexpr int64_t kMaxGemmFeatures = 1 << 16;  // keeps the work between two polls short
inline constexpr int kMaxSectionGroups = 64;
// Each pass asks only for the scratch that it uses, as malloc gives a large total back to the system after every call.
inline constexpr int64_t kGemmScratchBytes = 944 << 10, kGemmForwardScratchBytes = 544 << 10;
inline constexpr int64_t kSortScratchBytes = 128 << 10;

enum class Direction { forward, backward };

// The groups of every matrix. A section is a range of x's rows that is sorted by itself.
struct RowGroups {
  Cut groups, sections;  // both of the positions in the sorted order
  int64_t samples;       // of each group's pairs
  int64_t bytes = 0;     // of the arrays below

  void* sketches = nullptr;    // [batch, row, kSketchFeatures]
  int32_t* order = nullptr;    // [batch, position]: the row of x
  void* norms = nullptr;       // [batch, position]: the squared distance from the centre (see checked_norm)
  void* centres = nullptr;     // [batch, group, feature]
  int32_t* flagged = nullptr;  // [batch, group]: how many of the samples fail the guard
};

// A task is one group of one matrix, and in the second pass one section.
struct GroupSchedule : Tasks {
  const Problem& problem;
  const RowGroups& x;
  Direction direction;
};

// A task is one group and one block of columns of one matrix.
struct GemmForwardSchedule : Tasks {
  const Problem& problem;
  const RowGroups& x;
  Cut cols;
};

// A task is one block of rows and features of one gradient matrix. Its rows are one piece of a group of x, or of a
// block of y, and each step of its sum is one block or group of the other input.
struct GemmBackwardSchedule : Tasks {
  const Problem& problem;
  const RowGroups& x;
  Gradient gradient;
  bool is_of_x;
  Cut blocks, pieces, features, steps;
};

struct GemmKernels {
  Passes<GroupSchedule> sort, describe;
  Passes<GemmForwardSchedule> forward;
  Passes<GemmBackwardSchedule> backward;
};

namespace baseline {
extern const GemmKernels kGemmKernels;
}
namespace avx2 {
extern const GemmKernels kGemmKernels;
}
namespace avx512 {
extern const GemmKernels kGemmKernels;
}

// For the same instruction set as kernels().
const GemmKernels& gemm_kernels();

// Whether the shape, the layout and the limits suit the GEMM. The problem must have no empty dimension.
bool gemm_applies(const Problem& problem, Direction direction, const Limits& limits);
// The arrays lie in `workspace`. If that is null, only the sizes are valid.
RowGroups lay_out_groups(const Problem& problem, void* workspace);
// Whether the data suits the GEMM, once the groups are filled.
bool sample_favours_gemm(const Problem& problem, const RowGroups& x);

GroupSchedule schedule_sort(const Problem& problem, const RowGroups& x, Direction direction, int threads);
GroupSchedule schedule_describe(const Problem& problem, const RowGroups& x, Direction direction, int threads);
GemmForwardSchedule schedule_gemm_forward(const Problem& problem, const RowGroups& x, int threads);
GemmBackwardSchedule schedule_gemm_backward(const Problem& problem, const RowGroups& x, Gradient gradient, bool is_of_x,
                                            int threads);

}  // namespace cdist::cpu
