// Takes the place of the kernels in a build without nvcc.
#include <stdexcept>

#include "cuda/cuda.h"

namespace cdist::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "torch_cdist_safe was built without CUDA kernels. Put nvcc on PATH (or set CUDA_HOME) and install it again: "
      "TORCH_CDIST_SAFE_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir <its source>");
}

}  // namespace

plan::Device device_properties(int) { refuse(); }
void run(const plan::Plan&, void*, int, void*) { refuse(); }
void copy_to_host(void*, const void*, size_t, void*) { refuse(); }

}  // namespace cdist::cuda
