#include "cpu/backend.h"

#include <cstring>

#include "core/system.h"
#include "core/workspace.h"
#include "cpu/reduction.h"
#include "cpu/spatial.h"
#include "metrics/metrics.h"

namespace cdist::cpu {
namespace {

// If the workspace is too small for the scratch of all threads, fewer threads run.
struct Resources {
  int threads;
  WorkspaceLayout workspace;
  Slot scratch, partials;

  Resources(const Tasks& schedule, int available, const Limits& limits) {
    const int64_t fitting =
        (limits.workspace_bytes - schedule.partials_bytes) / max<int64_t>(schedule.scratch_bytes, 1);
    threads = schedule.threaded ? int(std::clamp<int64_t>(min(schedule.tasks, fitting), 1, available)) : 1;
    scratch = workspace.take(threads * schedule.scratch_bytes);
    partials = workspace.take(schedule.partials_bytes);
  }
};

Limits without(const RowGroups& groups, const Limits& limits) {
  return {limits.launch_ms, limits.workspace_bytes - groups.bytes};
}

// The number of entries in the result of forward.
int64_t count_pairs(const Problem& problem) {
  if (problem.batch.count == 0) return 0;
  const bool condensed = problem.distances.condensed_rows || problem.grad_output.condensed_rows;
  return problem.batch.count * (condensed ? problem.rows * (problem.rows - 1) / 2 : problem.rows * problem.cols);
}

bool has_terms(const Problem& problem) { return problem.features > 0 && count_pairs(problem) > 0; }
bool has_gradient_terms(const Problem& problem) { return traits_of(problem).has_gradient && has_terms(problem); }

template <class Visit>
void for_each_vjp(const Problem& problem, Gradient of_x, Gradient of_y, const Visit& visit) {
  if (of_x.data) visit(vjp_of_x(problem, of_x));
  if (of_y.data) visit(vjp_of_x(transposed(problem), of_y));
}

template <class Visit>
void for_each_gemm_gradient(const Problem& problem, const RowGroups& groups, Gradient of_x, Gradient of_y, int threads,
                            const Visit& visit) {
  if (of_x.data) visit(schedule_gemm_backward(problem, groups, of_x, true, threads));
  if (of_y.data) visit(schedule_gemm_backward(problem, groups, of_y, false, threads));
}

// An upper bound for all passes of the GEMM.
int64_t gemm_workspace_bytes(const RowGroups& groups, const Limits& limits, int threads) {
  const int64_t fitting = without(groups, limits).workspace_bytes / kGemmScratchBytes;
  return groups.bytes + min<int64_t>(threads, fitting) * kGemmScratchBytes;
}

void fill_zeros(void* data, int64_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

}  // namespace

template <class Schedule>
void CpuBackend::run(const Passes<Schedule>& passes, const Schedule& schedule, const Limits& limits) {
  const Resources resources(schedule, pool_.thread_count(), limits);
  const Array workspace = allocator_.workspace(resources.workspace.bytes);
  struct Call {
    typename Passes<Schedule>::Pass pass;
    const Schedule& schedule;
    int64_t tasks;
  };
  const auto body = [](const void* context, Worker& worker, Range tasks) {
    const Call& call = *static_cast<const Call*>(context);
    call.pass(call.schedule, worker, tasks);
  };
  for (const Call& call :
       {Call{passes.first, schedule, schedule.tasks}, Call{passes.merge, schedule, schedule.merge_tasks}}) {
    pool_.run({call.tasks, int(min<int64_t>(resources.threads, call.tasks)),
               resources.partials.in<char>(workspace.data), resources.scratch.in<char>(workspace.data),
               schedule.scratch_bytes, body, &call});
  }
}

// Groups the rows of x and, if the data suits the GEMM, calls multiply(groups, remaining limits) and returns true.
template <class Multiply>
bool CpuBackend::try_gemm(const Problem& problem, Direction direction, const Limits& limits, const Multiply& multiply) {
  if (!gemm_applies(problem, direction, limits)) return false;
  const Array arrays = allocator_.workspace(lay_out_groups(problem, nullptr).bytes);
  const RowGroups groups = lay_out_groups(problem, arrays.data);
  const Limits remaining = without(groups, limits);
  run(gemm_kernels().sort, schedule_sort(problem, groups, direction, pool_.thread_count()), remaining);
  run(gemm_kernels().describe, schedule_describe(problem, groups, direction, pool_.thread_count()), remaining);
  if (!sample_favours_gemm(problem, groups)) return false;
  multiply(groups, remaining);
  return true;
}

Backend::Traits CpuBackend::traits() const {
  return {kMaxPartialsBytes + kBackwardScratchBytes, false, kMaxChunkBytes};
}

void CpuBackend::copy(const Copies& copies, const Limits& limits) {
  for (int n = 0; n < copies.count; ++n) run(kernels().copy, schedule_copy(copies.at[n]), limits);
}

void CpuBackend::forward(const Problem& problem, const Limits& limits) {
  find_distances(problem, limits);
  if (problem.metric.form != Form::norm && count_pairs(problem) > 0) finish(Finishing::after_forward(problem), limits);
}

void CpuBackend::find_distances(const Problem& problem, const Limits& limits) {
  const int64_t bytes = count_pairs(problem) * size_of(problem.distances.dtype);
  advise_huge_pages(problem.distances.data, bytes);
  if (!has_terms(problem)) return fill_zeros(problem.distances.data, bytes);
  const auto multiply = [&](const RowGroups& groups, const Limits& remaining) {
    run(gemm_kernels().forward, schedule_gemm_forward(problem, groups, pool_.thread_count()), remaining);
  };
  if (try_gemm(problem, Direction::forward, limits, multiply)) return;
  run(kernels().forward, schedule_forward(problem, pool_.thread_count()), limits);
}

bool CpuBackend::backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits) {
  if (lacks_distances(problem)) return false;
  const auto multiply = [&](const RowGroups& groups, const Limits& remaining) {
    for_each_gemm_gradient(problem, groups, of_x, of_y, pool_.thread_count(),
                           [&](const GemmBackwardSchedule& schedule) {
                             const int64_t elements = problem.batch.count * schedule.blocks.length * problem.features;
                             advise_huge_pages(schedule.gradient.data, elements * size_of(schedule.gradient.dtype));
                             run(gemm_kernels().backward, schedule, remaining);
                           });
  };
  if (has_terms(problem) && try_gemm(problem, Direction::backward, limits, multiply)) return true;
  for_each_vjp(problem, of_x, of_y, [&](const Vjp& vjp) {
    const int64_t bytes = vjp.kept * vjp.problem.rows * problem.features * size_of(vjp.gradient.dtype);
    advise_huge_pages(vjp.gradient.data, bytes);
    if (!has_gradient_terms(problem)) return fill_zeros(vjp.gradient.data, bytes);
    run(kernels().backward, schedule_backward(vjp, pool_.thread_count()), limits);
  });
  return true;
}

void CpuBackend::normalize(const Normalization& job, const Limits& limits) {
  if (job.unit_rows) advise_huge_pages(job.unit_rows, job.rows * job.features * size_of(job.real));
  run(kernels().normalize, schedule_normalization(job), limits);
}

void CpuBackend::finish(const Finishing& job, const Limits& limits) {
  run(kernels().finish, schedule_finishing(job.problem), limits);
}

// With one block of rows, each row of y is read by one task, and so is normalised once.
bool CpuBackend::fuses_normalizing(const Search& search, const Limits&) {
  return search.problem.features * int64_t{sizeof(float)} <= kMaxWidenedBytes &&
         schedule_search(search, pool_.thread_count()).rows.count == 1;
}

void CpuBackend::search(const Search& search, const Limits& limits) {
  run(kernels().search, schedule_search(search, pool_.thread_count()), limits);
}

EdgeCapacity CpuBackend::edge_capacity(const EdgeVjp& vjp, const Limits& limits) {
  return {false, min<int64_t>(limits.workspace_bytes / (2 * sizeof(SortedEdge)), kMaxChunkRows), vjp.features};
}

void CpuBackend::edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Limits& limits) {
  constexpr int64_t kEdgesWorthThreads = 1 << 14;
  const int64_t edges = chunk.matrices * chunk.edges;
  const Array sorted = allocator_.workspace(2 * edges * sizeof(SortedEdge));
  SortedEdge* const entries = static_cast<SortedEdge*>(sorted.data);
  advise_huge_pages(entries, 2 * edges * sizeof(SortedEdge));
  if (edges > 0)
    run<SortSchedule>({sort_edges, nullptr},
                      {{edges > kEdgesWorthThreads, chunk.matrices, 0, 0, 0}, vjp, chunk, entries}, limits);
  if (chunk.first_matrix + chunk.first_row + chunk.first_feature == 0 && chunk.is_first)
    advise_huge_pages(vjp.gradient.data, vjp.matrices * vjp.rows * vjp.features * size_of(vjp.gradient.dtype));
  run(kernels().edges, schedule_edges(vjp, chunk, entries), limits);
}

int64_t CpuBackend::split_length(const RowSums& job, const Limits&) { return choose_split_length(job); }

void CpuBackend::sum_rows(const RowSums& job, const Limits& limits) {
  run(reduction_kernels().sum_rows, schedule_row_sums(job), limits);
}

void CpuBackend::map_pairs(const PairMap& job, const Limits& limits) {
  run(reduction_kernels().map_pairs, schedule_pair_map(job), limits);
}

void CpuBackend::accumulate(const Accumulation& job, const Limits& limits) {
  run<AccumulationSchedule>({accumulate_entries, nullptr}, schedule_accumulation(job), limits);
}

int CpuBackend::leaf_bits() const { return kLeafBits; }

bool CpuBackend::prefers_tree(const SearchShape& shape) const { return cpu::prefers_tree(shape); }

void CpuBackend::set_up_lattices(const LatticeSetup& setup, const Limits&) { cpu::set_up_lattices(setup); }

void CpuBackend::wrap(const Wrapping& wrapping, const Limits& limits) {
  run(spatial_kernels().wrap, schedule_points(wrapping, wrapping.clouds.rows), limits);
}

void CpuBackend::subtract(const PairVectors& job, const Limits& limits) {
  advise_huge_pages(job.vectors, job.count * job.features * size_of(job.real));
  run(spatial_kernels().subtract, schedule_points(job, job.count), limits);
}

void CpuBackend::build_tree(const TreeBuild& build, const Limits& limits) {
  const Array entries = allocator_.workspace(build.tree.clouds.rows * sizeof(uint64_t));
  for (const BuildSchedule& step : schedule_build(build, static_cast<uint64_t*>(entries.data)))
    run<BuildSchedule>({build_nodes, nullptr}, step, limits);
}

void CpuBackend::traverse(const Traversal& job, const Limits& limits) {
  if (job.collects == Collect::lists) advise_huge_pages(job.indices, job.x.clouds.rows * job.k * sizeof(int64_t));
  if (job.collects == Collect::keys) advise_huge_pages(job.pairs.edge_index, 2 * job.pairs.capacity * sizeof(int64_t));
  run(spatial_kernels().traverse, schedule_traversal(job), limits);
}

void CpuBackend::sum_counts(const PairList& pairs, const Limits&) { cpu::sum_counts(pairs); }

void CpuBackend::write_pairs(const Traversal& job, int64_t, const Limits& limits) {
  if (job.pairs.lattices) advise_huge_pages(job.pairs.shifts, job.pairs.capacity * job.x.features * sizeof(int64_t));
  run(spatial_kernels().write_pairs, schedule_writing(job), limits);
}

void CpuBackend::copy_to_host(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

Summary summarize_forward(const Problem& problem, const Limits& limits, int threads) {
  if (!has_terms(problem)) return {"zeros", 0, 0};
  const ForwardSchedule schedule = schedule_forward(problem, threads);
  const int64_t bytes = Resources(schedule, threads, limits).workspace.bytes;
  if (!gemm_applies(problem, Direction::forward, limits))
    return {schedule.lanes_hold_features ? "skinny" : "column tiles", schedule.tasks, bytes};
  const RowGroups groups = lay_out_groups(problem, nullptr);
  return {"gemm or column tiles", schedule_gemm_forward(problem, groups, threads).tasks,
          max(bytes, gemm_workspace_bytes(groups, limits, threads))};
}

Summary summarize_backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits, int threads) {
  if (!has_gradient_terms(problem)) return {"zeros", 0, 0};
  Summary summary{"gradient tiles", 0, 0};
  for_each_vjp(problem, of_x, of_y, [&](const Vjp& vjp) {
    const BackwardSchedule schedule = schedule_backward(vjp, threads);
    summary.tasks += schedule.tasks;
    summary.workspace_bytes = max(summary.workspace_bytes, Resources(schedule, threads, limits).workspace.bytes);
  });
  if (!gemm_applies(problem, Direction::backward, limits)) return summary;
  const RowGroups groups = lay_out_groups(problem, nullptr);
  summary = {"gemm or gradient tiles", 0, max(summary.workspace_bytes, gemm_workspace_bytes(groups, limits, threads))};
  for_each_gemm_gradient(problem, groups, of_x, of_y, threads,
                         [&](const Tasks& schedule) { summary.tasks += schedule.tasks; });
  return summary;
}

}  // namespace cdist::cpu
