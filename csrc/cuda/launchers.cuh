// What a launcher is given, and the launcher of each kernel family.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>
#include <utility>

#include "plan/gemm_shapes.h"
#include "plan/plan.h"
#include "plan/shapes.h"

namespace cdist::cuda {

using plan::kWarp;
using plan::Launch;

// An array over [slice][batch][row][column] with adjacent columns: a result, or partial results in the workspace.
// It is indexed by position in the whole result, and slices count from the launch's first.
struct OutputView {
  PairMatrix matrix;
  int64_t origin, split_stride, batch_stride;

  CDIST_INLINE int64_t base(int64_t split, int64_t batch) const {
    return origin + split * split_stride + batch * batch_stride;
  }
  CDIST_INLINE int64_t offset(int64_t split, int64_t batch, int64_t row, int64_t col) const {
    return base(split, batch) + matrix.offset(row, col);
  }
  CDIST_INLINE bool keeps(int64_t row, int64_t col) const { return matrix.condensed_rows == 0 || row < col; }
};

struct Job {
  const Vjp& task;
  const plan::Pass& pass;
  const Launch& launch;
  char* workspace;
  cudaStream_t stream;
  const Search* search;  // null unless the job is a search, or its backward
};

// Which tiles of the matrix product must be redone directly. Null data stands for all tiles. The last flag of a row of
// tiles stands for the rest of it.
struct TileFlags {
  uint8_t* data;
  int64_t down, across;

  CDIST_INLINE uint8_t& at(int64_t batch, int64_t row, int64_t col) const {
    return data[(batch * down + row / plan::kGemmTile) * across + min(col / plan::kGemmTile, across - 1)];
  }
};

inline TileFlags flags_of(const Job& job) {
  const plan::Pass& pass = job.pass;
  return {pass.flags_offset < 0 ? nullptr : reinterpret_cast<uint8_t*>(job.workspace + pass.flags_offset),
          ceil_div(pass.size.rows, plan::kGemmTile), job.search ? 1 : ceil_div(pass.size.cols, plan::kGemmTile)};
}

// How a combining launch continues the one before it.
struct Carry {
  double* values;
  bool read, write;
};

void launch_distance_tiles(const Job& job, const OutputView& output);
void launch_distance_skinny(const Job& job, const OutputView& output);
void launch_gradient_tiles(const Job& job, const OutputView& output);
void launch_gradient_small(const Job& job, const OutputView& output);
void launch_gradient_low_dim(const Job& job, const OutputView& x_partials, const OutputView& y_partials);
void launch_gradient_edges(const Job& job, const OutputView& output);
void launch_packing(const Job& job);
void launch_distance_gemm(const Job& job, const OutputView& output);
void launch_gradient_gemm(const Job& job, const OutputView& output);
void launch_group_min_tiles(const Job& job, const OutputView& bounds);
void launch_group_min_gemm(const Job& job, const OutputView& bounds);
void launch_selection(const Job& job, const OutputView& bounds);
void launch_reduce(const Job& job, const OutputView& partials, int64_t partial_count, Carry carry,
                   const OutputView& result);

// The architecture that the current device's kernels were compiled for, or 0 if it has none.
int compiled_capability();

template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), const Job& job, int shared_bytes, const Arguments&... arguments) {
  const Launch& launch = job.launch;
  const dim3 grid(unsigned(launch.grid_x), unsigned(launch.grid_y), unsigned(launch.grid_z));
  if (shared_bytes > plan::kPlainSharedBytes) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,     dim3(launch.threads), size_t(shared_bytes), job.stream,
                                  &overlap, launch.overlaps};
  cudaLaunchKernelEx(&config, kernel, arguments...);  // the caller reads the error
}

template <class Visit, int... kIndices>
void with_index(int index, Visit&& visit, std::integer_sequence<int, kIndices...>) {
  ((index == kIndices ? visit(std::integral_constant<int, kIndices>()) : void()), ...);
}

// Calls visit with a run-time index below kCount as a compile-time constant.
template <int kCount, class Visit>
void with_index(int index, Visit&& visit) {
  with_index(index, visit, std::make_integer_sequence<int, kCount>());
}

}  // namespace cdist::cuda
