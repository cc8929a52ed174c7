// Computes the weights of one step of gradient_tiles from grad_output and the distances, into shared memory.
#pragma once

#include "cuda/arch/memory.cuh"

namespace cdist::cuda::tiles {

inline constexpr int kRows = plan::kGradientRows;

template <class T>
inline constexpr int kStep = plan::kGradientStepBytes / sizeof(T);

// The pairs of one step: the block's rows by `count` columns.
struct Window {
  int64_t first_row, first_col;
  int rows, count;
  BatchOffsets at;
};

// Weights are staged as [column][part][row].
template <class T>
struct Staged {
  T *weights, *others;
  int pitch;
};

// The first `rows` of a group's rows in one column, and 0 for the others. Half types are converted in a step of their
// own, so that no load waits for an earlier one.
template <class T>
struct Column {
  T at[kRows];

  __device__ __forceinline__ void load(const PairMatrix& matrix, int64_t base, int64_t row, int64_t col, int rows) {
    const auto load_as = [&](const auto* source, auto to_register) {
      if (matrix.condensed_rows) {
        T gathered[kRows];
#pragma unroll 1
        for (int r = 0; r < kRows; ++r)
          gathered[r] = r < rows && row + r != col ? to_register(source[base + matrix.offset(row + r, col)]) : T(0);
        memcpy(at, gathered, sizeof(at));
        return;
      }
      source += base + row * matrix.row_stride + col * matrix.col_stride;
#pragma unroll
      for (int r = 0; r < kRows; ++r, source += matrix.row_stride) at[r] = r < rows ? to_register(__ldg(source)) : T(0);
    };
    if constexpr (sizeof(T) == 4) {
      if (matrix.dtype != Dtype::float32)
        return load_as(static_cast<const uint16_t*>(matrix.data), [](uint32_t bits) { return __uint_as_float(bits); });
    }
    load_as(static_cast<const T*>(matrix.data), [](T value) { return value; });
  }

  __device__ __forceinline__ void convert(const PairMatrix& matrix) {
    with_elements<T>(matrix, [&](auto* elements) {
      if constexpr (sizeof(*elements) == 2) {
#pragma unroll
        for (T& value : at) {
          const uint16_t bits = bits_of(value);
          std::remove_pointer_t<decltype(elements)> stored;
          memcpy(&stored, &bits, sizeof(bits));
          value = stored;
        }
      }
    });
  }
};

// Returns whether the rule is valid for these pairs.
template <bool kFast, class Rule, class T, int kParts>
__device__ __forceinline__ bool compute_weights(const Rule& rule, const T (&grad_output)[kRows],
                                                const T (&distances)[kRows], T (&parts)[kParts][kRows]) {
  bool is_valid = true;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto weight = rule.grad_coefficient(grad_output[r], distances[r]);
    if constexpr (kFast) is_valid &= rule.is_valid(weight, grad_output[r], distances[r]);
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part][r] = weight.part[part];
  }
  return is_valid;
}

template <class T, int kParts>
__device__ __forceinline__ void store_column(const Staged<T>& staged, int row, int col,
                                             const T (&parts)[kParts][kRows]) {
#pragma unroll
  for (int e = 0; e < kParts * kRows; e += kVectorWidth<T>)
    store_vector<kVectorWidth<T>>(staged.weights + (col * kParts + e / kRows) * staged.pitch + row + e % kRows,
                                  &parts[e / kRows][e % kRows]);
}

// For any window, layout and dtype. Returns whether the rule is valid for all of this thread's pairs.
template <bool kFast, class Rule, class T>
__device__ __forceinline__ bool stage_weights(const Rule& rule, const Problem& problem, const Window& window,
                                              const Staged<T>& staged) {
  // A thread takes one column of one group of rows. Lanes run along whichever axis is adjacent in memory.
  const bool along_cols = llabs(problem.grad_output.col_stride) <= llabs(problem.grad_output.row_stride) ||
                          problem.grad_output.condensed_rows;
  const int groups = (window.rows + kRows - 1) / kRows, items = (along_cols ? groups : (groups + 3) / 4 * 4) * kStep<T>;
  bool is_valid = true;
#pragma unroll 1
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    const int col = (along_cols ? item : item / 4) % kStep<T>;
    const int row = kRows * (along_cols ? item / kStep<T> : item / (4 * kStep<T>)*4 + item % 4);
    if (col >= window.count || row >= window.rows) continue;
    Column<T> grad_output, distances;
    const int64_t i = window.first_row + row, j = window.first_col + col;
    grad_output.load(problem.grad_output, window.at.grad_output, i, j, window.rows - row);
    if (problem.distances.data) {
      distances.load(problem.distances, window.at.distances, i, j, window.rows - row);
      distances.convert(problem.distances);
    } else {
#pragma unroll
      for (T& distance : distances.at) distance = 1;
    }
    grad_output.convert(problem.grad_output);
    T parts[Rule::Coefficient::kSize][kRows];
    is_valid &= compute_weights<kFast>(rule, grad_output.at, distances.at, parts);
    store_column(staged, row, col, parts);
  }
  return is_valid;
}

// The common layout: both pair matrices are float32, with the same strides. One of those is 1, and the
// other is line_stride. That is 0 for any other layout.
struct DenseLayout {
  int line_stride;
  bool along_cols;

  static DenseLayout of(const Problem& problem) {
    const PairMatrix &matrix = problem.grad_output, &distances = problem.distances;
    const bool matches =
        !distances.data || (distances.dtype == matrix.dtype && distances.row_stride == matrix.row_stride &&
                            distances.col_stride == matrix.col_stride);
    const bool along_cols = matrix.col_stride == 1;
    const int64_t stride = along_cols ? matrix.row_stride : matrix.row_stride == 1 ? matrix.col_stride : 0;
    const bool is_dense = matches && matrix.dtype == Dtype::float32 && !matrix.condensed_rows && stride < (1 << 21);
    return {is_dense ? int(stride) : 0, along_cols};
  }
};

// stage_weights for a window with all its columns, in a third of the instructions. A thread takes one pair from each of
// kRows adjacent lines. The rows past the window's end repeat its last one.
template <class Rule, class T>
__device__ __forceinline__ bool stage_dense_weights(const Rule& rule, const Problem& problem, DenseLayout layout,
                                                    const Window& window, const Staged<T>& staged) {
  constexpr int kParts = Rule::Coefficient::kSize, kMaxPrefetchedRows = 128;
  const int64_t corner = problem.grad_output.offset(window.first_row, window.first_col);
  const T* const grad_outputs =
      opaque(static_cast<const T*>(problem.grad_output.data) + window.at.grad_output + corner);
  const T* const all_distances = opaque(static_cast<const T*>(problem.distances.data) + window.at.distances + corner);
  const bool has_distances = problem.distances.data, has_next = window.first_col + 2 * kStep<T> <= problem.cols;
  const int rows = (window.rows + kRows - 1) / kRows * kRows, last_row = window.rows - 1;
  const int stride = layout.line_stride, last_line = (layout.along_cols ? last_row : kStep<T> - 1) * stride;
  bool is_valid = true;
#pragma unroll 1
  for (int item = threadIdx.x; item < rows * (kStep<T> / kRows); item += blockDim.x) {
    const int strip = (item >= rows) + (item >= 2 * rows) + (item >= 3 * rows);
    const int row = layout.along_cols ? item / kStep<T> * kRows : item - strip * rows;
    const int col = layout.along_cols ? item % kStep<T> : strip * kRows;
    const int first_line = (layout.along_cols ? row : col) * stride,
              in_line = layout.along_cols ? col : min(row, last_row);
    const auto offset = [&](int n) -> unsigned { return min(first_line + n * stride, last_line) + in_line; };
    T grad_output[kRows], distances[kRows], parts[kParts][kRows];
    // The compiler would move each __ldg down to its use, where it would wait for the one before.
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      grad_output[n] = __ldca(grad_outputs + offset(n));
      distances[n] = has_distances ? __ldca(all_distances + offset(n)) : T(1);
    }
    // Together, the items of a step prefetch every sector of the next step. That is slower in tall tiles, whose
    // steps together crowd the L2 cache.
    if (has_next && window.rows <= kMaxPrefetchedRows) {
      const unsigned next = offset(item % kRows) + kStep<T> * (layout.along_cols ? 1 : stride);
      prefetch_sector(grad_outputs + next);
      if (has_distances) prefetch_sector(all_distances + next);
    }
    is_valid &= compute_weights<true>(rule, grad_output, distances, parts);
    if (layout.along_cols) {
      store_column(staged, row, col, parts);
    } else {
#pragma unroll
      for (int e = 0; e < kRows * kParts; ++e)
        staged.weights[(col * kParts + e) * staged.pitch + row] = parts[e % kParts][e / kParts];
    }
  }
  return is_valid;
}

}  // namespace cdist::cuda::tiles
