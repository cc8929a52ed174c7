// pybind11 bindings: build facts and the planner. Importing the module also registers the ops of ops.cpp.
#include <pybind11/pybind11.h>

#include "cpu/cpu.h"

PYBIND11_MODULE(_C, module) {
  module.attr("cuda_version") = CDIST_CUDA_VERSION;
  module.attr("cuda_architectures") = CDIST_CUDA_ARCHITECTURES;
  module.attr("least_launch_ms") = cdist::kLeastLimits.launch_ms;
  module.attr("least_workspace_bytes") = cdist::kLeastLimits.workspace_bytes;
  module.def("instruction_set", &cdist::cpu::instruction_set);
}
