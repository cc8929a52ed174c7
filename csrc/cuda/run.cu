// Runs a plan: hands each launch to its kernel's launcher.
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "core/switches.h"
#include "cuda/arch/launch.cuh"
#include "cuda/cuda.h"

namespace cdist::cuda {
namespace {

using plan::Extent;
using plan::Kernel;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("torch_cdist_safe: ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation)
    throw OutOfMemory(message + ". The driver cannot use torch's cached memory, which torch.cuda.empty_cache() frees.");
  if (status == cudaErrorNoKernelImageForDevice) message += ". Install it again with this GPU in TORCH_CUDA_ARCH_LIST.";
  throw std::runtime_error(message);
}

// Sets the device and returns the previous one. This module has its own copy of the CUDA runtime, and torch may have
// deferred setting the device.
int select(int device) {
  int earlier = 0;
  check(cudaGetDevice(&earlier), "finding the device");
  if (earlier != device) check(cudaSetDevice(device), "selecting the device");
  return earlier;
}

// The architecture that the device's kernels were compiled for, or 0 if it has none. Any other failure must throw,
// since the answer is kept.
int compiled_capability(int device) {
  cudaFuncAttributes attributes{};
  const int earlier = select(device);
  const cudaError_t status = cudaFuncGetAttributes(&attributes, any_kernel());
  cudaGetLastError();
  select(earlier);
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction)
    check(status, "loading the kernels");
  return attributes.ptxVersion;
}

plan::Device query(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
    return value;
  };
  constexpr double kSlowClockGhz = 0.5, kSlowBytesPerNs = 50;  // for drivers that report no clocks
  const double bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth) / 8.0;
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
          compiled_capability(device),
          attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio),
          max(attribute(cudaDevAttrClockRate) * 1e-6, kSlowClockGhz),
          max(2 * attribute(cudaDevAttrMemoryClockRate) * 1e-6 * bus_bytes, kSlowBytesPerNs)};
}

void dispatch(const Job& job) {
  switch (job.launch.kernel) {
    case Kernel::find_centres:
    case Kernel::compare_pivots:
    case Kernel::assign_x:
    case Kernel::assign_y: return launch_pivots(job);
    case Kernel::recompute_distances: return launch_recompute_distances(job);
    case Kernel::recompute_row_sums: return launch_recompute_row_sums(job);
    case Kernel::pivot_terms: return launch_pivot_terms(job);
    case Kernel::recompute_gradient: return launch_recompute_gradient(job);
    case Kernel::pack_x:
    case Kernel::pack_y:
    case Kernel::transpose_y: return launch_packing(job);
    case Kernel::select_nearest:
    case Kernel::merge_lists: return launch_selection(job);
    case Kernel::sample_splits:
    case Kernel::select_long: return launch_long_selection(job);
    case Kernel::merge_runs:
    case Kernel::copy_lists: return launch_run_merge(job);
    case Kernel::reduce_distances:
    case Kernel::reduce_sums: return launch_reduce(job);
    default: break;
  }
  std::visit(
      [&](const auto& config) {
        using Config = std::decay_t<decltype(config)>;
        if constexpr (Config::kKernel != Kernel::select_nearest && Config::kKernel != Kernel::reduce_sums &&
                      Config::kKernel != Kernel::pack_y)
          launch_kernel(job, config);
      },
      job.pass.config);
}

}  // namespace

OutputView Job::result() const {
  if (pass.selection) {
    // Group bounds are indexed from the chunk's first column. With groups of one column they are plain distances, which
    // the pairwise kernels index by absolute column.
    Extent corner = launch.origin, size = launch.size;
    if (pass.selection->group > 1) corner.cols = 0;
    size.cols = pass.selection->pitch;
    return OutputView::of_box(pass.selection->bounds.in<char>(workspace), problem().real, corner, size);
  }
  if (const Gradient gradient = task().gradient; gradient.data)
    return OutputView::of_box(gradient.data, gradient.dtype, {}, pass.size);
  const PairMatrix& distances = problem().distances;
  OutputView view = OutputView::of_box(distances.data, distances.dtype, {}, pass.size);
  if (const int64_t rows = distances.condensed_rows) {
    view.matrix.condensed_rows = rows;
    view.batch_stride = rows * (rows - 1) / 2;
  }
  return view;
}

// The limit belongs to the kernel, not to one launch, so it is never lowered: another thread or a captured graph may be
// about to use more than this launch does.
void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
  if (attributes.maxDynamicSharedSizeBytes >= bytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
}

plan::Device device_properties(int device) {
  static std::mutex mutex;
  static std::map<int, plan::Device> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  plan::Device properties = found != known.end() ? found->second : known[device] = query(device);
  if (const auto& card = pretended_card) {
    properties.capability = card->capability;
    properties.threads_per_sm = card->threads_per_sm;
    properties.shared_bytes_per_sm = card->shared_bytes_per_sm;
    properties.float64_slowdown = card->float64_slowdown;
  }
  if (const int pretended = switches.num_sms) {
    properties.bytes_per_ns *= double(pretended) / properties.num_sms;
    properties.num_sms = pretended;
  }
  return properties;
}

void run(const plan::Plan& plan, void* workspace, int device, void* stream) {
  select(device);
  for (const plan::Pass& pass : plan.passes) {
    plan::for_each_launch(pass, plan.device, [&](const Launch& launch) {
      dispatch({plan, pass, launch, workspace, static_cast<cudaStream_t>(stream)});
      check(cudaGetLastError(), plan::name_of(launch.kernel));
      return true;
    });
  }
}

void copy_to_host(void* to, const void* from, size_t bytes, void* untyped_stream) {
  const cudaStream_t stream = static_cast<cudaStream_t>(untyped_stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream, &capture), "asking about the stream");
  if (capture != cudaStreamCaptureStatusNone)
    throw std::runtime_error("a CUDA graph cannot read the number of pairs on the host. Give radius a capacity.");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copying to the host");
  check(cudaStreamSynchronize(stream), "waiting for the stream");
}

}  // namespace cdist::cuda
