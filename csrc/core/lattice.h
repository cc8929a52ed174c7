// Periodic cells of up to three dimensions. All arithmetic here is in float64.
//
// Both point sets are wrapped into the cell, and each query then searches those of its images that may have a pair. An
// image is the whole number of cells between the wrapped points. A pair's vector comes from the points as they are
// wrapped in float64, and in such a way that reversing the pair negates it exactly.
#pragma once

#include "core/clouds.h"
#include "core/real.h"

namespace cdist {

inline constexpr int kLatticeAxes = 3;
// The code of an image has a bit field for each axis, which is less than twice as large as it must be.
inline constexpr int kMaxImages = 1000000, kImageBits = 23;

// Loops over a Triple have a fixed length, so that it stays in registers. Missing features are 0.
template <class T>
struct Triple {
  T at[kLatticeAxes];

  CDIST_INLINE T& operator[](int axis) { return at[axis]; }
  CDIST_INLINE T operator[](int axis) const { return at[axis]; }

  template <class Source>
  static CDIST_INLINE Triple load(const Source* row, int64_t features) {
    return {{T(features > 0 ? row[0] : 0), T(features > 1 ? row[1] : 0), T(features > 2 ? row[2] : 0)}};
  }
  template <class Target>
  CDIST_INLINE void store(Target* row, int64_t features, int64_t stride = 1) const {
    if (features > 0) row[0] = Target(at[0]);
    if (features > 1) row[stride] = Target(at[1]);
    if (features > 2) row[2 * stride] = Target(at[2]);
  }

  CDIST_INLINE Triple operator+(const Triple& b) const { return {{at[0] + b[0], at[1] + b[1], at[2] + b[2]}}; }
  CDIST_INLINE Triple operator-(const Triple& b) const { return {{at[0] - b[0], at[1] - b[1], at[2] - b[2]}}; }
  CDIST_INLINE Triple operator*(T factor) const { return {{at[0] * factor, at[1] * factor, at[2] * factor}}; }
  CDIST_INLINE T sum_of_sizes() const { return magnitude(at[0]) + magnitude(at[1]) + magnitude(at[2]); }
};

using Vector3 = Triple<double>;

// Several kernels must get the same bits, so the compiler is left no choice of which products to fuse.
CDIST_INLINE double dot(const Vector3& a, const Vector3& b) {
#ifdef __CUDA_ARCH__
  return fma(a[2], b[2], fma(a[1], b[1], __dmul_rn(a[0], b[0])));
#else
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
#endif
}

// The part of a that is orthogonal to b.
CDIST_INLINE Vector3 rejection(const Vector3& a, const Vector3& b) {
  return dot(b, b) > 0 ? a - b * (dot(a, b) / dot(b, b)) : a;
}

// A box of images, which holds image 0 unless it is empty.
struct Images {
  Triple<int> first{{0, 0, 0}}, last{{-1, -1, -1}};

  CDIST_INLINE int size(int axis) const { return last[axis] - first[axis] + 1; }
  CDIST_INLINE int count() const { return size(0) * size(1) * size(2); }

  CDIST_INLINE void include(const Images& other) {
    for (int axis = 0; axis < kLatticeAxes; ++axis) {
      first[axis] = min(first[axis], other.first[axis]);
      last[axis] = max(last[axis], other.last[axis]);
    }
  }

  CDIST_INLINE bool holds(const Triple<int>& image) const {
    bool inside = true;
    for (int axis = 0; axis < kLatticeAxes; ++axis) inside &= image[axis] >= first[axis] && image[axis] <= last[axis];
    return inside;
  }

  // Image 0 comes first, since it most likely holds the nearest pairs.
  CDIST_INLINE Triple<int> at(int number) const {
    Triple<int> image;
    for (int axis = 0; axis < kLatticeAxes; number /= size(axis++)) {
      const int digit = number % size(axis);
      image[axis] = digit > last[axis] ? digit - size(axis) : digit;
    }
    return image;
  }
};

enum class CellFault { none, dependent, too_many_images };

struct Lattice {
  Vector3 columns[kLatticeAxes];  // of the cell, with zeros for the vectors that are not periodic
  Vector3 duals[kLatticeAxes];    // their dot products with a point are its fractional coordinates
  Vector3 reach;                  // the radius, in fractional coordinates
  Triple<int> max_image, field_bits;
  double size;
  CellFault fault;

  // Bit a of `axes` says whether vector a is periodic.
  static CDIST_INLINE Lattice of(const double* cell, int64_t features, int axes, double radius) {
    Lattice lattice{};
    Vector3 vectors[kLatticeAxes];
    for (int axis = 0; axis < kLatticeAxes; ++axis) {
      vectors[axis] = Vector3::load(cell + axis * features, axes >> axis & 1 ? features : 0);
      for (int k = 0; k < kLatticeAxes; ++k) lattice.columns[k][axis] = vectors[axis][k];
      lattice.size += vectors[axis].sum_of_sizes();
    }
    double images = 1;
    for (int axis = 0; axis < kLatticeAxes; ++axis) {
      if (!(axes >> axis & 1)) continue;
      const Vector3 &own = vectors[axis], &b = vectors[(axis + 1) % kLatticeAxes],
                    &c = vectors[(axis + 2) % kLatticeAxes];
      const Vector3 height = rejection(rejection(own, b), rejection(c, b));
      const double square = dot(height, height);
      if (!(square > 1e-20 * dot(own, own) && is_finite(1 / square))) lattice.fault = CellFault::dependent;
      lattice.duals[axis] = height * (1 / square);
      // The margins cover the rounding of a distance and of a fractional coordinate.
      lattice.reach[axis] = radius * (1 + 0x1p-16) / sqrt(square) + 0x1p-20;
      lattice.max_image[axis] = lattice.reach[axis] < kMaxImages ? int(lattice.reach[axis]) + 1 : kMaxImages;
      images *= 2.0 * lattice.max_image[axis] + 1;
      while (2 * lattice.max_image[axis] >> lattice.field_bits[axis]) ++lattice.field_bits[axis];
    }
    if (lattice.fault == CellFault::none && images > kMaxImages) lattice.fault = CellFault::too_many_images;
    return lattice;
  }

  CDIST_INLINE Vector3 translation(const Vector3& cells) const {
    return {{dot(cells, columns[0]), dot(cells, columns[1]), dot(cells, columns[2])}};
  }
  CDIST_INLINE Vector3 fractions(const Vector3& point) const {
    return {{dot(point, duals[0]), dot(point, duals[1]), dot(point, duals[2])}};
  }
  CDIST_INLINE Vector3 cells_of(const Vector3& point) const {
    const Vector3 fraction = fractions(point);
    return {{floor(fraction[0]), floor(fraction[1]), floor(fraction[2])}};
  }
  // False for a point that is in no pair: it is not finite, or is too far out for its shift to be exact.
  CDIST_INLINE bool can_wrap(const Vector3& point) const {
    return fault == CellFault::none && fractions(point).sum_of_sizes() < 0x1p51;
  }

  struct Wrapped {
    Vector3 cells, inside;
  };
  CDIST_INLINE Wrapped wrap(const Vector3& point) const {
    const Vector3 cells = cells_of(point);
    return {cells, point - translation(cells)};
  }

  // The point, wrapped into the cell and then moved back by an image.
  CDIST_INLINE Vector3 moved(const Vector3& point, const Triple<int>& image) const {
    return wrap(point).inside - translation(Vector3::load(image.at, kLatticeAxes));
  }

  CDIST_INLINE Images images_of(const Vector3& point) const {
    Images images;
    if (!can_wrap(point)) return images;
    const Vector3 inside = fractions(point) - cells_of(point);
    for (int axis = 0; axis < kLatticeAxes; ++axis) {
      images.first[axis] = max(int(ceil(inside[axis] - 1 - reach[axis])), -max_image[axis]);
      images.last[axis] = min(int(floor(inside[axis] + reach[axis])), max_image[axis]);
    }
    return images;
  }

  // Codes sort as the shifts of one pair of rows do.
  CDIST_INLINE int code_of(const Triple<int>& image) const {
    const Triple<int> fields = image + max_image;
    return (fields[0] << field_bits[1] | fields[1]) << field_bits[2] | fields[2];
  }
  CDIST_INLINE Triple<int> image_of(int code) const {
    const int upper = code >> field_bits[2], first = upper >> field_bits[1];
    return Triple<int>{{first, upper - (first << field_bits[1]), code - (upper << field_bits[2])}} - max_image;
  }
  CDIST_INLINE int code_bits() const { return field_bits[0] + field_bits[1] + field_bits[2]; }

  struct Pair {
    Vector3 shift, vector;

    CDIST_INLINE double length() const {
      const double square = dot(vector, vector);
      if (square > 0x1p-1000 && square < 0x1p1000) return sqrt(square);
      const double scale = square < 1 ? 0x1p600 : 0x1p-600;
      return sqrt(dot(vector * scale, vector * scale)) / scale;
    }
  };
  CDIST_INLINE Pair pair_of(const Wrapped& x, const Wrapped& y, const Triple<int>& image) const {
    const Vector3 cells = Vector3::load(image.at, kLatticeAxes);
    return {x.cells + cells - y.cells, (y.inside - x.inside) + translation(cells)};
  }

  // Bounds how far the distance between wrapped points of type T is from the length of the pair's own vector.
  template <class T>
  CDIST_INLINE T slack(const Vector3& moved_point, const Triple<int>& image, double radius) const {
    const double rounding = sizeof(T) == 4 ? 0x1p-20 : 0x1p-48,
                 cells = Vector3::load(image.at, kLatticeAxes).sum_of_sizes();
    return T(rounding * (radius + moved_point.sum_of_sizes()) + 0x1p-48 * size * cells) + RealTraits<T>::kMinNormal;
  }
};

// Prepares the lattice of each cloud. The cells are [cloud][vector][feature], and `flags` is [cloud][vector] or null.
struct LatticeSetup {
  Lattice* lattices;
  const double* cells;
  const int64_t* flags;
  int64_t count, features;
  int axes;
  double radius;

  CDIST_INLINE void run(int64_t cloud) const {
    int periodic = 0;
    for (int axis = 0; axis < features; ++axis) {
      if ((axes >> axis & 1) && (!flags || flags[cloud * features + axis])) periodic |= 1 << axis;
    }
    lattices[cloud] = Lattice::of(cells + cloud * features * features, features, periodic, radius);
  }
};

// Copies points into their cells. A point that cannot be wrapped becomes NaN.
struct Wrapping {
  const Lattice* lattices;
  Clouds clouds;
  Points source;
  Dtype real;
  int64_t features;
  void* wrapped;

  template <class T>
  CDIST_INLINE void run(int64_t row) const {
    const Lattice& lattice = lattices[clouds.of_row(row)];
    const Vector3 point = Vector3::load(static_cast<const T*>(source.data) + row * source.row_stride, features);
    const Vector3 inside = lattice.can_wrap(point) ? lattice.wrap(point).inside : point * RealTraits<double>::kNan;
    inside.store(static_cast<T*>(wrapped) + row * features, features);
  }
};

// vectors[e] = y[cols[e]] - x[rows[e]] + shifts[e] @ cell, or 0 if there is no such row. A short vector across the
// border of the cell is the sum of two long ones, so only the result is rounded.
struct PairVectors {
  Points x, y;
  Clouds clouds;  // of x
  Dtype real;
  int64_t y_rows, features, count;
  const int64_t *rows, *cols, *shifts;
  const double* cells;  // [cloud][vector][feature]
  void* vectors;

  template <class T>
  CDIST_INLINE void run(int64_t pair) const {
    const int64_t row = rows[pair], col = cols[pair];
    Vector3 vector{};
    if (uint64_t(row) < uint64_t(clouds.rows) && uint64_t(col) < uint64_t(y_rows)) {
      const Vector3 shift = Vector3::load(shifts + pair * features, features);
      const double* const cell = cells + clouds.of_row(row) * features * features;
      vector = Vector3::load(static_cast<const T*>(y.data) + col * y.row_stride, features) -
               Vector3::load(static_cast<const T*>(x.data) + row * x.row_stride, features);
      for (int axis = 0; axis < kLatticeAxes; ++axis) {
        // A vector that is not periodic may hold anything.
        if (shift[axis] != 0) vector = vector + Vector3::load(cell + axis * features, features) * shift[axis];
      }
    }
    vector.store(static_cast<T*>(vectors) + pair * features, features);
  }
};

}  // namespace cdist
