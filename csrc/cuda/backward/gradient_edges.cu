// The backward of every search: gradient[i] = the sum over the edges (i, j) of accumulate_gradient(x[i], y[j]).
//
// A thread owns a few features of one row, and adds that row's edges in order. If rows are narrow, a few threads take
// the edges in turns. A row can have any number of edges, so the sorted edges are cut into fixed-length runs, and an
// earlier launch of this kernel sums each run that lies within one row. Error: that of row_sums.cuh, and 3 roundings.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/backward/edge_readers.cuh"
#include "cuda/backward/edge_rows.cuh"
#include "metrics/cosine_gradient.h"
#include "metrics/metrics.h"

namespace cdist::cuda {
namespace {

using plan::kSmallFeatures;

// The range of a run, which is empty unless all of its edges are in one row of the chunk.
__device__ __forceinline__ EntryRange range_of_run(const SortedEdge* entries, int run, int length, int64_t rows) {
  const int begin = run * length;
  const uint32_t row = entries[begin].row;
  return {begin, row < rows && entries[begin + length - 1].row == row ? begin + length : begin};
}

template <class Metric, class Reader, class Rows = StoredRows<typename Metric::Real>>
__global__ void __launch_bounds__(plan::kFlatThreads, plan::kEdgeBlocksPerSm)
    gradient_edges(const __grid_constant__ plan::EdgeJob job, const Launch launch, const Metric metric,
                   const plan::GradientEdges config, void* workspace) {
  using T = typename Metric::Real;
  static constexpr bool kScalesX = std::is_same_v<Metric, CosineGradient>;
  const EdgeVjp& vjp = job.vjp;
  const EdgeChunk& chunk = job.chunk;
  if (block_is_idle(launch)) return;
  const int lane = threadIdx.x % kWarp, feature_threads = config.feature_threads, edge_threads = config.edge_threads;
  const int row_shift = __ffs(feature_threads * edge_threads) - 1, edge_shift = __ffs(edge_threads) - 1;
  const int turn = lane >> (row_shift - edge_shift) & (edge_threads - 1);
  const int top = (blockIdx.y * (plan::kFlatThreads / kWarp) + threadIdx.x / kWarp) * config.warp_rows;
  const int items = min(int(launch.size.rows) - top, config.warp_rows), first_item = int(launch.origin.rows) + top;
  if (items <= 0) return;

  // Matrix, row and feature indices are relative to the origin of the chunk.
  const int64_t in_chunk = launch.origin.batches + blockIdx.z, matrix = chunk.first_matrix + in_chunk;
  const int64_t left = int64_t{blockIdx.x} * feature_threads * kSmallFeatures + (lane & (feature_threads - 1));
  const int64_t column = launch.origin.cols + left, feature = chunk.first_feature + column;
  const OwnFeatures<kSmallFeatures> own{feature_threads,
                                        int(min<int64_t>(launch.size.cols - left, feature_threads * kSmallFeatures))};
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
      for (int item = lane >> row_shift; turn == 0 && item < items; item += kWarp >> row_shift)
        write(chunk.first_row + first_item + item, [](int) { return T(0); });
      return;
    }
  }

  const int64_t x_matrix = vjp.summed > 0 ? vjp.x_matrix(matrix) : 0;
  const Rows y{vjp, feature};
  const bool may_skip = config.sums_runs || (!chunk.is_first && !chunk.is_last);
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
    const bool exists = source < items && !(may_skip && begin == end);
    if (!__any_sync(kAllLanes, exists)) continue;
    const int64_t row = chunk.first_row + (config.sums_runs && exists ? entries[begin].row : item);
    const int first_run = (begin + run_length - 1) >> run_shift;
    const int whole_runs = config.sums_runs ? 0 : max((end >> run_shift) - first_run, 0);
    const int skipped = whole_runs << run_shift, head = whole_runs ? (first_run << run_shift) - begin : 0;
    T x[kSmallFeatures] = {};
    const RowScaling* const scaling = kScalesX && exists ? vjp.scaling_of(vjp.x, x_matrix, row) : nullptr;
    if (exists && unsorted + end - begin > 0) {
      const int64_t first = x_matrix + row * vjp.x.row_stride + feature;
      if (sizeof(T) == 4 && vjp.x.is_half()) {
        const HalfRow from = stored_row<HalfBits>(vjp.x, first, scaling);
        own.for_each([&](int k, int at) { x[k] = from[at]; });
      } else {
        own.load(x, row_of<T>(vjp.x, first, 0));
      }
    }

    RowSums<T, kSmallFeatures> sums;
#pragma unroll 1
    for (int is_sorted = unsorted == 0; is_sorted <= (chunk.edges > 0); ++is_sorted) {
      const int all = !exists ? 0 : is_sorted ? end - begin - skipped : unsorted;
      const int count = (all - turn + edge_threads - 1) >> edge_shift;
      const Reader reader(job, matrix, row, is_sorted);
      sums.add_terms(metric, x, y, own, count, [&](auto& terms, int first) {
        look_up_edges(terms, metric, y, reader, count - first, [&](int n) -> uint32_t {
          n = ((first + n) << edge_shift) + turn;
          return is_sorted ? entries[begin + n + (n < head ? 0 : skipped)].number : n;
        });
      });
    }
    sums.merge_lanes(feature_threads, edge_threads);
    if (!exists || turn > 0) continue;
    sums.add_partials(run_sums + first_run * chunk.features, chunk.features, whole_runs, own);

    T* const carry = static_cast<T*>(chunk.carry) + 2 * (item * chunk.features + column);
    if (!chunk.is_first && !config.sums_runs) {
      own.for_each([&](int k, int at) {
        sums.runs[k] = sums.sum(k) + carry[2 * at + 1];
        compensated_add(sums.totals[k] = carry[2 * at], sums.runs[k]);
      });
    }
    if (config.sums_runs) {
      own.for_each([&](int k, int at) { run_sums[item * chunk.features + at] = sums.sum(k); });
    } else if (!chunk.is_last) {
      own.for_each([&](int k, int at) { carry[2 * at] = sums.totals[k], carry[2 * at + 1] = sums.runs[k]; });
    } else if constexpr (kScalesX) {
      write(row, [&](int k) { return CosineGradient::over_norm(sums.sum(k), load_scaling(scaling)); });
    } else {
      write(row, [&](int k) { return sums.sum(k); });
    }
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::GradientEdges& config) {
  const plan::EdgeJob& edges = std::get<plan::EdgeJob>(job.plan.job);
  const EdgeVjp& vjp = edges.vjp;
  const auto start_with = [&](auto kernel, auto metric) {
    start(kernel, job, 0, edges, job.launch, metric, config, job.workspace);
  };
  if (vjp.x.scalings) return start_with(gradient_edges<CosineGradient, AnyEdges<float>>, CosineGradient{});
  if (vjp.y.scalings)
    return start_with(gradient_edges<Euclidean<float>, AnyEdges<float>, ScaledRows>, Euclidean<float>(vjp.metric));
  with_gradient_metric(vjp, [&](auto metric) {
    using Metric = decltype(metric);
    using T = typename Metric::Real;
    start_with(vjp.has_plain_lists() ? gradient_edges<Metric, PlainEdges<T>> : gradient_edges<Metric, AnyEdges<T>>,
               metric);
  });
}

}  // namespace cdist::cuda
