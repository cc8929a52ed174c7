// Reads a pair matrix, a window at a time, straight into the registers where gradient_product weighs it.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/tensor_cores.cuh"

namespace cdist::cuda {

// The pairs of one step of a warp.
struct Window {
  int64_t first_row, first_col;
  int rows, cols;
  BatchOffsets at;
};

// A thread has rows g and g + 8 of the window, and four adjacent columns of every sixteen.
template <class T, int kOwn>
using OwnPairs = T[2][kOwn];

CDIST_INLINE constexpr int column_offset(int e) { return e / 4 * 16 + e % 4; }
__device__ __forceinline__ int own_column(int e) { return threadIdx.x % 4 * 4 + column_offset(e); }

// Numbers stay as raw bits between start and finish, so that nothing waits for the loads in between. The planner has
// checked that a window's strides, in bytes, fit an int.
template <class T, int kOwn>
class PairReader {
 public:
  __device__ __forceinline__ explicit PairReader(const PairMatrix& matrix) : matrix_(matrix) {}

  __device__ __forceinline__ void seek(int64_t base, const Window& window) {
    const int64_t corner = base + window.first_row * matrix_.row_stride + window.first_col * matrix_.col_stride;
    next_ = static_cast<const char*>(matrix_.data) +
            (corner + sum_row(0) * matrix_.row_stride + own_column(0) * matrix_.col_stride) * bytes();
    const auto address = reinterpret_cast<uintptr_t>(matrix_.data) + corner * bytes();
    in_vectors_ = matrix_.col_stride == 1 && matrix_.row_stride % 4 == 0 && address % (4 * bytes()) == 0;
  }

  // Starts loading the window, and moves on to the next. Pairs that do not exist get 0.
  __device__ __forceinline__ void start(OwnPairs<T, kOwn>& values, const Window& window) {
    if (sizeof(T) == 4 && bytes() == 2) {
      start_as<uint16_t>(values, window);
    } else {
      start_as<T>(values, window);
    }
  }

  __device__ __forceinline__ void finish(OwnPairs<T, kOwn>& values, const Window& window) const {
    if constexpr (sizeof(T) == 4) {
      if (matrix_.dtype == Dtype::float32) return;
      // `bits` has the number in its upper or lower half.
      const auto convert = [&](auto from_bits) {
        const bool packed = in_vectors_ && is_whole(window);
#pragma unroll
        for (auto& row : values) {
#pragma unroll
          for (int e = 0; e < kOwn; e += 2) {
            const uint32_t first = __float_as_uint(row[e]), second = __float_as_uint(row[e + 1]);
            row[e] = from_bits(first, false);
            row[e + 1] = packed ? from_bits(first, true) : from_bits(second, false);
          }
        }
      };
      if (matrix_.dtype == Dtype::bfloat16) {
        convert([](uint32_t bits, bool upper) { return __uint_as_float(upper ? bits & 0xffff0000 : bits << 16); });
      } else {
        convert([](uint32_t bits, bool upper) { return float(__ushort_as_half(upper ? bits >> 16 : bits)); });
      }
    }
  }

  // Asks the L2 cache for the window after the next. Between them the lanes touch each of its sectors.
  __device__ __forceinline__ void prefetch() const {
    const int row_step = int(matrix_.row_stride) * bytes(), col_step = int(matrix_.col_stride) * bytes();
    const bool along_cols = matrix_.col_stride == 1;
    const int col = along_cols ? threadIdx.x % 4 * (kOwn - 4) : column_offset(sum_row(0) % kOwn);
    const char* first = next_ + int64_t{4 * kOwn + col} * col_step;
#pragma unroll
    for (int h = 0; h < 2; ++h) asm volatile("prefetch.global.L2 [%0];" ::"l"(first + int64_t{8 * h} * row_step));
  }

 private:
  __device__ __forceinline__ int bytes() const { return sizeof(T) == 8 ? 8 : size_of(matrix_.dtype); }
  static __device__ __forceinline__ bool is_whole(const Window& window) {
    return window.rows == plan::kWarpRows && window.cols == 4 * kOwn;
  }

  template <class Stored>
  __device__ __forceinline__ void start_as(OwnPairs<T, kOwn>& values, const Window& window) {
    const int col_step = int(matrix_.col_stride);
    const Stored* const rows[2] = {reinterpret_cast<const Stored*>(next_),
                                   reinterpret_cast<const Stored*>(next_) + 8 * int(matrix_.row_stride)};
    next_ += int64_t{4 * kOwn * sizeof(Stored)} * col_step;
    const auto for_each = [&](int stride, auto visit) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int e = 0; e < kOwn; e += stride) visit(h, e);
      }
    };
    const auto raw = [](const Stored* source) -> T {
      if constexpr (sizeof(Stored) == 2) {
        return __uint_as_float(__ldg(source));
      } else {
        return __ldg(source);
      }
    };

    if (!is_whole(window)) {
      for_each(1, [&](int h, int e) {
        const bool exists = sum_row(0) + 8 * h < window.rows && own_column(e) < window.cols;
        values[h][e] = exists ? raw(rows[h] + column_offset(e) * col_step) : T(0);
      });
    } else if (in_vectors_) {
      for_each(lesser(4, +kVectorWidth<Stored>), [&](int h, int e) {
        if constexpr (sizeof(Stored) == 2) {
          const float2 pairs = __ldg(reinterpret_cast<const float2*>(rows[h] + column_offset(e)));
          values[h][e] = pairs.x;
          values[h][e + 2] = pairs.y;
        } else {
          const int4 bits = __ldg(reinterpret_cast<const int4*>(rows[h] + column_offset(e)));
          memcpy(&values[h][e], &bits, sizeof(bits));
        }
      });
    } else if (matrix_.row_stride == 1) {
      for_each(1, [&](int h, int e) { values[h][e] = raw(rows[0] + int64_t{column_offset(e)} * col_step + 8 * h); });
    } else {
      for_each(1, [&](int h, int e) { values[h][e] = raw(rows[h] + int64_t{column_offset(e)} * col_step); });
    }
  }

  const PairMatrix& matrix_;
  const char* next_;
  bool in_vectors_;
};

}  // namespace cdist::cuda
