// The interface to the CUDA kernels. Failures throw OutOfMemory or std::runtime_error.
#pragma once

#include <stdexcept>

#include "plan/plan.h"

namespace cdist::cuda {

// The driver loads each kernel at its first launch, and takes the memory for that itself.
struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

plan::Device device_properties(int device);

// Enqueues every launch of the plan on the stream, and returns without waiting.
void run(const plan::Plan& plan, void* workspace, int device, void* stream);

// Waits for the stream. It refuses one that is being captured.
void copy_to_host(void* to, const void* from, size_t bytes, void* stream);

}  // namespace cdist::cuda
