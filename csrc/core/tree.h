// A k-d tree whose shape depends only on the number of rows, so that a GPU can build it without a host wait.
//
// The rows are sorted into slots. A node at level l owns an aligned range of 2^l leaves, and is split in the middle.
// Rows never leave the slots of their cloud: a split partitions only the cloud that it cuts, and so one tree serves a
// whole batch. Boxes are fitted afterwards, so a poor split costs time but never changes a result.
#pragma once

#include "core/clouds.h"
#include "core/search.h"
#include "core/stored_row.h"

namespace cdist {

struct Node {
  int level;  // 0 for a leaf
  int64_t position;

  CDIST_INLINE Node child(int side) const { return {level - 1, 2 * position + side}; }
  CDIST_INLINE Node parent() const { return {level + 1, position >> 1}; }
};

// What a search needs to prune a node whose rows tie with the farthest neighbour so far.
struct NodeTies {
  uint32_t bits;

  static CDIST_INLINE NodeTies of(uint32_t lowest_row, bool is_point) { return {lowest_row << 1 | is_point}; }
  CDIST_INLINE uint32_t lowest_row() const { return bits >> 1; }
  CDIST_INLINE bool is_point() const { return bits & 1; }
};

inline constexpr int64_t kMaxTreeRows = (int64_t{1} << 31) - 1, kMaxTreeFeatures = 16;

// An unsorted tree has the input's own rows in its slots, and no boxes. Searching it is brute force within each cloud.
// Only such a tree can have rows of a half type.
struct Tree {
  Clouds clouds;
  int64_t features;
  int leaf_bits;
  Points points;             // by slot
  uint32_t* rows = nullptr;  // the row in each slot; null if unsorted
  void* boxes = nullptr;     // [node][low, high][feature], in the computing type
  NodeTies* ties = nullptr;

  CDIST_INLINE bool is_sorted() const { return rows != nullptr; }
  CDIST_INLINE int64_t row_at(int64_t slot) const { return rows ? rows[slot] : slot; }
  // Not for rows of a half type.
  template <class T>
  CDIST_INLINE const T* point_at(int64_t slot) const {
    return static_cast<const T*>(points.data) + slot * points.row_stride;
  }

  CDIST_INLINE int64_t nodes_at(int level) const { return ((clouds.rows - 1) >> (leaf_bits + level)) + 1; }
  CDIST_INLINE Range slots_of(Node node) const {
    const int bits = leaf_bits + node.level;
    return {node.position << bits, min((node.position + 1) << bits, clouds.rows)};
  }
  // The smallest node that holds a range of slots, which must not be empty.
  CDIST_INLINE Node node_over(Range slots) const {
    Node node{0, slots.begin >> leaf_bits};
    for (int64_t last = (slots.end - 1) >> leaf_bits; last != node.position; last >>= 1) node = node.parent();
    return node;
  }
  CDIST_INLINE int root_level() const { return node_over({0, clouds.rows}).level; }

  // Nodes are stored level by level, from the leaves up. A sorted tree has few enough for 32 bits.
  CDIST_INLINE uint32_t number_of(Node node) const {
    const uint32_t twice_leaves = 2 * ((uint32_t(clouds.rows - 1) >> leaf_bits) + 1);
    return twice_leaves - (twice_leaves >> node.level) + node.level + uint32_t(node.position);
  }
  CDIST_INLINE int64_t stored_nodes() const { return number_of({root_level(), 0}) + 1; }
  template <class T>
  CDIST_INLINE T* box_of(Node node) const {
    return static_cast<T*>(boxes) + uint64_t{number_of(node)} * uint32_t(2 * features);
  }

  // The slots to partition about `middle`, within the 2 * half slots around it. It is empty if no cloud is cut there.
  CDIST_INLINE Range cut_by(int64_t middle, int64_t half) const {
    if (middle >= clouds.rows) return {middle, middle};
    const Range cut = intersection(clouds.real_rows(clouds.of_row(middle)), {middle - half, middle + half});
    return cut.begin < middle && middle < cut.end ? cut : Range{middle, middle};
  }
  CDIST_INLINE bool is_real(int64_t slot) const {
    return clouds.padding.is_dense() || contains(clouds.real_rows(clouds.of_row(slot)), slot);
  }
};

// Sorts `source` into the tree's arrays. Padding is not read, and its slots get NaN.
struct TreeBuild {
  Tree tree;
  Dtype real;
  Points source;

  // Once `rows` is final, this fills in one slot. Source is the type in which the source is stored.
  template <class T, class Source>
  CDIST_INLINE void copy_point(int64_t slot) const {
    T* const to = const_cast<T*>(tree.point_at<T>(slot));
    const bool is_real = tree.is_real(slot);
    const int64_t row = tree.rows[slot];
    const auto from = stored_row<Source>(source, row);
    for (int64_t k = 0; k < tree.features; ++k) to[k] = is_real ? from[k] : RealTraits<T>::kNan;
    if (sizeof(Source) == 2 && source.scalings && is_real)
      to[0] = Normalization::first_coordinate(to[0], source.scalings[row].factor);
  }
};

// The axis of a split is the widest among this many evenly spaced rows.
inline constexpr int kSplitSamples = 32;

CDIST_INLINE int64_t sample_of(Range cut, int sample) { return cut.begin + cut.size() * sample / kSplitSamples; }

// Maps coordinates to 32-bit keys in the same order, with NaN last. The origin is a typical coordinate, so the keys are
// finest where most rows are, however far away the outliers lie.
template <class T>
struct SplitAxis {
  int feature;
  T origin, extent;

  CDIST_INLINE void keep_wider(int other, T low, T high, T typical) {
    if (high - low > extent) *this = {other, is_finite(typical) ? typical : low, min(high - low, +RealTraits<T>::kMax)};
  }

  template <class Row>
  CDIST_INLINE uint32_t key_of(Row row) const {
    const T offset = row[feature] - origin;
    const float scaled = float(sizeof(T) == 8 && extent > 0 ? offset / extent : offset);
    // The sign is as likely one way as the other, so it must not become a branch.
    const uint32_t bits = bits_of(scaled), flipped = (0u - (bits >> 31)) | 0x80000000;
    return scaled != scaled ? ~uint32_t{0} : bits ^ flipped;
  }
};

// Fits a leaf to its points, or another node to its children. NaN is left out, so a box may be empty.
template <class T>
CDIST_INLINE void fit_box(const Tree& tree, Node node) {
  const int64_t features = tree.features;
  const Range slots = tree.slots_of(node);
  const bool is_leaf = node.level == 0;
  const int64_t children = is_leaf ? 0 : min<int64_t>(tree.nodes_at(node.level - 1) - 2 * node.position, 2);
  T* const box = tree.box_of<T>(node);
  const T* const inner = is_leaf ? tree.point_at<T>(slots.begin) : tree.box_of<T>(node.child(0));
  const int64_t count = is_leaf ? slots.size() : children, stride = is_leaf ? features : 2 * features;

  bool is_point = true;
  for (int64_t k = 0; k < features; ++k) {
    T low = RealTraits<T>::kInfinity, high = -RealTraits<T>::kInfinity;
    for (int64_t n = 0; n < count; ++n) {
      low = min(low, inner[n * stride + k]);
      high = max(high, inner[(n + 1) * stride - features + k]);
    }
    box[k] = low;
    box[features + k] = high;
    is_point &= low == high;
  }
  uint32_t lowest = uint32_t(kMaxTreeRows);
  for (int64_t n = 0; n < count; ++n) {
    lowest =
        min(lowest, is_leaf ? tree.rows[slots.begin + n] : tree.ties[tree.number_of(node.child(int(n)))].lowest_row());
  }
  tree.ties[tree.number_of(node)] = NodeTies::of(lowest, is_point);
}

}  // namespace cdist
