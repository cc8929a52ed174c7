// Merges a chunk of distances into neighbour lists that are too long for a warp.
//
// A block owns one row. It appends each candidate that beats the list's farthest entry to the list in shared memory,
// and sorts only when that is full. Neighbours are ordered by distance and then by index, so the order in which the
// candidates arrive does not change the result.
#include "cuda/arch/launch.cuh"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;
constexpr int kStep = plan::kMaxLongListSlots, kCapacity = 2 * kStep, kOwnCols = kStep / kFlatThreads;

// A bitonic sort, by the whole block. The entries up to the next power of two are overwritten.
template <class T>
__device__ __forceinline__ void sort(Neighbour<T>* list, int count) {
  const int padded = 1 << (32 - __clz(count - 1));
  for (int n = count + threadIdx.x; n < padded; n += kFlatThreads) list[n] = Neighbour<T>::none();
  __syncthreads();
#pragma unroll 1
  for (int sorted = 2; sorted <= padded; sorted *= 2) {
#pragma unroll 1
    for (int distance = sorted / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += kFlatThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const Neighbour<T> a = list[low], b = list[high];
        if (b.before(a) == ((low & sorted) == 0)) {
          list[low] = b;
          list[high] = a;
        }
      }
      __syncthreads();
    }
  }
}

template <class T, bool kFilters>
__global__ void __launch_bounds__(kFlatThreads, 4)
    select_long(const __grid_constant__ ListUpdate update, const Launch launch) {
  __shared__ Neighbour<T> list[kCapacity];
  __shared__ int shared_count;
  const Search& search = update.search;
  const Problem& problem = search.problem;
  const int64_t chunk_batch = launch.origin.batches + blockIdx.z, chunk_row = launch.origin.rows + blockIdx.y;
  const int64_t batch = update.first_batch + chunk_batch, row = update.first_row + chunk_row;
  const int64_t first_col = update.first_col + launch.origin.cols;
  const int64_t cols = problem.x.segments.real_rows(batch, row, 1) > 0
                           ? problem.y.segments.real_rows(batch, first_col, min(launch.size.cols, update.cols))
                           : 0;
  const T* distances = static_cast<const T*>(update.distances) +
                       (chunk_batch * update.rows + chunk_row) * update.pitch + launch.origin.cols;

  const StoredLists<T> lists{static_cast<T*>(search.distances), search.indices};
  const int64_t first_slot = (batch * problem.rows + row) * search.k + update.first_slot;
  const int slots = int(update.slots);
  for (int slot = threadIdx.x; slot < slots; slot += kFlatThreads)
    list[slot] = first_col > 0 ? lists.load(first_slot + slot) : Neighbour<T>::none();
  if (threadIdx.x == 0) shared_count = slots;
  // Neighbours that earlier slots already hold are not candidates for these slots.
  const Neighbour<T> taken = update.first_slot > 0 ? lists.load(first_slot - 1) : Neighbour<T>{0, -1};
  __syncthreads();

  Neighbour<T> farthest = list[slots - 1];
  int count = slots;
  T next[kOwnCols];
  const auto load = [&](int64_t left) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
      const int64_t col = left + c * kFlatThreads + threadIdx.x;
      next[c] = col < cols ? __ldcs(distances + col) : T(0);
    }
  };
  load(0);
#pragma unroll 1
  for (int64_t left = 0; left < cols; left += kStep) {
    Neighbour<T> candidates[kOwnCols];
    bool has_any = false;
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
      const int64_t col = left + c * kFlatThreads + threadIdx.x;
      Neighbour<T> candidate{sort_key_of(next[c]), first_col + col};
      bool is_skipped = false;
      if (kFilters && col < cols && candidate.before(farthest)) {
        const CandidateFilter<T> filter(search, batch, problem.batch.offsets(batch), row);
        candidate.key = sort_key_of(filter.distance(candidate.index, next[c]));
        is_skipped = filter.skips(candidate.index);
      }
      const bool is_allowed =
          col < cols && !is_skipped && !(search.exclude_self && candidate.index == row) && taken.before(candidate);
      candidates[c] = is_allowed ? candidate : Neighbour<T>::none();
      has_any |= candidates[c].before(farthest);
    }
    load(left + kStep);
    const int offering_threads = __syncthreads_count(has_any);
    if (offering_threads == 0) continue;
    if (count + offering_threads * kOwnCols > kCapacity) {
      if (threadIdx.x == 0) shared_count = slots;
      sort(list, count);
      farthest = list[slots - 1];
    }
#pragma unroll
    for (const Neighbour<T>& candidate : candidates) {
      if (candidate.before(farthest)) list[atomicAdd(&shared_count, 1)] = candidate;
    }
    __syncthreads();
    count = shared_count;
  }

  if (count > slots) sort(list, count);
  for (int slot = threadIdx.x; slot < slots; slot += kFlatThreads) lists.store(first_slot + slot, list[slot]);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SelectLong&) {
  const ListUpdate& update = std::get<ListUpdate>(job.plan.job);
  const bool filters = update.search.has_filter();
  const auto kernel = update.search.problem.real == Dtype::float64
                          ? (filters ? select_long<double, true> : select_long<double, false>)
                          : (filters ? select_long<float, true> : select_long<float, false>);
  start(kernel, job, 0, update, job.launch);
}

}  // namespace cdist::cuda
