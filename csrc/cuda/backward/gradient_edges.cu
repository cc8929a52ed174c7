// The backward of every search: gradient[i] = the sum over the edges (i, j) of accumulate_gradient(x[i], y[j]).
//
// A thread owns a few features of one row, and adds that row's edges in order. A row can have any number of edges, so
// the sorted edges are cut into fixed-length runs, and an earlier launch of this kernel sums each run that lies within
// one row. row_sums.cuh gives the error.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/backward/row_sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

// Looks up the terms of the edges edge_at(first) and on, below `count`. All loads are issued before any is used.
template <class Metric, class EdgeAt>
__device__ __forceinline__ void look_up_edges(Term<Metric> (&terms)[kEdgesInFlight], const Metric& metric,
                                              const EdgeVjp& vjp, int first, int count, EdgeAt edge_at) {
  using T = typename Metric::Real;
  T grad_outputs[kEdgesInFlight], distances[kEdgesInFlight];
  int64_t y_rows[kEdgesInFlight], y_matrices[kEdgesInFlight];
#pragma unroll
  for (int n = 0; n < kEdgesInFlight; ++n) {
    y_rows[n] = -1;
    if (first + n >= count) continue;
    const Edge edge = edge_at(first + n);
    const T* saved = static_cast<const T*>(edge.source->distances);
    grad_outputs[n] = __ldg(static_cast<const T*>(edge.source->grad_output) + edge.grad_output);
    distances[n] = saved ? __ldg(saved + edge.position) : T(1);
    y_rows[n] = edge.y_row();
    y_matrices[n] = edge.y_matrix;
  }
#pragma unroll
  for (int n = 0; n < kEdgesInFlight; ++n) {
    if (vjp.has_y_row(y_rows[n]))
      terms[n] = {y_matrices[n] + y_rows[n] * vjp.y.row_stride, metric.grad_coefficient(grad_outputs[n], distances[n])};
  }
}

// The range of a run, which is empty unless all of its edges are in one row of the chunk.
__device__ __forceinline__ EntryRange range_of_run(const SortedEdge* entries, int run, int length, int64_t rows) {
  const int begin = run * length;
  const uint32_t row = entries[begin].row;
  return {begin, row < rows && entries[begin + length - 1].row == row ? begin + length : begin};
}

template <class Metric>
__global__ void __launch_bounds__(plan::kFlatThreads, plan::kEdgeBlocksPerSm)
    gradient_edges(const __grid_constant__ plan::EdgeJob job, const Launch launch, const Metric metric,
                   const plan::GradientEdges config, void* workspace) {
  using T = typename Metric::Real;
  const EdgeVjp& vjp = job.vjp;
  const EdgeChunk& chunk = job.chunk;
  if (block_is_idle(launch)) return;
  const int lane = threadIdx.x % kWarp, row_threads = config.row_threads, row_shift = __ffs(row_threads) - 1;
  const int top = (blockIdx.y * (plan::kFlatThreads / kWarp) + threadIdx.x / kWarp) * config.warp_rows;
  const int items = min(int(launch.size.rows) - top, config.warp_rows), first_item = int(launch.origin.rows) + top;
  if (items <= 0) return;

  // Matrix, row and feature indices are relative to the origin of the chunk.
  const int64_t in_chunk = launch.origin.batches + blockIdx.z, matrix = chunk.first_matrix + in_chunk;
  const int64_t left = int64_t{blockIdx.x} * row_threads * kSmallFeatures + (lane & (row_threads - 1));
  const int64_t column = launch.origin.cols + left, feature = chunk.first_feature + column;
  const OwnFeatures own{row_threads, int(min<int64_t>(launch.size.cols - left, row_threads * kSmallFeatures))};
  const SortedEdge* entries = config.entries.in<SortedEdge>(workspace) + in_chunk * chunk.edges;
  const int run_length = config.run_length, run_shift = __ffs(run_length) - 1;
  T* const run_sums =
      config.run_sums.in<T>(workspace) + in_chunk * (chunk.edges >> run_shift) * chunk.features + column;
  const int unsorted = chunk.is_first && !vjp.sorts_outgoing && !config.sums_runs ? int(vjp.out_degree()) : 0;

  const auto write = [&](int64_t row, auto value_of) {
    with_elements<T>({vjp.gradient.data, vjp.gradient.dtype}, [&](auto* gradient) {
      gradient += (matrix * vjp.rows + row) * vjp.features + feature;
      own.for_each([&](int k, int at) { gradient[at] = value_of(k); });
    });
  };

  // A warp has so many rows only if edges are rare, and then it will most likely just write zeros.
  if (items > kWarp) {
    const EntryRange own_edges = range_of_row(entries, int(chunk.edges), first_item + lane % 2 * (items - 1));
    if (__shfl_sync(kAllLanes, own_edges.begin, 0) == __shfl_sync(kAllLanes, own_edges.end, 1)) {
      for (int item = lane >> row_shift; item < items; item += kWarp >> row_shift)
        write(chunk.first_row + first_item + item, [](int) { return T(0); });
      return;
    }
  }

  EntryRange found{};
#pragma unroll 1
  for (int done = 0; done < items; done += kWarp >> row_shift) {
    // Each lane finds the edges of one of the next items, which are rows or runs.
    if (done % kWarp == 0) {
      found = done + lane >= items ? EntryRange{}
              : config.sums_runs   ? range_of_run(entries, first_item + done + lane, run_length, chunk.rows)
                                   : range_of_row(entries, int(chunk.edges), first_item + done + lane);
    }
    const int source = done + (lane >> row_shift), item = first_item + source;
    const int begin = __shfl_sync(kAllLanes, found.begin, source), end = __shfl_sync(kAllLanes, found.end, source);
    const bool exists = source < items && !(config.sums_runs && begin == end);
    const int64_t row = chunk.first_row + (config.sums_runs && exists ? entries[begin].row : item);
    T* const carry = static_cast<T*>(chunk.carry) + 2 * (item * chunk.features + column);

    RowSums<T> sums;
    if (exists && !chunk.is_first && !config.sums_runs) {
      own.for_each([&](int k, int at) { sums.totals[k] = carry[2 * at], sums.runs[k] = carry[2 * at + 1]; });
    }
    const int first_run = (begin + run_length - 1) >> run_shift;
    const int whole_runs = config.sums_runs ? 0 : max((end >> run_shift) - first_run, 0);
    const int skipped = whole_runs << run_shift, head = whole_runs ? (first_run << run_shift) - begin : 0;
    const int count = exists ? unsorted + end - begin - skipped : 0;
    const auto edge_at = [&](int n) {
      if (n < unsorted) return vjp.edge(true, matrix, row, n);
      n -= unsorted;
      return vjp.sorted_edge(matrix, chunk.first_edge + entries[begin + n + (n < head ? 0 : skipped)].number);
    };
    T x[kSmallFeatures] = {};
    if (count > 0) own.load(x, row_of<T>(vjp.x, vjp.x_matrix(matrix), row) + feature);
    sums.add_terms(metric, x, static_cast<const T*>(vjp.y.data) + feature, own, count,
                   [&](auto& terms, int first) { look_up_edges(terms, metric, vjp, first, count, edge_at); });
    if (!exists) continue;
    sums.add_partials(run_sums + first_run * chunk.features, chunk.features, whole_runs, own);

    if (config.sums_runs) {
      own.for_each([&](int k, int at) { run_sums[item * chunk.features + at] = sums.sum(k); });
    } else if (!chunk.is_last) {
      own.for_each([&](int k, int at) { carry[2 * at] = sums.totals[k], carry[2 * at + 1] = sums.runs[k]; });
    } else {
      write(row, [&](int k) { return sums.sum(k); });
    }
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientEdges& config) {
  const plan::EdgeJob& edges = std::get<plan::EdgeJob>(job.plan.job);
  with_gradient_metric(edges.vjp, [&](auto metric) {
    start(gradient_edges<decltype(metric)>, job, 0, edges, job.launch, metric, config, job.workspace);
  });
}

}  // namespace cdist::cuda
