// The Python module. Importing it also registers the kernels of ops.cpp with torch.
#include "bindings/module.h"

#include "cpu/backend.h"

PYBIND11_MODULE(_C, module) {
  module.attr("cuda_version") = CDIST_CUDA_VERSION;
  module.attr("cuda_architectures") = CDIST_CUDA_ARCHITECTURES;
  module.def("instruction_set", &cdist::cpu::instruction_set);
  cdist::bindings::bind_settings(module);
  cdist::bindings::bind_plans(module);
}
