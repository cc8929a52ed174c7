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
          greater(attribute(cudaDevAttrClockRate) * 1e-6, kSlowClockGhz),
          greater(2 * attribute(cudaDevAttrMemoryClockRate) * 1e-6 * bus_bytes, kSlowBytesPerNs)};
}

Sink dense(void* data, Dtype dtype, Extent origin, Extent size) {
  Sink sink{{data, dtype, size.cols, 1, 0}, 0, size.count(), size.rows * size.cols};
  sink.origin = -sink.offset(0, origin.batches, origin.rows, origin.cols);
  return sink;
}

Sink result_of(const Pull& task, const plan::Pass& pass) {
  if (task.gradient.data) return dense(task.gradient.data, task.gradient.dtype, {}, pass.size);
  const PairMatrix& out = task.problem.distances;
  Sink sink = dense(out.data, out.dtype, {}, pass.size);
  if (out.condensed_rows) {
    sink.matrix.condensed_rows = out.condensed_rows;
    sink.batch_stride = out.condensed_rows * (out.condensed_rows - 1) / 2;
  }
  return sink;
}

// The keys of a search's chunk. They count from its first column, except as distances, which other kernels write.
Sink keys_of(const Job& job) {
  const plan::Selection& selection = job.pass.selection;
  Extent origin = job.launch.origin, size = job.launch.size;
  if (selection.group > 1) origin.cols = 0;
  size.cols = selection.pitch;
  return dense(job.workspace + selection.keys, job.task.problem.real, origin, size);
}

void dispatch(const plan::Plan& plan, const Job& job) {
  char* workspace = job.workspace;
  const plan::Pass& pass = job.pass;
  const Launch& launch = job.launch;
  const Problem& problem = job.task.problem;
  const Sink result = pass.selection.k ? keys_of(job) : result_of(job.task, pass);
  const Sink parts = dense(workspace + pass.parts.offset, problem.real, launch.origin, launch.size);
  const Sink& sink = pass.slices > 1 ? parts : result;

  // The fused pass leaves the parts of whole gradients, for passes of their own to add up.
  const auto whole_parts = [&](const Pull& task, const plan::Parts& where) {
    const Extent size{task.problem.batch.count, task.problem.rows, task.problem.features};
    return dense(task.gradient.data && !where.is_result ? workspace + where.offset : task.gradient.data, problem.real,
                 {}, size);
  };

  switch (launch.kernel) {
    case Kernel::distance_tiles: return launch_distance_tiles(job, sink);
    case Kernel::distance_strips: return launch_distance_strips(job, sink);
    case Kernel::gradient_tiles: return launch_gradient_tiles(job, sink);
    case Kernel::gradient_small: return launch_gradient_small(job, sink);
    case Kernel::gradient_chosen: return launch_gradient_chosen(job, sink);
    case Kernel::gradient_narrow:
      return launch_gradient_narrow(job, whole_parts(plan.tasks[0], pass.parts),
                                    whole_parts(plan.tasks[1], pass.other_parts));
    case Kernel::find_centres:
    case Kernel::prepare_x:
    case Kernel::prepare_y:
    case Kernel::transpose_y: return launch_preparation(job);
    case Kernel::distance_product: return launch_distance_product(job, sink);
    case Kernel::gradient_product: return launch_gradient_product(job, sink);
    case Kernel::minima_tiles: return launch_minima_tiles(job, result);
    case Kernel::minima_product: return launch_minima_product(job, result);
    case Kernel::select_nearest:
    case Kernel::merge_lists: return launch_selection(job, result);
    case Kernel::combine_distances:
    case Kernel::combine_sums: {
      if (pass.kernel == launch.kernel)
        return launch_combine(job, whole_parts(job.task, pass.parts), pass.depth, {}, result);
      const Carry carry{reinterpret_cast<double*>(workspace + pass.parts.carry_offset), launch.first_slice > 0,
                        launch.first_slice + launch.slices < pass.slices};
      return launch_combine(job, parts, launch.slices, carry, result);
    }
  }
}

}  // namespace

plan::Device device_facts(int device) {
  static std::mutex mutex;
  static std::map<int, plan::Device> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  plan::Device facts = found != known.end() ? found->second : known[device] = query(device);
  if (const int pretended = plan::switches.multiprocessors) {
    facts.bytes_per_ns *= double(pretended) / facts.multiprocessors;
    facts.multiprocessors = pretended;
  }
  return facts;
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
