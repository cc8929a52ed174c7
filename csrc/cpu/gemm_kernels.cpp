// Compiled once for each instruction set, under the same rules as kernels.cpp.
#include "cpu/gemm_backward.h"
#include "cpu/gemm_forward.h"
#include "cpu/gemm_groups.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

template <class Schedule, typename Passes<Schedule>::Pass kFloat32, typename Passes<Schedule>::Pass kFloat64>
void by_type(const Schedule& schedule, Worker& worker, Range tasks) {
  (schedule.problem.real == Dtype::float64 ? kFloat64 : kFloat32)(schedule, worker, tasks);
}

}  // namespace

const GemmKernels kGemmKernels{{by_type<GroupSchedule, sketch_rows<float>, sketch_rows<double>>,
                                by_type<GroupSchedule, sort_sections<float>, sort_sections<double>>},
                               {by_type<GroupSchedule, describe_groups<float>, describe_groups<double>>, nullptr},
                               {by_type<GemmForwardSchedule, gemm_distances<float>, gemm_distances<double>>, nullptr},
                               {by_type<GemmBackwardSchedule, gemm_gradient<float>, gemm_gradient<double>>, nullptr}};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
