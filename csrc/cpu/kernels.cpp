// Compiled once for each instruction set, into the namespace CDIST_INSTRUCTION_SET.
//
// Every function that this file reaches is static or forced inline. The linker keeps one copy of any other inline
// function, such as a std container's, and might hand the AVX-512 copy to a CPU without it.
#include "cpu/kernels.h"

#include "cpu/backward.h"
#include "cpu/copy.h"
#include "cpu/edges.h"
#include "cpu/forms.h"
#include "cpu/mirror.h"
#include "cpu/pairwise.h"
#include "cpu/search.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

// Flattened, so that the constructors of the metrics leave no such copy either.
CDIST_FLATTEN void forward_sum(const ForwardSchedule& schedule, Worker& worker, Range tasks) {
  with_metric(schedule.problem, [&](auto metric) { sum_distances(vector_form(metric), schedule, worker, tasks); });
}

CDIST_FLATTEN void forward_merge(const ForwardSchedule& schedule, Worker& worker, Range tasks) {
  if (schedule.mirrors) return mirror(schedule.problem, worker, tasks);
  with_metric(schedule.problem, [&](auto metric) { reduce_splits(vector_form(metric), schedule, worker, tasks); });
}

CDIST_FLATTEN void backward_sum(const BackwardSchedule& schedule, Worker& worker, Range tasks) {
  with_gradient_metric(schedule.vjp.problem,
                       [&](auto metric) { sum_gradient(vector_form(metric), schedule, worker, tasks); });
}

void backward_merge(const BackwardSchedule& schedule, Worker& worker, Range tasks) {
  if (schedule.vjp.problem.real == Dtype::float64) return reduce_partials<double>(schedule, worker, tasks);
  reduce_partials<float>(schedule, worker, tasks);
}

CDIST_FLATTEN void search_sum(const SearchSchedule& schedule, Worker& worker, Range tasks) {
  with_metric(schedule.search.problem,
              [&](auto metric) { search_parts(vector_form(metric), schedule, worker, tasks); });
}

void search_merge(const SearchSchedule& schedule, Worker& worker, Range tasks) {
  if (schedule.search.problem.real == Dtype::float64) return merge_lists<double>(schedule, worker, tasks);
  merge_lists<float>(schedule, worker, tasks);
}

CDIST_FLATTEN void edges_sum(const EdgeSchedule& schedule, Worker& worker, Range tasks) {
  if (schedule.vjp.x.scalings) return sum_edges(vector_form(CosineGradient{}), schedule, worker, tasks);
  with_gradient_metric(schedule.vjp, [&](auto metric) { sum_edges(vector_form(metric), schedule, worker, tasks); });
}

void copy_pieces(const CopySchedule& schedule, Worker& worker, Range tasks) {
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task)
    copy_elements(schedule.copy, schedule.elements.at(task));
}

void normalize_pieces(const NormalizationSchedule& schedule, Worker& worker, Range tasks) {
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task)
    normalize_rows(schedule.job, schedule.rows.at(task));
}

void finish_blocks(const FinishingSchedule& schedule, Worker& worker, Range tasks) {
  const auto finish = schedule.problem.real == Dtype::float64 ? finish_block<double> : finish_block<float>;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t batch = task;
    const Range cols = schedule.cols.take(batch), rows = schedule.rows.take(batch);
    finish(schedule.problem, batch, rows, cols);
  }
}

}  // namespace

const Kernels kKernels{{forward_sum, forward_merge}, {backward_sum, backward_merge}, {search_sum, search_merge},
                       {edges_sum, nullptr},         {copy_pieces, nullptr},         {normalize_pieces, nullptr},
                       {finish_blocks, nullptr}};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
