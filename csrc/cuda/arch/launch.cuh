// The arguments of a kernel's launcher, and the helpers that launch the kernel.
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

// An array over [split][batch][row][column] with adjacent columns: a result, or partial results in the workspace.
// It is indexed by position in the whole result, and splits count from the launch's first.
struct OutputView {
  PairMatrix matrix;
  int64_t origin, split_stride, batch_stride;

  // The contiguous array that holds just this box.
  static OutputView of_box(void* data, Dtype dtype, plan::Extent corner, plan::Extent size) {
    OutputView view{{data, dtype, size.cols, 1, 0}, 0, size.count(), size.rows * size.cols};
    view.origin = -view.offset(0, corner.batches, corner.rows, corner.cols);
    return view;
  }

  CDIST_INLINE int64_t base(int64_t split, int64_t batch) const {
    return origin + split * split_stride + batch * batch_stride;
  }
  CDIST_INLINE int64_t offset(int64_t split, int64_t batch, int64_t row, int64_t col) const {
    return base(split, batch) + matrix.offset(row, col);
  }
  CDIST_INLINE bool keeps(int64_t row, int64_t col) const { return matrix.condensed_rows == 0 || row < col; }
};

// Which rows of a GEMM's tiles are left to the direct kernel. Null data stands for all of them.
struct TileFlags {
  uint8_t* data;
  int64_t down;
  bool is_mirrored;  // the tiles below the diagonal go with their mirror images

  CDIST_INLINE uint8_t& at(int64_t batch, int64_t row, int64_t col) const {
    return data[batch * down + (is_mirrored ? min(row, col) : row) / plan::kGemmTile];
  }
};

// One launch of a plan.
struct Job {
  const plan::Plan& plan;
  const plan::Pass& pass;
  const Launch& launch;
  void* workspace;
  cudaStream_t stream;

  const Vjp& task() const { return plan.tasks[pass.task]; }
  const Problem& problem() const { return task().problem; }
  const Search& search() const { return std::get<Search>(plan.job); }

  TileFlags flags() const {
    return {pass.tile_flags ? pass.tile_flags->in<uint8_t>(workspace) : nullptr,
            ceil_div(pass.size.rows, plan::kGemmTile), !pass.selection && problem().same_points};
  }

  // What the pass computes: a gradient, the distances, or the group bounds of this chunk of a search.
  OutputView result() const;
  OutputView partials() const { return OutputView::of_box(workspace, problem().real, launch.origin, launch.size); }
  // Where the pass's own kernel writes.
  OutputView output() const { return pass.has_partials() ? partials() : result(); }
  // The result if the kernel must write it as well as the partials, or else null data.
  OutputView rounded() const { return pass.has_partials() && pass.splits == 1 ? result() : OutputView{}; }
};

// Raises a kernel's limit on dynamic shared memory to at least `bytes`.
void allow_shared_bytes(const void* kernel, int bytes);

template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), const Job& job, int shared_bytes, const Arguments&... arguments) {
  const Launch& launch = job.launch;
  const dim3 grid(unsigned(launch.grid_x), unsigned(launch.grid_y), unsigned(launch.grid_z));
  if (shared_bytes > plan::kDefaultSharedBytes) allow_shared_bytes(reinterpret_cast<const void*>(kernel), shared_bytes);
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

// Each kernel's file specializes this for its config, so a missing launcher is a link error.
template <class Config>
void launch_kernel(const Job& job, const Config& config);

// The helper kernels that run before or after a pass's main kernel.
void launch_pivots(const Job& job);
void launch_packing(const Job& job);
void launch_recompute_distances(const Job& job);
void launch_recompute_row_sums(const Job& job);
void launch_pivot_terms(const Job& job);
void launch_recompute_gradient(const Job& job);
void launch_reduce(const Job& job);
void launch_selection(const Job& job);
void launch_long_selection(const Job& job);
void launch_run_merge(const Job& job);

// All kernels are compiled for the same architectures, so the driver can be asked about this one.
const void* any_kernel();

}  // namespace cdist::cuda
