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
struct Sink {
  PairMatrix matrix;
  int64_t origin, slice_stride, batch_stride;

  CDIST_INLINE int64_t base(int64_t slice, int64_t batch) const {
    return origin + slice * slice_stride + batch * batch_stride;
  }
  CDIST_INLINE int64_t offset(int64_t slice, int64_t batch, int64_t row, int64_t col) const {
    return base(slice, batch) + matrix.offset(row, col);
  }
  CDIST_INLINE bool keeps(int64_t row, int64_t col) const { return matrix.condensed_rows == 0 || row < col; }
};

struct Job {
  const Pull& task;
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
    return data[(batch * down + row / plan::kProductTile) * across + lesser(col / plan::kProductTile, across - 1)];
  }
};

inline TileFlags flags_of(const Job& job) {
  const plan::Pass& pass = job.pass;
  return {pass.flags_offset < 0 ? nullptr : reinterpret_cast<uint8_t*>(job.workspace + pass.flags_offset),
          ceil_div(pass.size.rows, plan::kProductTile), job.search ? 1 : ceil_div(pass.size.cols, plan::kProductTile)};
}

// How a combining launch continues the one before it.
struct Carry {
  double* values;
  bool read, write;
};

void launch_distance_tiles(const Job& job, const Sink& sink);
void launch_distance_strips(const Job& job, const Sink& sink);
void launch_gradient_tiles(const Job& job, const Sink& sink);
void launch_gradient_small(const Job& job, const Sink& sink);
void launch_gradient_narrow(const Job& job, const Sink& x_parts, const Sink& y_parts);
void launch_gradient_chosen(const Job& job, const Sink& sink);
void launch_preparation(const Job& job);
void launch_distance_product(const Job& job, const Sink& sink);
void launch_gradient_product(const Job& job, const Sink& sink);
void launch_minima_tiles(const Job& job, const Sink& keys);
void launch_minima_product(const Job& job, const Sink& keys);
void launch_selection(const Job& job, const Sink& keys);
void launch_combine(const Job& job, const Sink& parts, int64_t part_count, Carry carry, const Sink& result);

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
