// Merges the sorted runs of select_long in pairs, keeping no more than a list's worth of each pair. The last run that
// is left is merged with the list from earlier chunks.
//
// A thread owns one entry. Its new place is its place in its own run plus its rank in the other run.
#include "cuda/search/long_list.cuh"
#include "cuda/search/row_candidates.cuh"
#include "cuda/search/runs.cuh"

namespace cdist::cuda {
namespace {

template <class T>
struct Run {
  StoredLists<T> entries;
  int count;
};

// Empty slots are equal, and those of the first run go first.
template <class T>
__device__ __forceinline__ void place_entry(const Run<T>& own, int index, const Run<T>& other, bool is_of_first,
                                            const Run<T>& merged) {
  if (index >= own.count) return;
  const Neighbour<T> entry = own.entries.load(index);
  const int rank = partition_point(min(other.count, merged.count - index), [&](int n) {
    const Neighbour<T> theirs = other.entries.load(n);
    return is_of_first ? theirs.before(entry) : !entry.before(theirs);
  });
  if (index + rank < merged.count) merged.entries.store(index + rank, entry);
}

// A thread's row and entry, if each row has `entries` of them.
struct EntryPlace {
  RowPlace row;
  int entry;

  __device__ __forceinline__ EntryPlace(const Search& search, const Launch& launch, int64_t entries)
      : EntryPlace(search, launch, launch.first_block + blockIdx.x, ceil_div(entries, plan::kFlatThreads)) {}
  __device__ __forceinline__ EntryPlace(const Search& search, const Launch& launch, int64_t block, int64_t row_blocks)
      : row(search, launch, unsigned(block / row_blocks)),
        entry(int(block % row_blocks) * plan::kFlatThreads + threadIdx.x) {}
};

// The runs are launch.split_length apart, which each level of merges doubles.
template <class T>
__device__ __forceinline__ int source_array(const Launch& launch, const Runs<T>& runs) {
  return (__ffs(int(launch.split_length / runs.length)) - 1) % 2;
}

template <class T>
__global__ void __launch_bounds__(plan::kFlatThreads)
    merge_runs(const __grid_constant__ Search search, const Launch launch, const Runs<T> runs) {
  const bool is_last = launch.splits == 1;
  const int source = source_array(launch, runs), span = int(launch.split_length);
  const int length = is_last ? runs.slots : min(span, runs.slots), count = is_last ? 2 : int(launch.splits);
  const EntryPlace place(search, launch, int64_t{count} * length);
  const int own = place.entry / length, index = place.entry - own * length;
  if (own >= count) return;
  const RoundSlots<T> result(search, launch, place.row.list, runs.slots);
  const auto run = [&](int number) -> Run<T> {
    if (is_last && number == 1) return {runs.at(source ^ 1, place.row.item, 0), result.count};
    const int64_t first = int64_t{number} * span;
    return {runs.at(source, place.row.item, first), int(max<int64_t>(min<int64_t>(runs.entries - first, length), 0))};
  };
  const Run<T> merged = is_last ? Run<T>{result.slots, result.count}
                                : Run<T>{runs.at(source ^ 1, place.row.item, int64_t{own & ~1} * span), runs.slots};
  place_entry(run(own), index, run(own ^ 1), own % 2 == 0, merged);
}

// Copies the lists to the array that does not hold the last run, since that merge cannot be done in place.
template <class T>
__global__ void __launch_bounds__(plan::kFlatThreads)
    copy_lists(const __grid_constant__ Search search, const Launch launch, const Runs<T> runs) {
  const EntryPlace place(search, launch, runs.slots);
  const RoundSlots<T> result(search, launch, place.row.list, runs.slots);
  if (place.entry >= result.count) return;
  runs.at(source_array(launch, runs) ^ 1, place.row.item, 0)
      .store(place.entry, launch.origin.cols > 0 ? result.slots.load(place.entry) : Neighbour<T>::none());
}

template <class T>
void launch_in(const Job& job) {
  start(job.launch.kernel == plan::Kernel::merge_runs ? merge_runs<T> : copy_lists<T>, job, 0, job.search(), job.launch,
        Runs<T>(job));
}

}  // namespace

void launch_run_merge(const Job& job) {
  job.problem().real == Dtype::float64 ? launch_in<double>(job) : launch_in<float>(job);
}

}  // namespace cdist::cuda
