// Loads grad_output or the distances into registers for gradient_gemm, one window of pairs at a time.
//
// A warp copies its own windows to shared memory, up to two steps ahead. Each line of a window (a row or a column,
// whichever is contiguous) is copied as the aligned 16-byte chunks that contain it, so any alignment and dtype works. A
// matrix with no contiguous axis, and the last columns of any matrix, are read from global memory on demand.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/arch/tensor_cores.cuh"

namespace cdist::cuda {

// The pairs that a warp handles in one step.
struct Window {
  int64_t first_row, first_col;
  int rows;
  BatchOffsets at;
};

// What a kernel knows about its pair matrices at compile time. Run-time dispatch takes a third of a step's time.
struct AnyLayout {
  static constexpr bool kIsKnown = false;
  static constexpr int kPrefetchBytes = 128;

  static __device__ __forceinline__ int stages(int planned) { return planned; }
  static __device__ __forceinline__ bool along_cols(const PairMatrix& matrix) { return matrix.col_stride == 1; }
  template <class T, class Visit>
  static __device__ __forceinline__ void with_elements(const PairMatrix& matrix, Visit visit) {
    cuda::with_elements<T>(matrix, visit);
  }
};

template <class Stored, bool kAlongCols>
struct KnownLayout {
  static constexpr bool kIsKnown = true;
  static constexpr int kStages = 2;
  // Along a row, 256 bytes also cover the next step, which saves a DRAM page activation.
  static constexpr int kPrefetchBytes = kAlongCols ? 256 : 128;

  static __device__ __forceinline__ int stages(int) { return kStages; }
  static __device__ __forceinline__ bool along_cols(const PairMatrix&) { return kAlongCols; }
  template <class T, class Visit>
  static __device__ __forceinline__ void with_elements(const PairMatrix& matrix, Visit visit) {
    visit(static_cast<Stored*>(matrix.data));
  }
};

// A thread has rows g and g + 8 of the window, and every fourth column.
template <class T, int kOwn>
using OwnPairs = T[2][kOwn];

__device__ __forceinline__ int own_column(int e) { return threadIdx.x % 4 + 4 * e; }

// The planner has checked that a window's strides, in bytes, fit in an int. The whole warp must call each member.
// Between copy() and read() it must commit and wait for the copies, and between read() and copy() it must synchronise.
template <class T, int kOwn, class Layout>
class PairReader {
 public:
  __device__ __forceinline__ PairReader(const PairMatrix& matrix, char* stages, int stage_count)
      : matrix_(matrix), stages_(stages), stage_count_(stage_count) {}

  // Starts at `window`, in a matrix of `cols` columns, for at most `steps` steps.
  __device__ __forceinline__ void seek(int64_t base, const Window& window, int64_t cols, int steps) {
    const int lane = threadIdx.x % plan::kWarp, shift = chunk_bits(), chunks = 1 << shift;
    corner_ = static_cast<const char*>(matrix_.data) +
              (base + window.first_row * matrix_.row_stride + window.first_col * matrix_.col_stride) * bytes();
    const char* line = corner_ + int64_t{lane >> shift} * line_stride();
    source_ = line - misalignment(line) + (lane & (chunks - 1)) * kChunk;
    destination_ = shared_address(stages_) + (lane >> shift) * pitch() + (lane & (chunks - 1)) * kChunk;
    const int lines = along_cols() || window.rows <= 0 ? window.rows : kCols;
    const int rounds = min(max(lines - (lane >> shift) + lines_at_once() - 1, 0) / lines_at_once(), +kRounds);
    const bool overhangs = misalignment(line) != 0 && (lane & (chunks - 1)) == chunks - 1;
    copies_ = ((1 << rounds) - 1) * (overhangs ? 1 + (1 << kRounds) : 1);
    source_jump_ = lines_at_once() * line_stride();
    destination_jump_ = lines_at_once() * pitch();
    step_bytes_ = kCols * int(matrix_.col_stride) * bytes();
    offsets_[0] = offset_of(sum_row(0), own_column(0));
    offsets_[1] = offset_of(sum_row(0), own_column(1));

    // A copy may run past its window, but not past the matrix.
    const bool exact = misalignment(corner_) == 0 && line_stride() % kChunk == 0 && window.rows == plan::kWarpRows;
    const bool has_lines = along_cols() || (matrix_.row_stride == 1 && matrix_.col_stride >= 8);
    const int64_t whole = (cols - window.first_col - (exact ? 0 : 8)) / kCols;
    to_read_ = to_copy_ = has_lines && stage_count_ > 0 ? int(min<int64_t>(whole, steps)) : 0;
    read_stage_ = copy_stage_ = 0;
  }

  __device__ __forceinline__ void copy() {
    const unsigned copies = to_copy_-- > 0 ? copies_ : 0;
#pragma unroll
    for (int u = 0; u < kRounds; ++u) {
      if (Layout::kIsKnown && u * plan::kWarp * kChunk >= plan::kWarpRows * kCols * bytes()) break;
      const uint32_t destination = destination_ + copy_stage_ + u * destination_jump_;
      const char* source = source_ + int64_t{source_jump_} * u;
      copy_chunk_async_if<Layout::kPrefetchBytes>(copies & 1 << u, destination, source);
      copy_chunk_async_if(copies & 1 << (kRounds + u), destination + kChunk, source + kChunk);
    }
    source_ += step_bytes_;
    copy_stage_ ^= other_stage();
  }

  __device__ __forceinline__ bool is_staged() const { return to_read_ > 0; }

  // Out-of-bounds columns get 0, and out-of-bounds rows get garbage.
  __device__ __forceinline__ void read(OwnPairs<T, kOwn>& values, const Window& window, int64_t cols) const {
    Layout::template with_elements<T>(matrix_, [&](auto* elements) {
      using Stored = std::remove_pointer_t<decltype(elements)>;
      constexpr int kSize = sizeof(Stored), kRowPitch = kCols * kSize + kChunk,
                    kColPitch = plan::kWarpRows * kSize + kChunk;
      const auto fill = [&](auto value_at) {
#pragma unroll
        for (int e = 0; e < 2 * kOwn; ++e) values[e % 2][e / 2] = value_at(e % 2, e / 2);
      };
      const auto staged = [&](int offset) {
        return T(*reinterpret_cast<const Stored*>(stages_ + read_stage_ + offset));
      };
      if (!is_staged()) {
        const int cols_left = int(min<int64_t>(cols - window.first_col, kCols));
        fill([&](int h, int e) {
          const int row = sum_row(2 * h), col = own_column(e);
          return row < window.rows && col < cols_left ? unstaged<Stored>(row, col) : T(0);
        });
      } else if (along_cols()) {
        fill([&](int h, int e) { return staged(offsets_[0] + 8 * h * kRowPitch + 4 * e * kSize); });
      } else {
        fill([&](int h, int e) { return staged(offsets_[e % 2] + e / 2 * 8 * kColPitch + 8 * h * kSize); });
      }
    });
  }

  __device__ __forceinline__ void advance() {
    corner_ += step_bytes_;
    read_stage_ ^= other_stage();
    --to_read_;
  }

 private:
  static constexpr int kCols = 4 * kOwn, kChunk = plan::kVectorBytes, kRounds = 4;

  static __device__ __forceinline__ int misalignment(const char* at) {
    return reinterpret_cast<uintptr_t>(at) % kChunk;
  }
  __device__ __forceinline__ int bytes() const {
    int size;
    Layout::template with_elements<T>(matrix_, [&](auto* elements) { size = sizeof(*elements); });
    return size;
  }
  __device__ __forceinline__ bool along_cols() const { return Layout::along_cols(matrix_); }
  __device__ __forceinline__ int other_stage() const {
    return stage_count_ > 1 ? plan::window_bytes(kCols, bytes()) : 0;
  }
  __device__ __forceinline__ int chunk_bits() const { return __ffs(pitch() / kChunk - 1) - 1; }
  __device__ __forceinline__ int lines_at_once() const { return plan::kWarp >> chunk_bits(); }
  __device__ __forceinline__ int pitch() const { return (along_cols() ? kCols : plan::kWarpRows) * bytes() + kChunk; }
  __device__ __forceinline__ int line_stride() const {
    return int(along_cols() ? matrix_.row_stride : matrix_.col_stride) * bytes();
  }

  __device__ __forceinline__ int offset_of(int row, int col) const {
    const int line = along_cols() ? row : col, place = along_cols() ? col : row;
    return line * pitch() + (misalignment(corner_) + unsigned(line) * line_stride()) % kChunk + place * bytes();
  }

  template <class Stored>
  __device__ __forceinline__ T unstaged(int row, int col) const {
    return T(__ldg(reinterpret_cast<const Stored*>(corner_) +
                   (row * int(matrix_.row_stride) + col * int(matrix_.col_stride))));
  }

  const PairMatrix& matrix_;
  char* stages_;
  int stage_count_;

  const char *corner_, *source_;
  uint32_t destination_;
  unsigned copies_;  // a bit for the lane's chunk in each round, then one for each chunk past the end of a line
  int offsets_[2], source_jump_, destination_jump_, step_bytes_;
  int to_read_, to_copy_, read_stage_, copy_stage_;
};

}  // namespace cdist::cuda
