// Scalar CPU kernels.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <vector>

#include "cpu/cpu.h"
#include "norms.h"

namespace cdist::cpu {
namespace {

template <class Visit>
auto with_element(void* data, Dtype dtype, int64_t at, Visit visit) {
  if (dtype == Dtype::float16) return visit(static_cast<c10::Half*>(data)[at]);
  if (dtype == Dtype::bfloat16) return visit(static_cast<c10::BFloat16*>(data)[at]);
  if (dtype == Dtype::float32) return visit(static_cast<float*>(data)[at]);
  return visit(static_cast<double*>(data)[at]);
}

double load(const PairMatrix& matrix, int64_t at) {
  return with_element(matrix.data, matrix.dtype, at, [](auto& element) { return double(element); });
}

void store(void* data, Dtype dtype, int64_t at, double value) {
  with_element(data, dtype, at, [&](auto& element) { element = value; });
}

template <class Norm, class T>
T distance(const Norm& norm, const T* x, const T* y, int64_t features) {
  const auto sweep = [&](auto step, bool adds) {
    T total = 0, run = 0;
    for (int64_t k = 0; k < features; ++k) {
      run = step(run, x[k] - y[k]);
      if (adds && k % 64 == 63) fold(total, run);
    }
    return total + run;
  };
  const T sum = sweep([&](T sum, T t) { return norm.step(sum, t); }, Norm::kAdds);
  if constexpr (Norm::kRescales) {
    if (sum < norm.lowest || sum > norm.highest) {
      const T largest = sweep([](T most, T t) { return Chebyshev<T>().step(most, t); }, false);
      const auto scale = Norm::scale(largest);
      return rescaled_distance(norm, largest, sweep([&](T sum, T t) { return norm.scaled_step(sum, t, scale); }, true));
    }
  }
  return norm.finish(sum);
}

template <class Norm>
void fill_gradient(const Norm& norm, const Pull& pull) {
  using T = typename Norm::Real;
  const Problem& p = pull.problem;
  for (int64_t row = 0; row < pull.kept * p.rows; ++row) {
    std::vector<double> sums(p.features);
    const int64_t i = row % p.rows;
    if constexpr (!std::is_same_v<Norm, Hamming<T>>) {
      for (int64_t s = 0; s < pull.summed; ++s) {
        const BatchOffsets at = p.batch.offsets(row / p.rows * pull.summed + s);
        const T* x = static_cast<const T*>(p.x.data) + at.x + i * p.x.row_stride;
        for (int64_t j = 0; j < p.cols; ++j) {
          if (!p.upstream.holds(i, j)) continue;
          const T* y = static_cast<const T*>(p.y.data) + at.y + j * p.y.row_stride;
          const T d = p.distances.data ? load(p.distances, at.distances + p.distances.offset(i, j)) : 1;
          const auto weight = norm.weigh(load(p.upstream, at.upstream + p.upstream.offset(i, j)), d);
          for (int64_t k = 0; k < p.features; ++k) sums[k] += norm.pull(0, x[k], y[k], weight);
        }
      }
    }
    for (int64_t k = 0; k < p.features; ++k)
      store(pull.gradient.data, pull.gradient.dtype, row * p.features + k, sums[k]);
  }
}

}  // namespace

const char* instruction_set() { return "scalar"; }
Summary summarize_forward(const Problem&, const Limits&, int) { return {"scalar", 1, 0}; }
Summary summarize_backward(const Problem&, Gradient, Gradient, const Limits&, int) { return {"scalar", 1, 0}; }

void forward(const Problem& p, const Limits&, void*, const Threads&) {
  with_norm(p, [&](auto norm) {
    using T = typename decltype(norm)::Real;
    for (int64_t b = 0; b < p.batch.count; ++b) {
      const BatchOffsets at = p.batch.offsets(b);
      for (int64_t i = 0; i < p.rows; ++i) {
        for (int64_t j = p.distances.condensed_rows ? i + 1 : 0; j < p.cols; ++j) {
          const T* x = static_cast<const T*>(p.x.data) + at.x + i * p.x.row_stride;
          const T* y = static_cast<const T*>(p.y.data) + at.y + j * p.y.row_stride;
          store(p.distances.data, p.distances.dtype, at.distances + p.distances.offset(i, j),
                distance(norm, x, y, p.features));
        }
      }
    }
  });
}

void backward(const Problem& p, Gradient of_x, Gradient of_y, const Limits&, void*, const Threads&) {
  with_norm(p, [&](auto norm) {
    if (of_x.data) fill_gradient(norm, pull_on_x(p, of_x));
    if (of_y.data) fill_gradient(norm, pull_on_x(transposed(p), of_y));
  });
}

}  // namespace cdist::cpu
