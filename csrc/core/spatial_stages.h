// The stages of the searches that walk a tree. They are a part of every Backend.
#pragma once

#include "core/traversal.h"

namespace cdist {

class SpatialStages {
 public:
  virtual int leaf_bits() const = 0;
  virtual bool prefers_tree(const SearchShape& shape) const = 0;
  // The PairList::splits that would serve this radius search best.
  virtual int64_t column_splits(const Traversal&) const { return 1; }

  virtual void set_up_lattices(const LatticeSetup& setup, const Limits& limits) = 0;
  virtual void wrap(const Wrapping& wrapping, const Limits& limits) = 0;
  virtual void subtract(const PairVectors& job, const Limits& limits) = 0;
  // A tree without boxes is only sorted.
  virtual void build_tree(const TreeBuild& build, const Limits& limits) = 0;
  virtual void traverse(const Traversal& job, const Limits& limits) = 0;
  // Turns the counts into offsets, and sets the totals.
  virtual void sum_counts(const PairList& pairs, const Limits& limits) = 0;
  // Sorts each row's keys, of which there are at most `longest_row`, and replaces them with its pairs.
  virtual void write_pairs(const Traversal& job, int64_t longest_row, const Limits& limits) = 0;

  // Whether the host can read this device's memory without waiting.
  virtual bool is_host() const = 0;
  virtual void copy_to_host(void* to, const void* from, size_t bytes) = 0;

 protected:
  ~SpatialStages() = default;
};

}  // namespace cdist
