// The native torch ops: validate, guard the device, find the stream. The only file that includes torch.
//
// They fill the tensors they are given, because an allocation error raised in here would lose its Python type. Each
// returns 0 when it has run, or else the bytes of workspace that it needs, having done nothing.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "bindings/recording.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "ops/describe.h"

namespace cdist {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr uintptr_t kWorkspaceAlignment = 64;

void require_device(const Tensor& tensor, const Tensor& x1, const char* name) {
  const bool same =
      x1.is_cuda() ? tensor.is_cuda() && tensor.get_device_index() == x1.get_device_index() : tensor.is_cpu();
  STD_TORCH_CHECK(same, name, " must be on the CPU or CUDA device of x1");
}

Dtype dtype_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Half) return Dtype::float16;
  if (type == ScalarType::BFloat16) return Dtype::bfloat16;
  if (type == ScalarType::Float) return Dtype::float32;
  STD_TORCH_CHECK(type == ScalarType::Double, name, " must be floating-point, but is ", toString(type));
  return Dtype::float64;
}

enum class Access { read, write };

void* data_of(const Tensor& tensor, Access access, const Tensor& x1, const char* name) {
  require_device(tensor, x1, name);
  void* data = access == Access::write ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const bool is_only_an_offset = reinterpret_cast<uintptr_t>(data) == tensor.storage_offset() * tensor.element_size();
  STD_TORCH_CHECK((data && !is_only_an_offset) || tensor.numel() == 0, name, " has no storage");
  return data;
}

TensorView view_of(const Tensor& tensor, Access access, const Tensor& x1, const char* name) {
  return {data_of(tensor, access, x1, name), dtype_of(tensor, name), tensor.sizes().vec(), tensor.strides().vec()};
}

std::optional<TensorView> view_of(const MaybeTensor& tensor, Access access, const Tensor& x1, const char* name) {
  return tensor ? std::optional(view_of(*tensor, access, x1, name)) : std::nullopt;
}

IntegerView integers_of(const Tensor& tensor, Access access, const Tensor& x1, const char* name) {
  const ScalarType type = tensor.scalar_type();
  STD_TORCH_CHECK(type == ScalarType::Long, name, " must be int64, but is ", toString(type));
  return {static_cast<int64_t*>(data_of(tensor, access, x1, name)), tensor.sizes().vec(), tensor.strides().vec()};
}

std::optional<IntegerView> integers_of(const MaybeTensor& tensor, Access access, const Tensor& x1, const char* name) {
  return tensor ? std::optional(integers_of(*tensor, access, x1, name)) : std::nullopt;
}

template <class View>
const View* pointer_to(const std::optional<View>& stats) {
  return stats ? &*stats : nullptr;
}

struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

Workspace workspace_of(const MaybeTensor& tensor, const Tensor& x1) {
  if (!tensor) return {};
  require_device(*tensor, x1, "the workspace");
  void* data = tensor->mutable_data_ptr();
  STD_TORCH_CHECK(tensor->scalar_type() == ScalarType::Byte && tensor->is_contiguous() &&
                      reinterpret_cast<uintptr_t>(data) % kWorkspaceAlignment == 0,
                  "the workspace must be contiguous uint8, aligned to ", kWorkspaceAlignment, " bytes");
  return {data, data ? tensor->numel() : 0};
}

cpu::Threads torch_threads() {
  return {static_cast<int>(torch::stable::get_num_threads()),
          [](int64_t tasks, void (*body)(int64_t, int64_t, void*), void* context) {
            torch::stable::parallel_for(0, tasks, 1, [=](int64_t begin, int64_t end) { body(begin, end, context); });
          }};
}

#ifdef CDIST_WITH_CUDA

// Looked up at run time, so that one binary loads beside CPU-only builds of torch too.
void* current_stream(int32_t device) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<GetStream>(library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr);
  }();
  void* stream = nullptr;
  STD_TORCH_CHECK(get_stream && get_stream(device, &stream) == AOTI_TORCH_SUCCESS,
                  "torch gave no CUDA stream for device ", device);
  return stream;
}

#endif

template <class Run, class... Job>
int64_t perform(int64_t needed_bytes, const Workspace& workspace, Run run, const Job&... job) {
  if (needed_bytes > workspace.bytes) return needed_bytes;
  run(workspace.data, job...);
  if (Recording* recording = Recording::in_progress()) recording->add(needed_bytes, run, job...);
  return 0;
}

template <class MakePlan, class... Job>
int64_t run_on_cuda([[maybe_unused]] const Tensor& x1, [[maybe_unused]] const MaybeTensor& scratch,
                    [[maybe_unused]] const Limits& limits, [[maybe_unused]] MakePlan make_plan,
                    [[maybe_unused]] const Job&... job) {
#ifdef CDIST_WITH_CUDA
  const int32_t device = x1.get_device_index();
  const auto launch = [device](void* workspace, const plan::Plan& plan) {
    const torch::stable::accelerator::DeviceGuard guard(device);
    cuda::run(plan, workspace, device, current_stream(device));
  };
  const torch::stable::accelerator::DeviceGuard guard(device);
  const plan::Plan plan = make_plan(job..., cuda::device_properties(device), limits);
  return perform(plan.workspace_bytes, workspace_of(scratch, x1), launch, plan);
#else
  STD_TORCH_CHECK(false, cuda::kNotBuilt);
  return 0;
#endif
}

// Runs a job on the device of x1. The three functions all take the job's parts first.
template <class MakePlan, class Summarize, class RunOnCpu, class... Job>
int64_t run(const Tensor& x1, const MaybeTensor& scratch, const Limits& limits, MakePlan make_plan, Summarize summarize,
            RunOnCpu run_on_cpu, const Job&... job) {
  if (x1.is_cuda()) return run_on_cuda(x1, scratch, limits, make_plan, job...);
  const cpu::Threads threads = torch_threads();
  const auto compute = [=](void* workspace, const Job&... parts) { run_on_cpu(parts..., limits, workspace, threads); };
  return perform(summarize(job..., limits, threads.count).workspace_bytes, workspace_of(scratch, x1), compute, job...);
}

int64_t forward(Tensor x1, Tensor x2, Tensor out, MaybeTensor scratch, double p, bool allow_mm, bool squared,
                bool condensed, double launch_ms, int64_t workspace_bytes) {
  const Problem problem =
      describe_forward(view_of(x1, Access::read, x1, "x1"), view_of(x2, Access::read, x1, "x2"),
                       view_of(out, Access::write, x1, "the output"), {p, allow_mm, squared, condensed});
  const Limits limits = checked_limits(launch_ms, workspace_bytes);
  return run(x1, scratch, limits, plan::forward, cpu::summarize_forward, cpu::forward, problem);
}

int64_t backward(Tensor x1, Tensor x2, Tensor grad_output, MaybeTensor distances, MaybeTensor grad1, MaybeTensor grad2,
                 MaybeTensor scratch, double p, bool allow_mm, bool squared, bool condensed, double launch_ms,
                 int64_t workspace_bytes) {
  const TensorView x = view_of(x1, Access::read, x1, "x1"), y = view_of(x2, Access::read, x1, "x2");
  const Problem problem = describe_backward(x, y, view_of(grad_output, Access::read, x1, "the upstream gradient"),
                                            pointer_to(view_of(distances, Access::read, x1, "the distances")),
                                            {p, allow_mm, squared, condensed});
  const Gradient of_x = describe_gradient(pointer_to(view_of(grad1, Access::write, x1, "grad1")), x);
  const Gradient of_y = describe_gradient(pointer_to(view_of(grad2, Access::write, x1, "grad2")), y);
  const Limits limits = checked_limits(launch_ms, workspace_bytes);
  return run(x1, scratch, limits, plan::backward, cpu::summarize_backward, cpu::backward, problem, of_x, of_y);
}

int64_t search(Tensor x1, Tensor x2, MaybeTensor lengths1, MaybeTensor lengths2, Tensor distances, Tensor indices,
               MaybeTensor scratch, double p, bool allow_mm, bool squared, bool exclude_self, double launch_ms,
               int64_t workspace_bytes) {
  const Search job = describe_search(view_of(x1, Access::read, x1, "x1"), view_of(x2, Access::read, x1, "x2"),
                                     pointer_to(integers_of(lengths1, Access::read, x1, "lengths1")),
                                     pointer_to(integers_of(lengths2, Access::read, x1, "lengths2")),
                                     view_of(distances, Access::write, x1, "the distances"),
                                     integers_of(indices, Access::write, x1, "the indices"),
                                     {p, allow_mm, squared, false}, exclude_self);
  const Limits limits = checked_limits(launch_ms, workspace_bytes);
  return run(x1, scratch, limits, plan::search, cpu::summarize_search, cpu::search, job);
}

int64_t search_backward(Tensor x1, Tensor x2, Tensor grad_output, MaybeTensor distances, Tensor indices,
                        MaybeTensor sorted_slots, MaybeTensor starts, MaybeTensor grad1, MaybeTensor grad2,
                        MaybeTensor scratch, double p, bool squared, bool adds_to_grad1, double launch_ms,
                        int64_t workspace_bytes) {
  STD_TORCH_CHECK(x1.is_cuda(), "search_backward has only CUDA kernels, but x1 is not on a CUDA device");
  const TensorView x = view_of(x1, Access::read, x1, "x1"), y = view_of(x2, Access::read, x1, "x2");
  const Search job = describe_search_backward(
      x, y, view_of(grad_output, Access::read, x1, "the upstream gradient"),
      pointer_to(view_of(distances, Access::read, x1, "the distances")),
      integers_of(indices, Access::read, x1, "the indices"),
      pointer_to(integers_of(sorted_slots, Access::read, x1, "the sorted slots")),
      pointer_to(integers_of(starts, Access::read, x1, "the starts")), {p, false, squared, false});
  const Gradient of_x = describe_gradient(pointer_to(view_of(grad1, Access::write, x1, "grad1")), x);
  const Gradient of_y = describe_gradient(pointer_to(view_of(grad2, Access::write, x1, "grad2")), y);
  return run_on_cuda(x1, scratch, checked_limits(launch_ms, workspace_bytes), plan::search_backward, job, of_x, of_y,
                     adds_to_grad1);
}

}  // namespace

STABLE_TORCH_LIBRARY(_torch_cdist_safe_native, library) {
  library.def(
      "forward(Tensor x1, Tensor x2, Tensor(a!) out, Tensor(b!)? workspace, float p, bool allow_mm, bool squared, "
      "bool condensed, float launch_ms, int workspace_bytes) -> int");
  library.def(
      "backward(Tensor x1, Tensor x2, Tensor upstream, Tensor? distances, Tensor(a!)? grad1, Tensor(b!)? grad2, "
      "Tensor(c!)? workspace, float p, bool allow_mm, bool squared, bool condensed, float launch_ms, "
      "int workspace_bytes) -> int");
  library.def(
      "search(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, Tensor(a!) distances, Tensor(b!) indices, "
      "Tensor(c!)? workspace, float p, bool allow_mm, bool squared, bool exclude_self, float launch_ms, "
      "int workspace_bytes) -> int");
  library.def(
      "search_backward(Tensor x1, Tensor x2, Tensor upstream, Tensor? distances, Tensor indices, Tensor? sorted_slots, "
      "Tensor? starts, Tensor(a!)? grad1, Tensor(b!)? grad2, Tensor(c!)? workspace, float p, bool squared, "
      "bool adds_to_grad1, float launch_ms, int workspace_bytes) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_cdist_safe_native, CompositeExplicitAutograd, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("search", TORCH_BOX(&search));
  library.impl("search_backward", TORCH_BOX(&search_backward));
}

}  // namespace cdist
