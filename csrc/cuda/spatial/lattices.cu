// Prepares periodic cells, wraps points into them, and finds the vectors of pairs. A thread owns one of those.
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

__global__ void __launch_bounds__(kFlatThreads) subtract_points(const PairVectors job, int64_t first) {
  const int64_t pair = first + int64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  if (pair >= job.count) return;
  job.real == Dtype::float64 ? job.run<double>(pair) : job.run<float>(pair);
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

template <>
void launch_kernel(const Job& job, const plan::SubtractPoints&) {
  start(subtract_points, job, 0, std::get<PairVectors>(job.plan.job), job.launch.origin.cols);
}

}  // namespace cdist::cuda
