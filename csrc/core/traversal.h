// A search in which groups of adjacent queries walk a tree together. It serves neighbour lists and radius searches.
#pragma once

#include "core/lattice.h"
#include "core/neighbour_heap.h"
#include "core/tree.h"

namespace cdist {

struct PairTotals {
  int64_t pairs, longest_row;
  int64_t refused_cloud;  // the first whose cell has a fault, or -1
};

// The result of a radius search, which takes four stages: count each row's pairs, turn the counts into offsets, collect
// the pairs' keys, and then sort each row's keys and write its pairs. A key is a column, followed by the code of an
// image if there are cells.
struct PairList {
  double radius;  // a number of the computing type
  Points x, y;    // as they were given
  const Lattice* lattices;
  int64_t rows, cols, clouds;
  int64_t* offsets;  // rows + 1
  PairTotals* totals;
  void* cutoffs;  // with a cap, the Neighbour that each row's pairs sort before

  // These exist once the pairs are counted. Pairs past the capacity are dropped.
  int64_t capacity;
  int64_t* edge_index;  // [2][capacity]; the keys are collected in its second half
  void* distances;
  int64_t* shifts;

  // If the columns are split, the traversals and sum_counts see each split of a row as a row of its own.
  int64_t splits = 1;

  CDIST_INLINE int64_t* keys() const { return edge_index + capacity; }

  // With bad offsets, the two traversals may disagree and leave a key unwritten. It must not become an address.
  CDIST_INLINE int64_t valid_col(int64_t col) const { return int64_t(min(uint64_t(col), uint64_t(cols - 1))); }

  // The last offset may have been replaced, to show a refused cell.
  CDIST_INLINE int64_t end_of(int64_t row) const { return row + 1 < rows ? offsets[row + 1] : totals->pairs; }
  CDIST_INLINE Range stored(int64_t row) const { return {min(offsets[row], capacity), min(end_of(row), capacity)}; }

  CDIST_INLINE void set_totals(PairTotals all) const {
    *totals = {all.pairs, all.longest_row * splits, all.refused_cloud};
    offsets[rows] = all.refused_cloud < 0 ? all.pairs : INT64_MAX;
  }

  // In a cell, the points are always in the computing type.
  template <class T>
  static CDIST_INLINE Vector3 point_of(const Points& side, int64_t row, int64_t features) {
    return Vector3::load(static_cast<const T*>(side.data) + row * side.row_stride, features);
  }

  // The search may have judged a pair by wrapped points, which differ by their rounding. So the distance is clamped.
  template <class T>
  CDIST_INLINE void write(int64_t position, int64_t row, int64_t col, T distance) const {
    edge_index[position] = row;
    edge_index[capacity + position] = col;
    static_cast<T*>(distances)[position] = min(distance, T(radius));
  }

  template <class T>
  CDIST_INLINE void write_in_form(Form form, int64_t position, int64_t row, int64_t col, T distance) const {
    const bool has_zero_row = form == Form::cosine && (is_zero_row<T>(x, row) || is_zero_row<T>(y, col));
    write(position, row, col, at_right_angle_if(has_zero_row, distance));
  }

  template <class T>
  CDIST_INLINE void write_periodic(int64_t position, int64_t row, const Lattice::Wrapped& point, int64_t key,
                                   const Lattice& lattice, int64_t features) const {
    const int64_t col = valid_col(key >> kImageBits);
    const Triple<int> image = lattice.image_of(int(key & ((1 << kImageBits) - 1)));
    const Lattice::Pair pair = lattice.pair_of(point, lattice.wrap(point_of<T>(y, col, features)), image);
    write(position, row, col, T(pair.length()));
    pair.shift.store(shifts + position * features, features);
  }

  template <class T>
  CDIST_INLINE void write_spare(int64_t position, int64_t features) const {
    edge_index[position] = edge_index[capacity + position] = -1;
    static_cast<T*>(distances)[position] = RealTraits<T>::kInfinity;
    if (lattices) Vector3{}.store(shifts + position * features, features);
  }
};

enum class Collect { lists, counts, keys };

// Each row of x is paired with the rows of y in its own cloud.
struct Traversal {
  MetricSpec metric;
  Dtype real;
  Tree x, y;  // x's boxes are not used
  bool exclude_self;
  Collect collects;
  int64_t k;        // the length of the lists, or the cap on a row's pairs, or 0 for no cap
  void* distances;  // the lists, as in Search
  int64_t* indices;
  PairList pairs;
  Labels x_labels{}, y_labels{};

  // The slots of the heap that each query needs.
  CDIST_INLINE int64_t heap_slots() const { return collects == Collect::keys ? 0 : k; }

  template <class T>
  CDIST_INLINE NeighbourHeap<T> list_of(int64_t row) const {
    return NeighbourHeap<T>{static_cast<T*>(distances), indices, k}[row];
  }

  template <class T>
  CDIST_INLINE void store_neighbour(int64_t row, int64_t slot, Neighbour<T> neighbour, int64_t first_index) const {
    if (neighbour.index >= 0) neighbour.index -= first_index;
    StoredLists<T>{static_cast<T*>(distances), indices}.store(row * k + slot, neighbour);
  }

  CDIST_INLINE Range columns_of(int64_t cloud, int64_t split) const {
    const Range all = y.clouds.real_rows(cloud);
    if (pairs.splits == 1) return all;
    const int64_t length = round_up(ceil_div(all.size(), pairs.splits), int64_t{1} << y.leaf_bits);
    return intersection(all, {all.begin + split * length, all.begin + (split + 1) * length});
  }

  // As in Search.
  CDIST_INLINE bool has_filter() const { return x_labels.data || metric.form == Form::cosine; }

  // There must be labels.
  CDIST_INLINE int64_t x_label(int64_t row, int64_t cloud) const {
    return x_labels.of(cloud, row - x.clouds.first_index(cloud));
  }
  CDIST_INLINE int64_t y_label(int64_t col, int64_t cloud) const {
    return y_labels.of(cloud, col - y.clouds.first_index(cloud));
  }

  // The row of y that a row of x must skip, or -1.
  CDIST_INLINE int64_t excluded(int64_t row, int64_t cloud) const {
    return exclude_self ? row - x.clouds.first_index(cloud) + y.clouds.first_index(cloud) : -1;
  }
};

// What is known of a search when its method is chosen. For a ragged batch the sizes are those of all clouds together.
struct SearchShape {
  MetricSpec metric;
  Dtype real;
  int64_t batches, rows, cols, features;
  int64_t k;  // 0 for a radius search without a cap
  bool has_same_points;
  bool is_dense;  // whether Backend::search could do it instead

  bool allows_tree() const {
    return metric.p >= 1 && features >= 1 && features <= kMaxTreeFeatures && min(rows, cols) > 0 &&
           max(rows, cols) <= kMaxTreeRows / batches;
  }
};

}  // namespace cdist
