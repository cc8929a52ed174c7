// The tensors of a reduction, and their description as a kernel's job.
#pragma once

#include <optional>

#include "core/reduction.h"
#include "ops/blocks.h"

namespace cdist::ops {

// All are in the computing type, have adjacent columns, and broadcast to one batch. The arrays are by side: x1, x2.
struct ReductionTensors {
  Profile profile;
  MetricSpec metric;
  Sizes pairs;  // (..., M, N)
  TensorView scale;
  TensorView points[2];
  std::optional<TensorView> values[2], offsets[2];

  bool per_feature() const { return scale.size(0) != 1; }
  int64_t features() const { return points[0].size(0); }
  int64_t value_count() const { return values[1] ? values[1]->size(0) : 1; }
};

// From a block of the pairs, the block of one side's (..., rows, channels).
Block side_block(Block pairs, int side, Range channels);

// The job for a block of the pairs, with x1 as its own side. `matrix` has the block's sizes, or is null.
PairTerms describe_terms(const ReductionTensors& tensors, const Block& block, Range features, Range values,
                         const TensorView* matrix);

// Repeats a tensor, by a stride of 0, over the batch of these sizes.
TensorView with_batch_of(const TensorView& tensor, const Sizes& sizes);

}  // namespace cdist::ops
