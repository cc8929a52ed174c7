// The plans of the stages in core/spatial_stages.h. None of their jobs may be empty, except for the rows of sum_counts.
#pragma once

#include "plan/plan.h"

namespace cdist::plan {

bool prefers_tree(const SearchShape& shape, const Device& device);
int64_t column_splits(const Traversal& job, const Device& device);

Plan set_up_lattices(const LatticeSetup& setup, const Device& device, const Limits& limits);
Plan wrap(const Wrapping& wrapping, const Device& device, const Limits& limits);
Plan subtract(const PairVectors& job, const Device& device, const Limits& limits);
// Its workspace, of under 10 bytes a row, counts as a part of the tree and not against the limit.
Plan build_tree(const TreeBuild& build, const Device& device, const Limits& limits);
Plan traverse(const Traversal& job, const Device& device, const Limits& limits);
Plan sum_counts(const PairList& pairs, const Device& device, const Limits& limits);
Plan write_pairs(const Traversal& job, int64_t longest_row, const Device& device, const Limits& limits);

}  // namespace cdist::plan
