// Checks the arguments of an operation. Every error names the bad value.
#pragma once

#include <sstream>
#include <stdexcept>

#include "core/tensor.h"

namespace cdist::ops {

std::ostream& operator<<(std::ostream& out, const Sizes& sizes);

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return message.str();
}

template <class Error = std::runtime_error, class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw Error(joined(parts...));
}

// `form` is a number of Form, and goes with the p and squared of its kernels. The inner product's are those of cosine.
MetricSpec checked_metric(double p, bool squared, int64_t form = 0);

// The sizes of cdist(x1, x2), once the two are known to go together.
Sizes pair_sizes(const TensorView& x1, const TensorView& x2);

// The sizes of pdist(x).
Sizes condensed_sizes(const TensorView& x);

// For a tensor with a number for each pair, which the kernels read in the inputs' computing type.
void check_pair_values(const TensorView& tensor, const Sizes& sizes, Dtype real, const char* name);

// `sizes` are those of the pairs.
void check_lengths(const TensorView& lengths, const Sizes& sizes, const char* name);

void check_directions(const TensorView& x);
void check_unit_rows(MetricSpec metric, const TensorView& x, bool normalizes = false);

// `side` is 1 or 2.
void check_labels(const TensorView& labels, const Sizes& sizes, int side);

// The types and shapes of a ragged batch's offsets, of which one may be null by mistake.
void check_offsets(const TensorView* ptr1, const TensorView* ptr2, const TensorView& x1, const TensorView& x2);

// One cell for all clouds, or one for each.
void check_cell_shape(const TensorView& cell, int64_t features, int64_t clouds);

}  // namespace cdist::ops
