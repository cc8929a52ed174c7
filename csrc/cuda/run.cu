// Walks a plan: finds where each launch reads and writes, and hands it to its kernel's launcher.
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "core/switches.h"
#include "cuda/cuda.h"
#include "cuda/launchers.cuh"

namespace cdist::cuda {
namespace {

using plan::Extent;
using plan::Kernel;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("torch_cdist_safe: ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) message += ". Install it again with this GPU in TORCH_CUDA_ARCH_LIST.";
  throw std::runtime_error(message);
}

// This module has its own copy of the CUDA runtime, and torch may have put off selecting the device.
int select(int device) {
  int earlier = 0;
  check(cudaGetDevice(&earlier), "finding the device");
  if (earlier != device) check(cudaSetDevice(device), "selecting the device");
  return earlier;
}

plan::Device query(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
    return value;
  };
  constexpr double kSlowClockGhz = 0.5, kSlowBytesPerNs = 50;  // for drivers that report no clocks
  const int earlier = select(device), compiled = compiled_capability();
  select(earlier);
  const double bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth) / 8.0;
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
          compiled,
          attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio),
          max(attribute(cudaDevAttrClockRate) * 1e-6, kSlowClockGhz),
          max(2 * attribute(cudaDevAttrMemoryClockRate) * 1e-6 * bus_bytes, kSlowBytesPerNs)};
}

OutputView dense(void* data, Dtype dtype, Extent origin, Extent size) {
  OutputView output{{data, dtype, size.cols, 1, 0}, 0, size.count(), size.rows * size.cols};
  output.origin = -output.offset(0, origin.batches, origin.rows, origin.cols);
  return output;
}

OutputView result_of(const Vjp& task, const plan::Pass& pass) {
  if (task.gradient.data) return dense(task.gradient.data, task.gradient.dtype, {}, pass.size);
  const PairMatrix& out = task.problem.distances;
  OutputView output = dense(out.data, out.dtype, {}, pass.size);
  if (out.condensed_rows) {
    output.matrix.condensed_rows = out.condensed_rows;
    output.batch_stride = out.condensed_rows * (out.condensed_rows - 1) / 2;
  }
  return output;
}

// The keys of a search's chunk. They count from its first column, except as distances, which other kernels write.
OutputView bounds_of(const Job& job) {
  const plan::Selection& selection = job.pass.selection;
  Extent origin = job.launch.origin, size = job.launch.size;
  if (selection.group > 1) origin.cols = 0;
  size.cols = selection.pitch;
  return dense(job.workspace + selection.bounds, job.task.problem.real, origin, size);
}

void dispatch(const plan::Plan& plan, const Job& job) {
  char* workspace = job.workspace;
  const plan::Pass& pass = job.pass;
  const Launch& launch = job.launch;
  const Problem& problem = job.task.problem;
  const OutputView result = pass.selection.k ? bounds_of(job) : result_of(job.task, pass);
  const OutputView partials = dense(workspace + pass.partials.offset, problem.real, launch.origin, launch.size);
  const OutputView& output = pass.splits > 1 ? partials : result;

  // The fused pass leaves the parts of whole gradients, for passes of their own to add up.
  const auto whole_partials = [&](const Vjp& task, const plan::Partials& where) {
    const Extent size{task.problem.batch.count, task.problem.rows, task.problem.features};
    return dense(task.gradient.data && !where.is_result ? workspace + where.offset : task.gradient.data, problem.real,
                 {}, size);
  };

  switch (launch.kernel) {
    case Kernel::distance_tiles: return launch_distance_tiles(job, output);
    case Kernel::distance_skinny: return launch_distance_skinny(job, output);
    case Kernel::gradient_tiles: return launch_gradient_tiles(job, output);
    case Kernel::gradient_small: return launch_gradient_small(job, output);
    case Kernel::gradient_edges: return launch_gradient_edges(job, output);
    case Kernel::gradient_low_dim:
      return launch_gradient_low_dim(job, whole_partials(plan.tasks[0], pass.partials),
                                     whole_partials(plan.tasks[1], pass.other_partials));
    case Kernel::find_centres:
    case Kernel::pack_x:
    case Kernel::pack_y:
    case Kernel::transpose_y: return launch_packing(job);
    case Kernel::distance_gemm: return launch_distance_gemm(job, output);
    case Kernel::gradient_gemm: return launch_gradient_gemm(job, output);
    case Kernel::group_min_tiles: return launch_group_min_tiles(job, result);
    case Kernel::group_min_gemm: return launch_group_min_gemm(job, result);
    case Kernel::select_nearest:
    case Kernel::merge_lists: return launch_selection(job, result);
    case Kernel::reduce_distances:
    case Kernel::reduce_sums: {
      if (pass.kernel == launch.kernel)
        return launch_reduce(job, whole_partials(job.task, pass.partials), pass.k_size, {}, result);
      const Carry carry{reinterpret_cast<double*>(workspace + pass.partials.carry_offset), launch.first_split > 0,
                        launch.first_split + launch.splits < pass.splits};
      return launch_reduce(job, partials, launch.splits, carry, result);
    }
  }
}

}  // namespace

plan::Device device_properties(int device) {
  static std::mutex mutex;
  static std::map<int, plan::Device> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  plan::Device properties = found != known.end() ? found->second : known[device] = query(device);
  if (const int pretended = plan::switches.num_sms) {
    properties.bytes_per_ns *= double(pretended) / properties.num_sms;
    properties.num_sms = pretended;
  }
  return properties;
}

void run(const plan::Plan& plan, void* workspace, int device, void* stream) {
  select(device);
  for (const plan::Pass& pass : plan.passes) {
    plan::for_each_launch(pass, plan.device, [&](const Launch& launch) {
      dispatch(plan, {plan.tasks[pass.task], pass, launch, static_cast<char*>(workspace),
                      static_cast<cudaStream_t>(stream), plan.search ? &*plan.search : nullptr});
      check(cudaGetLastError(), plan::name_of(launch.kernel));
      return true;
    });
  }
}

}  // namespace cdist::cuda
