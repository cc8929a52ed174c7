// The stages of an operation on a GPU: plan, allocate the workspace, and launch.
#pragma once

#include "core/backend.h"
#include "cuda/cuda.h"
#include "plan/packed_rows.h"
#include "plan/reductions.h"
#include "plan/spatial.h"
#include "plan/spatial_shapes.h"

namespace cdist::ops {

class CudaBackend final : public Backend {
 public:
  CudaBackend(Allocator& allocator, int index, void* stream)
      : allocator_(allocator), index_(index), stream_(stream), device_(cuda::device_properties(index)) {}

  Traits traits() const override { return {kMinLimits.workspace_bytes / 2, true, INT64_MAX}; }
  void copy(const Copies& copies, const Limits& limits) override { run(plan::copy(copies, device_, limits)); }
  void forward(const Problem& problem, const Limits& limits) override { run(plan::forward(problem, device_, limits)); }
  bool backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits) override {
    const std::optional<plan::Plan> plan = plan::backward(problem, of_x, of_y, device_, limits);
    if (plan) run(*plan);
    return plan.has_value();
  }
  void normalize(const Normalization& job, const Limits& limits) override {
    run(plan::normalize(job, device_, limits));
  }
  void finish(const Finishing& job, const Limits& limits) override { run(plan::finish(job, device_, limits)); }
  int64_t packed_bytes(const Problem& problem, PackedFor use) const override {
    return plan::packed_rows_of(problem, use, device_).value_or(plan::PackedRows{}).bytes;
  }
  void pack_rows(const Problem& problem, PackedFor use, const Limits& limits) override {
    run(plan::pack_rows(problem, use, device_, limits));
  }
  bool fuses_normalizing(const Search& search, const Limits& limits) override {
    return plan::fuses_normalizing(search, device_, limits);
  }
  void search(const Search& search, const Limits& limits) override { run(plan::search(search, device_, limits)); }
  EdgeCapacity edge_capacity(const EdgeVjp& vjp, const Limits& limits) override {
    return plan::edge_capacity(vjp, device_, limits);
  }
  void edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Limits& limits) override {
    run(plan::edge_backward(vjp, chunk, device_, limits));
  }
  bool fuses_wide_rows(const RowSums& job, const Limits& limits) override {
    return plan::fuses_wide_rows(job, device_, limits);
  }
  int64_t split_length(const RowSums& job, const Limits& limits) override {
    return plan::split_length(job, device_, limits);
  }
  void sum_rows(const RowSums& job, const Limits& limits) override { run(plan::sum_rows(job, device_, limits)); }
  void map_pairs(const PairMap& job, const Limits& limits) override { run(plan::map_pairs(job, device_, limits)); }
  void accumulate(const Accumulation& job, const Limits& limits) override {
    run(plan::accumulate(job, device_, limits));
  }

  int leaf_bits() const override { return plan::kLeafBits; }
  bool prefers_tree(const SearchShape& shape) const override { return plan::prefers_tree(shape, device_); }
  int64_t column_splits(const Traversal& job) const override { return plan::column_splits(job, device_); }
  void set_up_lattices(const LatticeSetup& setup, const Limits& limits) override {
    run(plan::set_up_lattices(setup, device_, limits));
  }
  void wrap(const Wrapping& wrapping, const Limits& limits) override { run(plan::wrap(wrapping, device_, limits)); }
  void subtract(const PairVectors& job, const Limits& limits) override { run(plan::subtract(job, device_, limits)); }
  void build_tree(const TreeBuild& build, const Limits& limits) override {
    run(plan::build_tree(build, device_, limits));
  }
  void traverse(const Traversal& job, const Limits& limits) override { run(plan::traverse(job, device_, limits)); }
  void sum_counts(const PairList& pairs, const Limits& limits) override {
    run(plan::sum_counts(pairs, device_, limits));
  }
  void write_pairs(const Traversal& job, int64_t longest_row, const Limits& limits) override {
    run(plan::write_pairs(job, longest_row, device_, limits));
  }
  bool is_host() const override { return false; }
  void copy_to_host(void* to, const void* from, size_t bytes) override { cuda::copy_to_host(to, from, bytes, stream_); }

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
