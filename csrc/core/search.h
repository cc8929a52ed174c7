// The description of a nearest-neighbour search, and the ordering of its results.
#pragma once

#include <type_traits>

#include "core/forms.h"

namespace cdist {

// A pair whose rows have equal labels is skipped. Either both sides have labels or neither has.
struct Labels {
  const int64_t* data = nullptr;
  int64_t batch_stride = 0;

  CDIST_INLINE int64_t of(int64_t batch, int64_t row) const { return data[batch * batch_stride + row]; }
};

// The k nearest rows of y for each row of x, nearest first. Ties go to the lowest index, and NaN follows all numbers.
// A slot with no neighbour holds inf and -1. The problem has no pair matrices.
struct Search {
  Problem problem;
  int64_t k;  // at least 1
  bool exclude_self;
  void* distances;   // contiguous [batch][row][k], in the computing type
  int64_t* indices;  // likewise
  Labels x_labels{}, y_labels{};

  // Whether a pair may be skipped, or may be farther than its sum says.
  CDIST_INLINE bool has_filter() const { return x_labels.data || problem.metric.form == Form::cosine; }
};

// Distances are never negative, so their bits order them as unsigned integers, with NaN above inf.
template <class T>
using SortKey = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// Sorts after every distance, even NaN.
template <class T>
inline constexpr SortKey<T> kEmptyKey = ~SortKey<T>{};

// Every NaN gets the same key, so that they tie.
template <class T>
CDIST_INLINE SortKey<T> sort_key_of(T distance) {
  return min(bits_of(distance), bits_of(T(NAN)));
}

template <class T>
struct alignas(16) Neighbour {
  SortKey<T> key;
  int64_t index;

  static CDIST_INLINE Neighbour none() { return {kEmptyKey<T>, -1}; }
  CDIST_INLINE bool before(const Neighbour& other) const {
    return (key < other.key) | ((key == other.key) & (index < other.index));
  }
};

// What labels and zero rows do to the candidates of one row.
template <class T>
class CandidateFilter {
 public:
  // The row must not be padding.
  CDIST_INLINE CandidateFilter(const Search& search, int64_t batch, BatchOffsets at, int64_t row) {
    const Problem& problem = search.problem;
    if (search.x_labels.data) {
      label_ = search.x_labels.of(batch, row);
      labels_ = search.y_labels.data + batch * search.y_labels.batch_stride;
    }
    if (problem.metric.form != Form::cosine) return;
    is_zero_ = is_zero_row(static_cast<const T*>(problem.x.data) + at.x + row * problem.x.row_stride);
    unit_rows_ = static_cast<const T*>(problem.y.data) + at.y;
    stride_ = problem.y.row_stride;
    if (sizeof(T) == 4 && problem.y.scalings) {
      unit_rows_ = reinterpret_cast<const T*>(problem.y_scaling(at, 0));
      stride_ = kScalingFloats;
    }
  }

  CDIST_INLINE bool skips(int64_t col) const { return labels_ && labels_[col] == label_; }
  CDIST_INLINE T distance(int64_t col, T computed) const {
    return at_right_angle_if(unit_rows_ && (is_zero_ || is_zero_row(unit_rows_ + col * stride_)), computed);
  }

 private:
  const int64_t* labels_ = nullptr;
  const T* unit_rows_ = nullptr;  // or their scalings, which mark a zero row in the same way
  int64_t label_ = 0, stride_ = 0;
  bool is_zero_ = false;
};

// Contiguous neighbour lists in the layout that a search returns.
template <class T>
struct StoredLists {
  T* distances;
  int64_t* indices;

  CDIST_INLINE Neighbour<T> load(int64_t slot) const {
    const int64_t index = indices[slot];
    const SortKey<T> key = sort_key_of(distances[slot]);
    return {index < 0 ? kEmptyKey<T> : key, index};
  }
  CDIST_INLINE void store(int64_t slot, const Neighbour<T>& neighbour) const {
    distances[slot] = neighbour.index < 0 ? RealTraits<T>::kInfinity : from_bits(neighbour.key);
    indices[slot] = neighbour.index;
  }
};

}  // namespace cdist
