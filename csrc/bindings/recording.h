// The planned work of the native ops that one call made, kept so that it can run again on other tensors.
//
// Checks and plans depend on sizes, strides and dtypes, never on addresses. So for tensors laid out alike, only the
// pointers have to change.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "plan/plan.h"

namespace cdist {

using Addresses = std::vector<uintptr_t>;

// Each calls visit with a reference to every pointer in a job.
template <class Visit>
void for_each_pointer(Problem& problem, Visit visit) {
  visit(problem.x.data);
  visit(problem.y.data);
  visit(problem.distances.data);
  visit(problem.grad_output.data);
}

template <class Visit>
void for_each_pointer(Gradient& gradient, Visit visit) {
  visit(gradient.data);
}

template <class Visit>
void for_each_pointer(Search& search, Visit visit) {
  for_each_pointer(search.problem, visit);
  visit(search.distances);
  visit(search.indices);
  for (const int64_t** pointer : {&search.x_lengths, &search.y_lengths, &search.sorted_slots, &search.starts})
    visit(*pointer);
}

template <class Visit>
void for_each_pointer(plan::Plan& plan, Visit visit) {
  for (Vjp& task : plan.tasks) {
    for_each_pointer(task.problem, visit);
    for_each_pointer(task.gradient, visit);
  }
  if (plan.search) for_each_pointer(*plan.search, visit);
}

class Recording {
 public:
  // While one exists, this thread's native ops add their work to the recording.
  class Scope {
   public:
    explicit Scope(Recording& recording);
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    Recording* outer_;
  };
  static Recording* in_progress();

  // The work is run(workspace, job...).
  template <class Run, class... Job>
  void add(int64_t workspace_bytes, Run run, Job... job) {
    if (++step_count_ > kMaxSteps) return;
    workspace_bytes_ = max(workspace_bytes_, workspace_bytes);
    (for_each_pointer(job, [&](const void* pointer) { used_.push_back(reinterpret_cast<uintptr_t>(pointer)); }), ...);
    steps_.push_back(
        [=](const Addresses& from, const Addresses& to, void* workspace) { run(workspace, moved(job, from, to)...); });
  }

  // Names the tensors that later calls will replace. Returns whether the recording can stand for the call: its work
  // touched every result, and nothing else but the inputs.
  bool bind(const Addresses& inputs, const Addresses& results);

  // The addresses are those of new inputs and results, in the order of bind().
  void replay(const Addresses& addresses, uintptr_t workspace) const;

  int64_t workspace_bytes() const { return workspace_bytes_; }

 private:
  static constexpr int kMaxSteps = 4;  // more are a loop over blocks

  template <class Job>
  static Job moved(Job job, const Addresses& from, const Addresses& to) {
    for_each_pointer(job, [&](auto*& pointer) {
      if (!pointer) return;
      const auto place = std::find(from.begin(), from.end(), reinterpret_cast<uintptr_t>(pointer)) - from.begin();
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(to[place]);
    });
    return job;
  }

  std::vector<std::function<void(const Addresses& from, const Addresses& to, void* workspace)>> steps_;
  int64_t step_count_ = 0, workspace_bytes_ = 0;
  Addresses used_, bound_;
};

}  // namespace cdist
