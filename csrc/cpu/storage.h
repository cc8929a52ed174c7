// Moves lines of values between the computing type and memory of any dtype and stride.
#pragma once

#include "cpu/schedule.h"
#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// Rows of coordinates, restricted to a block.
template <class T>
struct Rows {
  const T* data;
  int64_t stride, count, features;

  CDIST_INLINE Rows(const Points& points, int64_t batch_offset, Range rows, Range k)
      : data(static_cast<const T*>(points.data) + batch_offset + rows.begin * points.row_stride + k.begin),
        stride(points.row_stride),
        count(rows.size()),
        features(k.size()) {}
  CDIST_INLINE Rows sliced(Range k) const { return {{data, stride}, 0, {0, count}, k}; }
  CDIST_INLINE const T* operator[](int64_t row) const { return data + row * stride; }
};

// A half-precision number sits in the low 16 bits of a lane.
using Words = Vector<uint32_t>;

inline constexpr uint32_t kFloat16Sign = 0x8000, kFloat16Infinity = 0x7c00, kFloat16MinNormal = 0x400;
inline constexpr uint32_t kFloat16Nan = 0x7e00, kBfloat16Nan = 0x7fc0;
inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;
inline constexpr int kFloat16DroppedBits = 13, kBfloat16DroppedBits = 16;

// Rounds to nearest, and ties to even.
CDIST_INLINE Words drop_bits(Words bits, int count) {
  return (bits + ((1u << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

CDIST_INLINE Floats widen(Halves halves, Dtype dtype) {
  const Words half = zero_extend(halves);
  if (dtype == Dtype::bfloat16) return Floats(half << kBfloat16DroppedBits);
#ifdef CDIST_CONVERTS_FLOAT16
  return from_float16(halves);
#else
  const Words size = half & ~kFloat16Sign, normal = (size << kFloat16DroppedBits) + kFloat16Rebias;
  const Words subnormal = Words(CDIST_CONVERT_LANES(Vector<int32_t>(size), Floats) * 0x1p-24f);
  const Words bits = size < kFloat16MinNormal ? subnormal : size < kFloat16Infinity ? normal : normal + kFloat16Rebias;
  return Floats(bits | (half & kFloat16Sign) << 16);
#endif
}

CDIST_INLINE Words narrow(Floats value, Dtype dtype) {
  if (dtype == Dtype::bfloat16)
    return value == value ? drop_bits(Words(value), kBfloat16DroppedBits) : splat(kBfloat16Nan);
  const Floats size = absolute(value);
  const Words normal = min(drop_bits(Words(size) - kFloat16Rebias, kFloat16DroppedBits), splat(kFloat16Infinity));
  // The last place of 0.5 is that of a float16 subnormal, so the addition does the rounding.
  const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words bits = size < 0x1p-14f ? subnormal : size == size ? normal : splat(kFloat16Nan);
  return bits | (Words(value) >> 16 & kFloat16Sign);
}

// `count` elements of an array, `stride` apart.
struct Line {
  void* data;
  Dtype dtype;
  int64_t offset, stride, count;

  template <class Element>
  CDIST_INLINE Element* start() const {
    return static_cast<Element*>(data) + offset;
  }
  template <class T>
  CDIST_INLINE bool is_array_of() const {
    return dtype == RealTraits<T>::kDtype && (stride == 1 || count == 1);
  }
};

// Writes whole vectors, so `to` needs room for a vector's worth past the line.
template <class T>
CDIST_NOINLINE void convert_from(Line line, T* to) {
  if (line.dtype == RealTraits<T>::kDtype) {
    for (int64_t n = 0; n < line.count; ++n) to[n] = line.start<T>()[n * line.stride];
  } else if constexpr (sizeof(T) == 4) {
    const uint16_t* const from = line.start<uint16_t>();
    const Dtype dtype = line.dtype;
    int64_t n = 0;
    for (const int64_t whole = line.stride == 1 ? line.count - kLanes<T> : -1; n <= whole; n += kLanes<T>) {
      Halves halves;
      memcpy(&halves, from + n, sizeof halves);
      store(to + n, widen(halves, dtype));
    }
    for (; n < line.count; n += kLanes<T>) {
      Halves halves{};
      for (int lane = 0; lane < min<int64_t>(line.count - n, kLanes<T>); ++lane)
        halves[lane] = from[(n + lane) * line.stride];
      store(to + n, widen(halves, dtype));
    }
  }
}

// The next coordinates of a row of float32 or of a half type, with zeros past its end.
CDIST_INLINE Floats load_widened(const float* from, int64_t available, Dtype) { return load_up_to(from, available); }
CDIST_INLINE Floats load_widened(const uint16_t* from, int64_t available, Dtype dtype) {
  Halves halves{};
  if (CDIST_LIKELY(available >= kLanes<float>)) {
    memcpy(&halves, from, sizeof halves);
    return widen(halves, dtype);
  }
  Halves last{};
  for (int lane = 0; lane < available; ++lane) last[lane] = from[lane];
  return widen(last, dtype);
}

// The vector form of a RowScaling. Its first product is exact.
CDIST_INLINE Floats scaled(Floats coordinates, const RowScaling& by) {
  return fused_multiply_add(multiply_add(coordinates, splat(by.scale), splat(by.shift)), splat(by.factor),
                            splat(by.offset));
}

template <class T>
CDIST_NOINLINE void convert_to(Line line, const T* from) {
  if (line.dtype == RealTraits<T>::kDtype) {
    for (int64_t n = 0; n < line.count; ++n) line.start<T>()[n * line.stride] = from[n];
  } else if constexpr (sizeof(T) == 4) {
    for (int64_t n = 0; n < line.count; n += kLanes<T>) {
      uint16_t* to = line.start<uint16_t>() + n * line.stride;
      const int64_t lanes = min<int64_t>(line.count - n, kLanes<T>);
      const Halves halves = CDIST_CONVERT_LANES(narrow(load_up_to(from + n, lanes), line.dtype), Halves);
      if (line.stride == 1 && lanes == kLanes<T>) {
        memcpy(to, &halves, sizeof halves);
      } else {
        for (int lane = 0; lane < lanes; ++lane) to[lane * line.stride] = halves[lane];
      }
    }
  }
}

template <class T>
CDIST_INLINE void write(const Line& line, const T* from) {
  if (!line.is_array_of<T>()) return convert_to(line, from);
  T* const to = line.start<T>();
  const int64_t count = line.count;
  for (int64_t n = 0; n < count; n += kLanes<T>) store_up_to(to + n, load_up_to(from + n, count - n), count - n);
}

// In a condensed matrix, only columns past the diagonal make a line.
CDIST_INLINE Line line_of(const PairMatrix& matrix, int64_t batch_offset, int64_t row, Range cols) {
  return {matrix.data, matrix.dtype, batch_offset + matrix.offset(row, cols.begin), matrix.col_stride, cols.size()};
}

// Reads a row that crosses the diagonal of a condensed matrix, and gives 0 there.
template <class T>
CDIST_NOINLINE void read_across_diagonal(const PairMatrix& matrix, int64_t batch_offset, int64_t row, Range cols,
                                         T* to) {
  for (int64_t col = cols.begin; col < cols.end; ++col, ++to) {
    if (col > row) return convert_from(line_of(matrix, batch_offset, row, {col, cols.end}), to);
    if (col == row) {
      *to = 0;
    } else {
      convert_from(line_of(matrix, batch_offset, row, {col, col + 1}), to);
    }
  }
}

// Part of a row as an array: in place where the matrix is stored so, or else in `buffer`.
template <class T>
CDIST_INLINE const T* read(const PairMatrix& matrix, int64_t batch_offset, int64_t row, Range cols, T* buffer) {
  if (matrix.condensed_rows && cols.begin <= row) {
    read_across_diagonal(matrix, batch_offset, row, cols, buffer);
    return buffer;
  }
  const Line line = line_of(matrix, batch_offset, row, cols);
  if (line.is_array_of<T>()) return line.start<T>();
  convert_from(line, buffer);
  return buffer;
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
