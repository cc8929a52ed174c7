// Rewrites of a problem that leave its result unchanged.
#include "core/problem.h"

#include <algorithm>
#include <utility>

namespace cdist {
namespace {

bool continues(const BatchDim& inner, const BatchDim& outer) {
  const auto follows = [&](int64_t BatchOffsets::* of) { return outer.stride.*of == inner.stride.*of * inner.size; };
  return inner.x_broadcast == outer.x_broadcast && inner.y_broadcast == outer.y_broadcast &&
         follows(&BatchOffsets::x) && follows(&BatchOffsets::y) && follows(&BatchOffsets::distances) &&
         follows(&BatchOffsets::grad_output);
}

void merge_dims(Batch& batch) {
  int rank = 0;
  for (int d = 0; d < batch.rank; ++d) {
    if (rank > 0 && continues(batch.dims[rank - 1], batch.dims[d])) {
      batch.dims[rank - 1].size *= batch.dims[d].size;
    } else {
      batch.dims[rank++] = batch.dims[d];
    }
  }
  batch.rank = rank;
}

void merge_batch_into_rows(Problem& problem) {
  Batch& batch = problem.batch;
  if (batch.rank == 0 || batch.count == 0 || !batch.dims[0].y_broadcast) return;
  if (!problem.x.segments.is_dense() || !problem.y.segments.is_dense()) return;
  const BatchDim inner = batch.dims[0];
  if (problem.rows == 1) {
    problem.x.row_stride = inner.stride.x;
    problem.distances.row_stride = inner.stride.distances;
    problem.grad_output.row_stride = inner.stride.grad_output;
  }
  const BatchOffsets row{problem.x.row_stride, 0, problem.distances.row_stride, problem.grad_output.row_stride};
  if (!continues({problem.rows, row, false, true}, inner)) return;
  problem.rows *= inner.size;
  problem.same_points = false;
  batch.count /= inner.size;
  std::copy(batch.dims + 1, batch.dims + batch.rank, batch.dims);
  --batch.rank;
}

}  // namespace

Problem transposed(const Problem& problem) {
  Problem result = problem;
  std::swap(result.rows, result.cols);
  std::swap(result.x, result.y);
  result.packed_y = nullptr;
  for (PairMatrix* matrix : {&result.distances, &result.grad_output}) {
    if (matrix->condensed_rows == 0) std::swap(matrix->row_stride, matrix->col_stride);
  }
  for (int d = 0; d < result.batch.rank; ++d) {
    BatchDim& dim = result.batch.dims[d];
    std::swap(dim.stride.x, dim.stride.y);
    std::swap(dim.x_broadcast, dim.y_broadcast);
  }
  return result;
}

Problem simplified(const Problem& problem) {
  Problem result = problem;
  merge_dims(result.batch);
  merge_batch_into_rows(result);
  return result;
}

int64_t put_summed_dims_first(Batch& batch) {
  int64_t summed = 1;
  BatchDim* end = batch.dims;
  for (BatchDim* dim = batch.dims; dim != batch.dims + batch.rank; ++dim) {
    if (!dim->x_broadcast) continue;
    summed *= dim->size;
    std::rotate(end++, dim, dim + 1);
  }
  merge_dims(batch);
  return summed;
}

Vjp vjp_of_x(const Problem& problem, Gradient gradient) {
  Problem sorted = problem;
  put_summed_dims_first(sorted.batch);

  // In the transposed problem only x varies over the summed dimensions, so simplified() can merge them into its rows.
  Vjp vjp{transposed(simplified(transposed(sorted))), 1, 1, gradient};
  for (int d = 0; d < vjp.problem.batch.rank; ++d) {
    const BatchDim& dim = vjp.problem.batch.dims[d];
    (dim.x_broadcast ? vjp.summed : vjp.kept) *= dim.size;
  }
  return vjp;
}

}  // namespace cdist
