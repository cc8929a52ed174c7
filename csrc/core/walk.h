// The order in which a group of queries visits the leaves of a tree, and the rules for skipping a node.
//
// A node is skipped if no query can gain from it. A query cannot if the sum to the node's box exceeds the metric's
// sum_bound, which is safe since that sum is rounded as a pair's is. Nor can it if the box is too far along one axis,
// which decides where sums overflow or underflow, or if the node's rows can at best tie and have higher indices.
#pragma once

#include "core/tree.h"

namespace cdist {

// A box is too far along one axis if the gap exceeds the limit by this factor.
inline constexpr double kGapMargin = 1 + 0x1p-12;

// No distance from this query has a lower key.
template <class T>
CDIST_INLINE SortKey<T> lowest_key_from(const T* query, int64_t features) {
  T largest = 0;
  for (int64_t k = 0; k < features; ++k) largest = max_keeping_nan(largest, magnitude(query[k]));
  return is_finite(largest) ? 0 : sort_key_of(largest);
}

// A depth-first walk over the slots of one cloud, without a stack.
struct Walk {
  Range slots;
  Node node;
  uint64_t pending;  // bit l says that the sibling at level l is still to be visited
  bool is_done;

  static CDIST_INLINE Walk over(const Tree& tree, Range slots) {
    return slots.size() > 0 ? Walk{slots, tree.node_over(slots), 0, false} : Walk{slots, {0, 0}, 0, true};
  }

  // group.probe(node) tests a box for all queries, and its result says whether the node `is_needed`.
  // group.vote(first, second) is negative if more queries are nearer to the second box than to the first.
  //
  // The box of a node that two clouds share is no guide to what is near, and lists that start far away are slow to
  // improve. So a walk for lists first moves to the nearest of the largest nodes that lie wholly within its cloud.
  template <class Group>
  CDIST_INLINE void move_to_nearest_inner_node(const Tree& tree, const Group& group) {
    const Range root = tree.slots_of(node);
    if (is_done || !tree.is_sorted() || root.size() == slots.size()) return;
    const int64_t end = slots.end >> tree.leaf_bits;
    int64_t leaf = ceil_div(slots.begin, int64_t{1} << tree.leaf_bits);
    Node nearest = node;
    decltype(group.probe(node)) of_nearest{};
    for (bool is_first = true; leaf < end; is_first = false) {
      Node inner{0, leaf};
      while (inner.position % 2 == 0 && (inner.position + 2) << inner.level <= end) inner = inner.parent();
      const auto probe = group.probe(inner);
      if (is_first || group.vote(of_nearest, probe) < 0) nearest = inner, of_nearest = probe;
      leaf += int64_t{1} << inner.level;
    }
    while (node.level > nearest.level) {
      const int64_t middle = tree.slots_of(node.child(0)).end;
      descend(nearest.position >> (node.level - 1 - nearest.level) & 1, slots.begin < middle && middle < slots.end);
    }
  }

  // Goes down to a leaf and returns its slots, or returns none if the way ends earlier.
  template <class Group>
  CDIST_INLINE Range step(const Tree& tree, const Group& group) {
    bool is_needed = !tree.is_sorted() || group.probe(node).is_needed;
    while (is_needed && node.level > 0) {
      const int64_t middle = tree.slots_of(node.child(0)).end;
      if (slots.end <= middle || slots.begin >= middle) {
        descend(slots.begin >= middle, false);
      } else if (!tree.is_sorted()) {
        // Rows that come in falling order would each enter the lists, so the direction alternates.
        descend(node.level > 2 && node.level % 2, true);
      } else {
        const auto first = group.probe(node.child(0)), second = group.probe(node.child(1));
        is_needed = first.is_needed || second.is_needed;
        if (first.is_needed && second.is_needed) {
          const int lead = group.vote(first, second);
          descend(lead != 0 ? lead < 0 : has_lowest_row_second(tree), true);
        } else if (is_needed) {
          descend(second.is_needed, false);
        }
      }
    }
    const Range leaf = is_needed ? intersection(tree.slots_of(node), slots) : Range{0, 0};
    advance();
    return leaf;
  }

 private:
  CDIST_INLINE bool has_lowest_row_second(const Tree& tree) const {
    const NodeTies* const children = tree.ties + tree.number_of(node.child(0));
    return children[1].lowest_row() < children[0].lowest_row();
  }

  CDIST_INLINE void descend(int side, bool keeps_sibling) {
    node = node.child(side);
    pending |= uint64_t{keeps_sibling} << node.level;
  }

  // Moves to the deepest pending sibling.
  CDIST_INLINE void advance() {
    is_done = pending == 0;
    if (is_done) return;
    while (!(pending >> node.level & 1)) node = node.parent();
    pending &= pending - 1;
    node.position ^= 1;
  }
};

}  // namespace cdist
