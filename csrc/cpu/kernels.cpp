// Compiled once for each instruction set, into the namespace CDIST_INSTRUCTION_SET.
//
// Every function that this file reaches is static or forced inline. The linker keeps one copy of any other inline
// function, such as a std container's, and might hand the AVX-512 copy to a CPU without it.
#include "cpu/kernels.h"

#include "cpu/backward.h"
#include "cpu/pairwise.h"
#include "cpu/search.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

// Flattened, so that the constructors of the norms leave no such copy either.
__attribute__((flatten)) void forward_sum(const ForwardSchedule& schedule, void* workspace, Range tasks) {
  with_metric(schedule.problem, [&](auto metric) { sum_distances(vector_form(metric), schedule, workspace, tasks); });
}

__attribute__((flatten)) void forward_merge(const ForwardSchedule& schedule, void* workspace, Range tasks) {
  with_metric(schedule.problem, [&](auto metric) { reduce_splits(vector_form(metric), schedule, workspace, tasks); });
}

__attribute__((flatten)) void backward_sum(const BackwardSchedule& schedule, void* workspace, Range tasks) {
  with_metric(schedule.vjp.problem, [&](auto metric) {
    if constexpr (decltype(vector_form(metric))::kCoefficientParts > 0) {
      sum_gradient(vector_form(metric), schedule, workspace, tasks);
    }
  });
}

void backward_merge(const BackwardSchedule& schedule, void* workspace, Range tasks) {
  if (schedule.vjp.problem.real == Dtype::float64) return merge_parts<double>(schedule, workspace, tasks);
  merge_parts<float>(schedule, workspace, tasks);
}

__attribute__((flatten)) void search_sum(const SearchSchedule& schedule, void* workspace, Range tasks) {
  with_metric(schedule.search.problem,
              [&](auto metric) { search_parts(vector_form(metric), schedule, workspace, tasks); });
}

void search_merge(const SearchSchedule& schedule, void* workspace, Range tasks) {
  if (schedule.search.problem.real == Dtype::float64) return merge_lists<double>(schedule, workspace, tasks);
  merge_lists<float>(schedule, workspace, tasks);
}

}  // namespace

const Kernels kKernels{{forward_sum, forward_merge}, {backward_sum, backward_merge}, {search_sum, search_merge}};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
