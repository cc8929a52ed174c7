// The stages of an operation on a GPU: plan, allocate the workspace, and launch.
#pragma once

#include "core/backend.h"
#include "cuda/cuda.h"
#include "plan/reductions.h"
#include "plan/shapes.h"

namespace cdist::ops {

class CudaBackend final : public Backend {
 public:
  CudaBackend(Allocator& allocator, int index, void* stream)
      : allocator_(allocator), index_(index), stream_(stream), device_(cuda::device_properties(index)) {}

  Traits traits() const override {
    return {kMinLimits.workspace_bytes / 2, plan::kMaxShortList, plan::kMaxLongListSlots, true, INT64_MAX};
  }
  void copy(const Copies& copies, const Limits& limits) override { run(plan::copy(copies, device_, limits)); }
  void forward(const Problem& problem, const Limits& limits) override { run(plan::forward(problem, device_, limits)); }
  bool backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits) override {
    const std::optional<plan::Plan> plan = plan::backward(problem, of_x, of_y, device_, limits);
    if (plan) run(*plan);
    return plan.has_value();
  }
  void search(const Search& search, const Limits& limits) override { run(plan::search(search, device_, limits)); }
  void update_lists(const ListUpdate& update, const Limits& limits) override {
    run(plan::update_lists(update, device_, limits));
  }
  EdgeCapacity edge_capacity(const EdgeVjp& vjp, const Limits& limits) override {
    return plan::edge_capacity(vjp, device_, limits);
  }
  void edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Limits& limits) override {
    run(plan::edge_backward(vjp, chunk, device_, limits));
  }
  int64_t split_length(const RowSums& job, const Limits& limits) override {
    return plan::split_length(job, device_, limits);
  }
  void sum_rows(const RowSums& job, const Limits& limits) override { run(plan::sum_rows(job, device_, limits)); }
  void map_pairs(const PairMap& job, const Limits& limits) override { run(plan::map_pairs(job, device_, limits)); }
  void accumulate(const Accumulation& job, const Limits& limits) override {
    run(plan::accumulate(job, device_, limits));
  }

 private:
  // The workspace is freed before the kernels end. torch's allocator gives it only to later work on the same stream.
  void run(const plan::Plan& plan) {
    cuda::run(plan, allocator_.workspace(plan.workspace_bytes).data, index_, stream_);
  }

  Allocator& allocator_;
  const int index_;
  void* const stream_;
  const plan::Device device_;
};

}  // namespace cdist::ops
