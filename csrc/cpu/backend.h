// The stages of an operation on the CPU.
#pragma once

#include "core/backend.h"
#include "cpu/gemm.h"

namespace cdist::cpu {

class CpuBackend final : public Backend {
 public:
  CpuBackend(Allocator& allocator, const Threads& threads) : allocator_(allocator), pool_(threads) {}

  Traits traits() const override;
  void copy(const Copies& copies, const Limits& limits) override;
  void forward(const Problem& problem, const Limits& limits) override;
  bool backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits) override;
  void normalize(const Normalization& job, const Limits& limits) override;
  void finish(const Finishing& job, const Limits& limits) override;
  int64_t packed_bytes(const Problem&, PackedFor) const override { return 0; }
  void pack_rows(const Problem&, PackedFor, const Limits&) override {}
  bool fuses_normalizing(const Search& search, const Limits& limits) override;
  void search(const Search& search, const Limits& limits) override;
  EdgeCapacity edge_capacity(const EdgeVjp& vjp, const Limits& limits) override;
  void edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Limits& limits) override;
  int64_t split_length(const RowSums& job, const Limits& limits) override;
  void sum_rows(const RowSums& job, const Limits& limits) override;
  void map_pairs(const PairMap& job, const Limits& limits) override;
  void accumulate(const Accumulation& job, const Limits& limits) override;

  int leaf_bits() const override;
  bool prefers_tree(const SearchShape& shape) const override;
  void set_up_lattices(const LatticeSetup& setup, const Limits& limits) override;
  void wrap(const Wrapping& wrapping, const Limits& limits) override;
  void subtract(const PairVectors& job, const Limits& limits) override;
  void build_tree(const TreeBuild& build, const Limits& limits) override;
  void traverse(const Traversal& job, const Limits& limits) override;
  void sum_counts(const PairList& pairs, const Limits& limits) override;
  void write_pairs(const Traversal& job, int64_t longest_row, const Limits& limits) override;
  bool is_host() const override { return true; }
  void copy_to_host(void* to, const void* from, size_t bytes) override;

 private:
  void find_distances(const Problem& problem, const Limits& limits);
  template <class Schedule>
  void run(const Passes<Schedule>& passes, const Schedule& schedule, const Limits& limits);
  template <class Multiply>
  bool try_gemm(const Problem& problem, Direction direction, const Limits& limits, const Multiply& multiply);

  Allocator& allocator_;
  Pool pool_;
};

const char* instruction_set();

// What a call will do, for explain().
struct Summary {
  const char* kernel;
  int64_t tasks, workspace_bytes;
};

Summary summarize_forward(const Problem& problem, const Limits& limits, int threads);
Summary summarize_backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits, int threads);

}  // namespace cdist::cpu
