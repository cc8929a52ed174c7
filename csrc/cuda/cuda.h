// The CUDA kernels, as the ops see them. Failures are std::runtime_error.
#pragma once

#include "plan/plan.h"

namespace cdist::cuda {

inline constexpr const char* kNotBuilt =
    "torch_cdist_safe was built without CUDA kernels. Put nvcc on PATH (or set CUDA_HOME) and install it again: "
    "TORCH_CDIST_SAFE_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir <its source>";

plan::Device device_properties(int device);

// Puts every launch of the plan on the stream, and returns without waiting.
void run(const plan::Plan& plan, void* workspace, int device, void* stream);

}  // namespace cdist::cuda
