#include "bindings/python.h"

#include <atomic>
#include <functional>

#include "bindings/module.h"

namespace cdist::bindings {
namespace {

// An exception whose Python form is ours to choose. Between an op and its caller lies torch, with its own copy of
// pybind11, and that lets this one base class through.
class PythonError final : public py::builtin_exception {
 public:
  PythonError(const std::string& message, std::function<void()> set)
      : builtin_exception(message), set_(std::move(set)) {}
  void set_error() const override { set_(); }

 private:
  std::function<void()> set_;
};

std::atomic<double> launch_ms;
std::atomic<int64_t> workspace_bytes;
std::string hook;
PyObject* out_of_memory_error;
unsigned long main_thread;

}  // namespace

Limits limits_in_force() { return {launch_ms, workspace_bytes}; }

const std::string& allocation_hook() { return hook; }

void throw_out_of_memory(const std::string& message) {
  throw PythonError(message, [message] { PyErr_SetString(out_of_memory_error, message.c_str()); });
}

void throw_value_error(const std::string& message) { throw py::value_error(message); }

void check_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() == 0) return;
  py::error_already_set raised;
  throw PythonError("interrupted by a signal", [raised]() mutable { raised.restore(); });
}

void bind_settings(py::module_& module) {
  out_of_memory_error = py::object(py::module_::import("torch").attr("OutOfMemoryError")).release().ptr();
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  module.attr("min_launch_ms") = kMinLimits.launch_ms;
  module.attr("min_workspace_bytes") = kMinLimits.workspace_bytes;
  module.def("set_limits", [](double ms, int64_t bytes) {
    launch_ms = max(ms, kMinLimits.launch_ms);
    workspace_bytes = max(bytes, kMinLimits.workspace_bytes);
  });
  module.def("get_limits", [] { return py::make_tuple(launch_ms.load(), workspace_bytes.load()); });
  module.def("set_allocation_hook", [](const std::string& op) { hook = op; });
}

}  // namespace cdist::bindings
