// The tensor view that the operations use, and the interface for allocating tensors.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/problem.h"

namespace cdist {

using Sizes = std::vector<int64_t>;

struct TensorView {
  void* data;
  Dtype dtype;
  Sizes sizes, strides;
  const char* dtype_name = "";  // for error messages

  size_t rank() const { return sizes.size(); }
  // These two count from the last dimension, as broadcasting aligns them. A missing one has size 1 and stride 0.
  int64_t size(size_t from_end) const { return from_end < rank() ? sizes[rank() - 1 - from_end] : 1; }
  int64_t stride(size_t from_end) const { return size(from_end) == 1 ? 0 : strides[rank() - 1 - from_end]; }
  bool is_empty() const { return std::find(sizes.begin(), sizes.end(), 0) != sizes.end(); }
};

// A contiguous tensor that owns its memory.
struct Array : TensorView {
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

// Allocates memory on one device, aligned to 64 bytes. It throws when out of memory.
class Allocator {
 public:
  virtual Array allocate(Sizes sizes, Dtype dtype) = 0;

  Array workspace(int64_t bytes) { return bytes > 0 ? allocate({bytes}, Dtype::uint8) : Array{}; }

 protected:
  ~Allocator() = default;
};

inline Sizes contiguous_strides(const Sizes& sizes) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0; multiply_checked(stride, max<int64_t>(sizes[d], 1))) strides[d] = stride;
  return strides;
}

}  // namespace cdist
