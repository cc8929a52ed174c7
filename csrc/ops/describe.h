// Checks the tensors of a call and describes them as a Problem. Errors are std::runtime_error and name the value.
#pragma once

#include <vector>

#include "core/problem.h"

namespace cdist {

struct TensorView {
  void* data;
  Dtype dtype;
  std::vector<int64_t> sizes, strides;
};

// An int64 tensor.
struct IntegerView {
  int64_t* data;
  std::vector<int64_t> sizes, strides;
};

bool is_empty(const TensorView& tensor);

struct Options {
  double p;
  bool allow_mm, squared;
  bool condensed;  // the pair matrices have pdist's layout
};

Problem describe_forward(const TensorView& x1, const TensorView& x2, const TensorView& out, const Options& options);

// distances may be null if the metric's gradient does not read them. Squared ones only let the matrix product serve.
Problem describe_backward(const TensorView& x1, const TensorView& x2, const TensorView& grad_output,
                          const TensorView* distances, const Options& options);

Gradient describe_gradient(const TensorView* gradient, const TensorView& input);

// Either of the lengths may be null. The batch index runs in the order of the results and the lengths.
Search describe_search(const TensorView& x1, const TensorView& x2, const IntegerView* lengths1,
                       const IntegerView* lengths2, const TensorView& distances, const IntegerView& indices,
                       const Options& options, bool exclude_self);

// The batches must be equal. `distances` may be null if the metric does not read them.
Search describe_search_backward(const TensorView& x1, const TensorView& x2, const TensorView& grad_output,
                                const TensorView* distances, const IntegerView& indices,
                                const IntegerView* sorted_slots, const IntegerView* starts, const Options& options);

Limits checked_limits(double launch_ms, int64_t workspace_bytes);

}  // namespace cdist
