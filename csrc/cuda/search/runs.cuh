// Where the kernels for long lists keep their neighbours: the result, and sorted runs in the workspace.
#pragma once

#include "cuda/arch/launch.cuh"

namespace cdist::cuda {

// The slots of one list of the result that a launch's round fills.
template <class T>
struct RoundSlots {
  StoredLists<T> slots;
  int count;

  __device__ __forceinline__ RoundSlots(const Search& search, const Launch& launch, int64_t list, int round_slots) {
    const int64_t first = launch.round * round_slots, offset = list * search.k + first;
    slots = {static_cast<T*>(search.distances) + offset, search.indices + offset};
    count = int(min<int64_t>(round_slots, search.k - first));
  }
};

// Two arrays of [row][pitch] entries, which successive merges read and write in turn. It is a kernel argument.
template <class T>
struct Runs {
  int slots;                          // of one round
  int length;                         // of a run before any merge, or 0 if there are no runs
  int sampled_splits, sample_length;  // see Selection. Their runs are in the second array.
  int64_t entries, pitch, array_size;
  int64_t* indices;

  explicit Runs(const Job& job) {
    const plan::Selection& selection = *job.pass.selection;
    slots = selection.k;
    length = int(selection.run_length);
    sampled_splits = int(selection.sampled_splits);
    sample_length = sampled_splits ? int(ceil_div(slots, sampled_splits)) : 0;
    entries = selection.splits * length;
    pitch = selection.run_pitch;
    array_size = job.launch.size.batches * job.launch.size.rows * pitch;
    indices = selection.lists.in<int64_t>(job.workspace);
  }

  __device__ __forceinline__ StoredLists<T> at(int array, int64_t row, int64_t entry) const {
    const int64_t offset = array * array_size + row * pitch + entry;
    return {reinterpret_cast<T*>(indices + 2 * array_size) + offset, indices + offset};
  }
};

}  // namespace cdist::cuda
