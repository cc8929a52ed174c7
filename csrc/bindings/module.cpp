// pybind11 bindings: build facts, the planner and recordings. Importing the module also registers the ops of ops.cpp.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>

#include "bindings/recording.h"
#include "core/switches.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "ops/describe.h"

namespace py = pybind11;
using namespace py::literals;

namespace cdist {
namespace {

py::tuple as_tuple(plan::Extent extent) { return py::make_tuple(extent.batches, extent.rows, extent.cols); }

py::dict as_dict(const plan::Launch& launch) {
  return py::dict("kernel"_a = plan::name_of(launch.kernel), "origin"_a = as_tuple(launch.origin),
                  "size"_a = as_tuple(launch.size), "first_split"_a = launch.first_split, "splits"_a = launch.splits,
                  "grid"_a = py::make_tuple(launch.grid_x, launch.grid_y, launch.grid_z),
                  "first_block"_a = launch.first_block, "end_block"_a = launch.end_block, "threads"_a = launch.threads,
                  "lanes"_a = launch.lanes, "overlaps"_a = launch.overlaps, "worst_ms"_a = launch.worst_ms);
}

// Lists only the first launches of each pass: a plan can have billions.
py::dict as_dict(const plan::Plan& whole, size_t max_launches) {
  py::list passes;
  for (const plan::Pass& pass : whole.passes) {
    py::list launches;
    plan::for_each_launch(pass, whole.device, [&](const plan::Launch& launch) {
      launches.append(as_dict(launch));
      return launches.size() < max_launches;
    });
    passes.append(py::dict("kernel"_a = plan::name_of(pass.kernel), "size"_a = as_tuple(pass.size),
                           "redoes"_a = pass.flags_offset >= 0 && !pass.gemm.features, "group"_a = pass.selection.group,
                           "tile"_a = as_tuple(pass.tile), "row_phases"_a = pass.row_phases, "k_size"_a = pass.k_size,
                           "splits"_a = pass.splits, "split_length"_a = pass.split_length,
                           "shared_bytes"_a = pass.shared_bytes, "workspace_bytes"_a = pass.workspace_bytes,
                           "launch_count"_a = plan::count_launches(pass), "launches"_a = launches));
  }
  return py::dict("passes"_a = passes, "workspace_bytes"_a = whole.workspace_bytes);
}

py::dict as_dict(const cpu::Summary& summary) {
  return py::dict("kernel"_a = summary.kernel, "tasks"_a = summary.tasks,
                  "workspace_bytes"_a = summary.workspace_bytes);
}

// Planning reads no element, so any address serves, as long as only one tensor has it.
TensorView layout(uintptr_t address, Dtype dtype, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
  if (sizes.size() != strides.size()) throw std::invalid_argument("a layout needs one stride for each size");
  return {reinterpret_cast<void*>(address), dtype, sizes, strides};
}

// Forward, and backward for both inputs with an upstream gradient laid out as the output is.
py::tuple plan_call(const TensorView& x1, const TensorView& x2, const TensorView& out, const Options& options,
                    double launch_ms, int64_t workspace_bytes, std::optional<plan::Device> device, int threads,
                    size_t max_launches) {
  const Limits limits = checked_limits(launch_ms, workspace_bytes);
  const Problem forward = describe_forward(x1, x2, out, options),
                backward = describe_backward(x1, x2, out, &out, options);
  const auto gradient = [&](const TensorView& input) {
    return Gradient{is_empty(input) ? nullptr : out.data, out.dtype};
  };
  if (!device) {
    return py::make_tuple(as_dict(cpu::summarize_forward(forward, limits, threads)),
                          as_dict(cpu::summarize_backward(backward, gradient(x1), gradient(x2), limits, threads)));
  }
  return py::make_tuple(as_dict(plan::forward(forward, *device, limits), max_launches),
                        as_dict(plan::backward(backward, gradient(x1), gradient(x2), *device, limits), max_launches));
}

py::dict plan_search(const TensorView& x1, const TensorView& x2, const TensorView& distances, const Options& options,
                     double launch_ms, int64_t workspace_bytes, const plan::Device& device, size_t max_launches) {
  const IntegerView indices{nullptr, distances.sizes, distances.strides};
  const Search search = describe_search(x1, x2, nullptr, nullptr, distances, indices, options, false);
  return as_dict(plan::search(search, device, checked_limits(launch_ms, workspace_bytes)), max_launches);
}

py::dict plan_search_backward(const TensorView& x1, const TensorView& x2, const TensorView& grad_output,
                              const Options& options, double launch_ms, int64_t workspace_bytes,
                              const plan::Device& device, size_t max_launches, bool sorted) {
  const IntegerView indices{nullptr, grad_output.sizes, grad_output.strides};
  Search search = describe_search_backward(x1, x2, grad_output, &grad_output, indices, nullptr, nullptr, options);
  if (sorted) search.sorted_slots = search.starts = static_cast<const int64_t*>(grad_output.data);
  return as_dict(plan::search_backward(search, describe_gradient(&x1, x1), describe_gradient(&x2, x2), false, device,
                                       checked_limits(launch_ms, workspace_bytes)),
                 max_launches);
}

plan::Device device_properties([[maybe_unused]] int index) {
#ifdef CDIST_WITH_CUDA
  return cuda::device_properties(index);
#else
  throw std::runtime_error(cuda::kNotBuilt);
#endif
}

}  // namespace
}  // namespace cdist

PYBIND11_MODULE(_C, module) {
  using namespace cdist;
  module.attr("cuda_version") = CDIST_CUDA_VERSION;
  module.attr("cuda_architectures") = CDIST_CUDA_ARCHITECTURES;
  module.attr("min_launch_ms") = kMinLimits.launch_ms;
  module.attr("min_workspace_bytes") = kMinLimits.workspace_bytes;
  module.def("instruction_set", &cpu::instruction_set);

  py::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64);
  py::class_<TensorView>(module, "Layout").def(py::init(&layout), "address"_a, "dtype"_a, "sizes"_a, "strides"_a);
  py::class_<Options>(module, "Options")
      .def(py::init<double, bool, bool, bool>(), "p"_a, "allow_mm"_a, "squared"_a, "condensed"_a);
  py::class_<plan::Device>(module, "Device")
      .def(py::init<int, int, int, int, int, int, double, double>(), "capability"_a, "compiled_capability"_a,
           "num_sms"_a, "threads_per_sm"_a, "shared_bytes_per_sm"_a, "float64_slowdown"_a, "clock_ghz"_a,
           "bytes_per_ns"_a)
      .def_readonly("float64_slowdown", &plan::Device::float64_slowdown)
      .def_readonly("clock_ghz", &plan::Device::clock_ghz)
      .def_readonly("bytes_per_ns", &plan::Device::bytes_per_ns);
  py::class_<Recording>(module, "Recording")
      .def(py::init())
      .def("record",
           [](Recording& recording, const py::function& function, const py::tuple& arguments) {
             const Recording::Scope scope(recording);
             return function(*arguments);
           })
      .def("bind", &Recording::bind)
      .def("replay", &Recording::replay, py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("workspace_bytes", &Recording::workspace_bytes);
  module.def(
      "switch_planner",
      [](bool prefers_gemm, bool unguarded, int num_sms) { plan::switches = {prefers_gemm, unguarded, num_sms}; },
      "prefers_gemm"_a = false, "unguarded"_a = false, "num_sms"_a = 0);
  module.def("device_properties", &device_properties, "index"_a);
  module.def("plan_search", &plan_search, "x1"_a, "x2"_a, "distances"_a, "options"_a, "launch_ms"_a,
             "workspace_bytes"_a, "device"_a, "max_launches"_a);
  module.def("plan_search_backward", &plan_search_backward, "x1"_a, "x2"_a, "grad_output"_a, "options"_a, "launch_ms"_a,
             "workspace_bytes"_a, "device"_a, "max_launches"_a, "sorted"_a);
  module.def("plan_call", &plan_call, "x1"_a, "x2"_a, "out"_a, "options"_a, "launch_ms"_a, "workspace_bytes"_a,
             "device"_a, "threads"_a, "max_launches"_a);
}
