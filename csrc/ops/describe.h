// Checks the tensors of a call and describes them as a Problem. Errors are std::runtime_error and name the value.
#pragma once

#include <vector>

#include "core/problem.h"

namespace cdist {

struct TensorFacts {
  void* data;
  Dtype dtype;
  std::vector<int64_t> sizes, strides;
};

// An int64 tensor.
struct IntegerFacts {
  int64_t* data;
  std::vector<int64_t> sizes, strides;
};

bool is_empty(const TensorFacts& tensor);

struct Options {
  double p;
  bool allow_mm, squared;
  bool condensed;  // the pair matrices have pdist's layout
};

Problem describe_forward(const TensorFacts& x1, const TensorFacts& x2, const TensorFacts& out, const Options& options);

// distances may be null if the metric's gradient does not read them. Squared ones only let the matrix product serve.
Problem describe_backward(const TensorFacts& x1, const TensorFacts& x2, const TensorFacts& upstream,
                          const TensorFacts* distances, const Options& options);

Gradient describe_gradient(const TensorFacts* gradient, const TensorFacts& input);

// Either of the lengths may be null. The batch index runs in the order of the results and the lengths.
Search describe_search(const TensorFacts& x1, const TensorFacts& x2, const IntegerFacts* lengths1,
                       const IntegerFacts* lengths2, const TensorFacts& distances, const IntegerFacts& indices,
                       const Options& options, bool exclude_self);

// The batches must be equal. `distances` may be null if the metric does not read them.
Search describe_search_backward(const TensorFacts& x1, const TensorFacts& x2, const TensorFacts& upstream,
                                const TensorFacts* distances, const IntegerFacts& indices,
                                const IntegerFacts* sorted_slots, const IntegerFacts* starts, const Options& options);

Limits checked_limits(double launch_ms, int64_t workspace_bytes);

}  // namespace cdist
