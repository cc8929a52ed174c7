// The pivot tables of distance_gemm. For a row a with pivot c_a, the entry for pivot c is |a - c|^2 - |c_a - c|^2 / 2.
//
// The table of a tile of rows is [pivot][row]. It follows that tile's packed tiles in the workspace, and streams
// through the same pipeline, as a few more steps.
#pragma once

#include "cuda/mainloop/gemm.cuh"

namespace cdist::cuda {

using plan::kPivots;

template <class T>
inline constexpr int kTableSteps = plan::table_steps(sizeof(T));

// An entry's index is table_line(pivot) ^ place. The swizzle spreads the lines of different pivots over the banks.
__device__ __forceinline__ int table_line(int pivot) { return pivot * plan::kGemmTile + pivot % 4 * 8; }

// A column's place is its index. Rows are interleaved, so that the two rows of a thread are adjacent.
__device__ __forceinline__ int table_place_of_row(int row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

#if __CUDA_ARCH__ >= 800

// What a block keeps in shared memory of the columns of a tile.
template <class T>
struct alignas(16) TileColumns {
  RowStats<T> stats[kGemmTile];
  int lines[kGemmTile];
};

// Adds to each of the thread's pairs the entry of its row for its column's pivot, and the entry of its column for its
// row's pivot. x_pivots are those of the thread's rows, and y_lines holds the table_line of each column's.
template <class T, class Stages>
__device__ __forceinline__ void add_table_entries(T (&sums)[kWarpSums], Stages& pipeline, int first_step,
                                                  const int (&x_pivots)[2], const int* y_lines) {
  constexpr unsigned kStepEntries = plan::kPackedTileBytes / sizeof(T);
  const int own_rows = table_place_of_row(threadIdx.x / kWarp * kWarpRows + sum_row(0));
#pragma unroll 1
  for (int step = 0; step < kTableSteps<T>; ++step) {
    const T* x_table = reinterpret_cast<const T*>(pipeline.acquire(first_step + step));
    const T* y_table = x_table + kStepEntries;
    pipeline.refill(first_step + step);
    // XOR with this leaves an index below kStepEntries only if the entry is in this step.
    const int in_step = step * kStepEntries;
#pragma unroll
    for (int e = 0; e < kWarpSums; e += 4) {
      int lines[2];
      load_vector<2>(lines, y_lines + sum_col(e));
#pragma unroll
      for (int col = 0; col < 2; ++col) {
        T entries[2] = {};
        if (const unsigned at = lines[col] ^ own_rows ^ in_step; at < kStepEntries)
          load_vector<2>(entries, x_table + at);
        sums[e + col] += entries[0];
        sums[e + col + 2] += entries[1];
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const unsigned line = table_line(x_pivots[h]) ^ in_step;
      if (line >= kStepEntries) continue;
#pragma unroll
      for (int e = 2 * h; e < kWarpSums; e += 4) {
        T entries[2];
        load_vector<2>(entries, y_table + (line ^ sum_col(e % 16)) + e / 16 * 32);
        sums[e] += entries[0];
        sums[e + 1] += entries[1];
      }
    }
    __syncwarp();
    pipeline.release();
  }
}

#endif

}  // namespace cdist::cuda
