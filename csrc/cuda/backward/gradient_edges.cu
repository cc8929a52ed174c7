// The backward of every search: gradient[i] = the sum over the edges (i, j) of accumulate_gradient(x[i], y[j]).
//
// A thread owns a few features of one row, and adds that row's edges in order. A row can have any number of edges, so
// the sorted edges are cut into fixed-length runs, and an earlier launch of this kernel sums each run that lies within
// one row.
// Error: at most 6 roundings of the sum of the terms' magnitudes, plus the error of the terms.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/mainloop/sums.cuh"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kEdgesInFlight;
constexpr int kFeatures = plan::kSmallFeatures;

// A thread's features lie `step` apart, so that accesses to a row are coalesced at any alignment.
struct OwnFeatures {
  int step, reach;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kFeatures; ++k) {
      if (k * step < reach) visit(k, k * step);
    }
  }
  template <class T>
  __device__ __forceinline__ void load(T (&values)[kFeatures], const T* first) const {
#pragma unroll
    for (int k = 0; k < kFeatures; ++k) values[k] = k * step < reach ? __ldg(first + k * step) : T(0);
  }
};

template <class T>
struct RowSums {
  T totals[kFeatures] = {}, runs[kFeatures] = {};

  // Adds the edges edge_at(0) to edge_at(count - 1). `y` points to the thread's first feature in the first row of y.
  template <class Metric, class EdgeAt>
  __device__ __forceinline__ void add_edges(const Metric& metric, const EdgeVjp& vjp, const T (&x)[kFeatures],
                                            const T* y, OwnFeatures own, int count, EdgeAt edge_at) {
#pragma unroll 1
    for (int first = 0; first < count; first += kEdgesInFlight) {
      T grad_outputs[kEdgesInFlight], distances[kEdgesInFlight], others[kEdgesInFlight][kFeatures];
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
        if (vjp.has_y_row(y_rows[n])) own.load(others[n], y + y_matrices[n] + y_rows[n] * vjp.y.row_stride);
      }
#pragma unroll
      for (int n = 0; n < kEdgesInFlight; ++n) {
        if (!vjp.has_y_row(y_rows[n])) continue;
        const auto coefficient = metric.grad_coefficient(grad_outputs[n], distances[n]);
#pragma unroll
        for (int k = 0; k < kFeatures; ++k) {
          runs[k] = metric.accumulate_gradient(runs[k], x[k], others[n][k], coefficient);
          compensated_add(totals[k], runs[k]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_run_sums(const T* first, int64_t stride, int count, OwnFeatures own) {
#pragma unroll kEdgesInFlight
    for (int run = 0; run < count; ++run) {
      T sums[kFeatures];
      own.load(sums, first + run * stride);
#pragma unroll
      for (int k = 0; k < kFeatures; ++k) compensated_add(totals[k], runs[k] += sums[k]);
    }
  }
};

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
  const int64_t left = int64_t{blockIdx.x} * row_threads * kFeatures + (lane & (row_threads - 1));
  const int64_t column = launch.origin.cols + left, feature = chunk.first_feature + column;
  const OwnFeatures own{row_threads, int(min<int64_t>(launch.size.cols - left, row_threads * kFeatures))};
  const SortedEdge* entries = config.entries.in<SortedEdge>(workspace) + in_chunk * chunk.edges;
  const int run_length = config.run_length, run_shift = __ffs(run_length) - 1;
  T* const run_sums =
      config.run_sums.in<T>(workspace) + in_chunk * (chunk.edges >> run_shift) * chunk.features + column;
  const int unsorted = chunk.is_first && !vjp.sorts_outgoing && !config.sums_runs ? int(vjp.out_degree()) : 0;

  // Each lane finds the edges of one of the warp's items, which are rows or runs.
  EntryRange found{};
  if (lane < items) {
    found = config.sums_runs ? range_of_run(entries, first_item + lane, run_length, chunk.rows)
                             : range_of_row(entries, int(chunk.edges), first_item + lane);
  }

#pragma unroll 1
  for (int done = 0; done < items; done += kWarp >> row_shift) {
    const int source = done + (lane >> row_shift), item = first_item + source;
    const int begin = __shfl_sync(kAllLanes, found.begin, source), end = __shfl_sync(kAllLanes, found.end, source);
    if (source >= items || own.reach <= 0 || (config.sums_runs && begin == end)) continue;
    const int64_t row = chunk.first_row + (config.sums_runs ? entries[begin].row : item);
    T* const carry = static_cast<T*>(chunk.carry) + 2 * (item * chunk.features + column);

    RowSums<T> sums;
    if (!chunk.is_first && !config.sums_runs) {
      own.for_each([&](int k, int at) { sums.totals[k] = carry[2 * at], sums.runs[k] = carry[2 * at + 1]; });
    }
    if (begin < end || unsorted > 0) {
      T x[kFeatures];
      own.load(x, row_of<T>(vjp.x, vjp.x_matrix(matrix), row) + feature);
      const int first_run = (begin + run_length - 1) >> run_shift;
      const int whole_runs = config.sums_runs ? 0 : max((end >> run_shift) - first_run, 0);
      const int skipped = whole_runs << run_shift, head = whole_runs ? (first_run << run_shift) - begin : 0;
      sums.add_edges(metric, vjp, x, static_cast<const T*>(vjp.y.data) + feature, own, unsorted + end - begin - skipped,
                     [&](int n) {
                       if (n < unsorted) return vjp.edge(true, matrix, row, n);
                       n -= unsorted;
                       return vjp.sorted_edge(matrix,
                                              chunk.first_edge + entries[begin + n + (n < head ? 0 : skipped)].number);
                     });
      sums.add_run_sums(run_sums + first_run * chunk.features, chunk.features, whole_runs, own);
    }

    if (config.sums_runs) {
      own.for_each([&](int k, int at) { run_sums[item * chunk.features + at] = sums.totals[k] + sums.runs[k]; });
    } else if (!chunk.is_last) {
      own.for_each([&](int k, int at) { carry[2 * at] = sums.totals[k], carry[2 * at + 1] = sums.runs[k]; });
    } else {
      with_elements<T>({vjp.gradient.data, vjp.gradient.dtype}, [&](auto* gradient) {
        gradient += (matrix * vjp.rows + row) * vjp.features + feature;
        own.for_each([&](int k, int at) { gradient[at] = sums.totals[k] + sums.runs[k]; });
      });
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
