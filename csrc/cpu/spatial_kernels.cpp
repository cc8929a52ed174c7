// Compiled once for each instruction set, under the same rules as kernels.cpp.
#include "cpu/traverse.h"
#include "cpu/write_pairs.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

template <class Job>
void make_points(const RowSchedule<Job>& schedule, Worker& worker, Range tasks) {
  const Job& job = schedule.job;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    const Range rows = schedule.rows.at(task);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      job.real == Dtype::float64 ? job.template run<double>(row) : job.template run<float>(row);
  }
}

CDIST_FLATTEN void traverse_groups(const RowSchedule<Traversal>& schedule, Worker& worker, Range tasks) {
  with_metric(schedule.job, [&](auto metric) { traverse(vector_form(metric), schedule, worker, tasks); });
}

CDIST_FLATTEN void write_rows(const RowSchedule<Traversal>& schedule, Worker& worker, Range tasks) {
  with_metric(schedule.job, [&](auto metric) { write_pairs(vector_form(metric), schedule, worker, tasks); });
}

}  // namespace

const SpatialKernels kSpatialKernels{{make_points<Wrapping>, nullptr},
                                     {make_points<PairVectors>, nullptr},
                                     {traverse_groups, nullptr},
                                     {write_rows, nullptr}};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
