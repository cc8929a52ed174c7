// Stores rows of a tile from shared memory, at any alignment.
#pragma once

namespace cdist::cuda {

// kLanes adjacent lanes write out[start + c] = values[c] for c in [begin, end). The lanes start on a sector boundary,
// so that no two store instructions of a row touch the same sector.
template <int kCols, int kLanes, class Stored, class T>
__device__ __forceinline__ void store_row(Stored* out, int64_t start, const T* values, int begin, int end) {
  const int lane = threadIdx.x % kLanes - int(start & 7);
#pragma unroll
  for (int c = 0; c <= kCols; c += kLanes) {
    if (lane + c >= begin && lane + c < end) out[start + lane + c] = values[lane + c];
  }
}

}  // namespace cdist::cuda
