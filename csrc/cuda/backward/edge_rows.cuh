// How gradient_edges loads an edge's row of y.
#pragma once

#include "cuda/backward/row_sums.cuh"

namespace cdist::cuda {

// Rows of any type, without scalings.
template <class T>
struct StoredRows {
  const EdgeVjp& vjp;
  int64_t feature;  // the thread's first

  __device__ __forceinline__ int64_t offset_of(int64_t matrix, int64_t row) const {
    return matrix + row * vjp.y.row_stride;
  }

  template <int kCount, class Terms>
  __device__ __forceinline__ void load(T (&rows)[kEdgesInFlight][kCount], OwnFeatures<kCount> own,
                                       const Terms& terms) const {
    if (sizeof(T) == 8 || !vjp.y.is_half())
      return PlainRows<T>{static_cast<const T*>(vjp.y.data) + feature}.load(rows, own, terms);
    HalfBits bits[kEdgesInFlight][kCount];
    PlainRows<HalfBits>{static_cast<const HalfBits*>(vjp.y.data) + feature}.load(bits, own, terms);
#pragma unroll
    for (int e = 0; e < kEdgesInFlight * kCount; ++e)
      rows[e / kCount][e % kCount] = float_of_half(bits[e / kCount][e % kCount], vjp.y.dtype);
  }
};

// Rows of a half type with scalings. An offset counts rows, so that it finds both a row and its scaling.
struct ScaledRows {
  const EdgeVjp& vjp;
  int64_t feature;

  __device__ __forceinline__ int64_t offset_of(int64_t matrix, int64_t row) const {
    return vjp.scaled_row(matrix, row);
  }

  template <int kCount, class Terms>
  __device__ __forceinline__ void load(float (&rows)[kEdgesInFlight][kCount], OwnFeatures<kCount> own,
                                       const Terms& terms) const {
#pragma unroll
    for (int n = 0; n < kEdgesInFlight; ++n) {
      const int64_t row = terms[n].y_offset;
      const RowScaling scaling = terms[n].exists() ? load_scaling(vjp.y.scalings + row) : RowScaling{};
      HalfBits bits[kCount];
      own.only_if(terms[n].exists()).load(bits, row_of<HalfBits>(vjp.y, feature, row));
#pragma unroll
      for (int k = 0; k < kCount; ++k) rows[n][k] = scaling(float_of_half(bits[k], vjp.y.dtype));
    }
  }
};

}  // namespace cdist::cuda
