// The parts of the Python module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace cdist::bindings {

namespace py = pybind11;

void bind_settings(py::module_& module);
void bind_plans(py::module_& module);

}  // namespace cdist::bindings
