// Chooses the instruction set, and hands a schedule's tasks to the threads.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace cdist::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool supported;
};

InstructionSet choose_instruction_set() {
#ifdef CDIST_WITH_AVX
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  const InstructionSet best_first[] = {
#ifdef CDIST_WITH_AVX
      {"avx512", &avx512::kKernels, has_avx512},
      {"avx2", &avx2::kKernels, has_avx2},
#endif
      {"baseline", &baseline::kKernels, true},
  };
  const char* variable = std::getenv("TORCH_CDIST_SAFE_CPU");
  const std::string wanted = variable ? variable : "";
  std::string choices;
  for (const InstructionSet& set : best_first) {
    if (!set.supported) continue;
    if (wanted.empty() || wanted == set.name) return set;
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::runtime_error("TORCH_CDIST_SAFE_CPU is '" + wanted + "', but the choices on this CPU are: " + choices);
}

const InstructionSet& in_use() {
  static const InstructionSet set = choose_instruction_set();
  return set;
}

// Threads take stretches of tasks as they come free: a triangle, redone pairs and a busy core all make tasks unequal.
// A stretch is long, so that two threads seldom fault on the same page of a fresh result.
template <class Body>
void share_out(int64_t tasks, const Threads& threads, const Body& body) {
  constexpr int64_t kStretchesPerThread = 16;
  struct Queue {
    const Body& body;
    Cut stretches;
    std::atomic<int64_t> next{0};
  } queue{body, {tasks, ceil_div(tasks, threads.count * kStretchesPerThread)}};
  const auto drain = [](int64_t, int64_t, void* context) {
    Queue& queue = *static_cast<Queue*>(context);
    for (int64_t index; (index = queue.next++) < queue.stretches.count;) queue.body(queue.stretches.at(index));
  };
  threads.run(min<int64_t>(threads.count, tasks), drain, &queue);
}

template <class Schedule>
void run(const Passes<Schedule>& passes, const Schedule& schedule, void* workspace, const Threads& threads) {
  const auto run_pass = [&](auto pass, int64_t tasks) {
    if (tasks == 0) return;
    if (tasks == 1 || !schedule.threaded) return pass(schedule, workspace, {0, tasks});
    share_out(tasks, threads, [&](Range stretch) { pass(schedule, workspace, stretch); });
  };
  run_pass(passes.sum, schedule.tasks);
  run_pass(passes.merge, schedule.merge_tasks);
}

// The entries of the result of forward.
int64_t count_pairs(const Problem& problem) {
  if (problem.batch.count == 0) return 0;
  const bool condensed = problem.distances.condensed_rows || problem.grad_output.condensed_rows;
  return problem.batch.count * (condensed ? problem.rows * (problem.rows - 1) / 2 : problem.rows * problem.cols);
}

bool has_terms(const Problem& problem) { return problem.features > 0 && count_pairs(problem) > 0; }

bool has_gradient_terms(const Problem& problem) {
  return problem.metric.kind != MetricKind::hamming && has_terms(problem);
}

bool has_queries(const Search& search) { return search.problem.batch.count > 0 && search.problem.rows > 0; }

template <class Visit>
void for_each_vjp(const Problem& problem, Gradient of_x, Gradient of_y, const Visit& visit) {
  if (of_x.data) visit(vjp_of_x(problem, of_x));
  if (of_y.data) visit(vjp_of_x(transposed(problem), of_y));
}

// Faulting in a fresh result 4 KiB at a time can take longer than computing it. NumPy gives the same advice.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, last = (start + bytes) / kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first * kHugePage), (last - first) * kHugePage, MADV_HUGEPAGE);
#endif
}

void fill_zeros(void* data, int64_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

}  // namespace

const char* instruction_set() { return in_use().name; }

Summary summarize_forward(const Problem& problem, const Limits&, int threads) {
  if (!has_terms(problem)) return {"zeros", 0, 0};
  const ForwardSchedule schedule = schedule_forward(problem, threads);
  return {schedule.lanes_hold_features ? "row sweeps" : "column tiles", schedule.tasks, schedule.workspace_bytes};
}

Summary summarize_backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits&, int threads) {
  if (!has_gradient_terms(problem)) return {"zeros", 0, 0};
  Summary summary{"gradient tiles", 0, 0};
  for_each_vjp(problem, of_x, of_y, [&](const Vjp& vjp) {
    const BackwardSchedule schedule = schedule_backward(vjp, threads);
    summary.tasks += schedule.tasks;
    summary.workspace_bytes = max(summary.workspace_bytes, schedule.workspace_bytes);
  });
  return summary;
}

Summary summarize_search(const Search& search, const Limits&, int threads) {
  if (!has_queries(search)) return {"nothing", 0, 0};
  const SearchSchedule schedule = schedule_search(search, threads);
  return {schedule.lanes_hold_features ? "row sweeps" : "column tiles", schedule.tasks, schedule.workspace_bytes};
}

void forward(const Problem& problem, const Limits&, void* workspace, const Threads& threads) {
  const int64_t bytes = count_pairs(problem) * size_of(problem.distances.dtype);
  advise_huge_pages(problem.distances.data, bytes);
  if (!has_terms(problem)) return fill_zeros(problem.distances.data, bytes);
  run(in_use().kernels->forward, schedule_forward(problem, threads.count), workspace, threads);
}

void backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits&, void* workspace,
              const Threads& threads) {
  for_each_vjp(problem, of_x, of_y, [&](const Vjp& vjp) {
    const int64_t bytes = vjp.kept * vjp.problem.rows * problem.features * size_of(vjp.gradient.dtype);
    advise_huge_pages(vjp.gradient.data, bytes);
    if (!has_gradient_terms(problem)) return fill_zeros(vjp.gradient.data, bytes);
    run(in_use().kernels->backward, schedule_backward(vjp, threads.count), workspace, threads);
  });
}

void search(const Search& search, const Limits&, void* workspace, const Threads& threads) {
  if (has_queries(search)) run(in_use().kernels->search, schedule_search(search, threads.count), workspace, threads);
}

}  // namespace cdist::cpu
