// What the ops need from Python. They cannot include pybind11 themselves, as it clashes with torch's headers.
#pragma once

#include <string>

#include "core/problem.h"

namespace cdist::bindings {

// The process-wide limits, which limits() sets.
Limits limits_in_force();

// For tests: the name of an op (Tensor like, int[] sizes, ScalarType dtype) -> Tensor that makes every allocation in
// place of torch.empty. It is empty if there is none.
const std::string& allocation_hook();

// Reaches Python as torch.OutOfMemoryError.
[[noreturn]] void throw_out_of_memory(const std::string& message);

// Reaches Python as ValueError, which std::invalid_argument does not on torch 2.16.
[[noreturn]] void throw_value_error(const std::string& message);

// Runs Python's signal handlers, and throws what they raise.
void check_signals();

}  // namespace cdist::bindings
