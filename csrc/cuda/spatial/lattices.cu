// Prepares periodic cells and wraps points into them. A thread owns one cell, or one point.
#include "cuda/arch/launch.cuh"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;

__global__ void __launch_bounds__(kFlatThreads) set_up_lattices(const LatticeSetup setup, int64_t first) {
  const int64_t cloud = first + int64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  if (cloud < setup.count) setup.run(cloud);
}

__global__ void __launch_bounds__(kFlatThreads) wrap_points(const Wrapping wrapping, int64_t first) {
  const int64_t row = first + int64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  if (row >= wrapping.clouds.rows) return;
  wrapping.real == Dtype::float64 ? wrapping.run<double>(row) : wrapping.run<float>(row);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SetUpLattices&) {
  start(set_up_lattices, job, 0, std::get<LatticeSetup>(job.plan.job), job.launch.origin.cols);
}

template <>
void launch_kernel(const Job& job, const plan::WrapPoints&) {
  start(wrap_points, job, 0, std::get<Wrapping>(job.plan.job), job.launch.origin.cols);
}

}  // namespace cdist::cuda
