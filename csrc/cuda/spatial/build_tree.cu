// Builds the tree of core/tree.h. A block owns kSubtreeSlots adjacent slots.
//
// A node with more slots than that is split by a radix select of its median, a launch for each digit, and then by a
// partition from one array of rows into another. Blocks reserve their places with atomics, so the order within a half
// may differ from run to run. No result depends on that order. Each block then sorts its own subtree in shared memory.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kFlatThreads;
using plan::kSplitDigits;
using plan::kSubtreeLevel;
using plan::kSubtreeSlots;
using plan::kSubtreeThreads;
using plan::SplitCounts;

constexpr int kDigitBits = 8;
static_assert(kFlatThreads == 1 << kDigitBits && kSplitSamples == kWarp);

// The rows by slot before a level is split. Null stands for the input's own order.
struct RowOrder {
  const uint32_t* rows;

  __device__ __forceinline__ uint32_t operator[](int64_t slot) const { return rows ? rows[slot] : uint32_t(slot); }
};

// The whole warp must call this, with one sampled row in each lane.
template <class T, class Row>
__device__ __forceinline__ SplitAxis<T> widest_axis(Row sample, int64_t features) {
  SplitAxis<T> axis{};
  for (int k = 0; k < features; ++k) {
    const T value = sample[k];
    T low = min(+RealTraits<T>::kInfinity, value), high = max(-RealTraits<T>::kInfinity, value);
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      low = min(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = max(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    axis.keep_wider(k, low, high, __shfl_sync(kAllLanes, value, kWarp / 2));
  }
  return axis;
}

// The leading digits of a median's key, and how many keys are below them and at them.
struct Median {
  uint32_t digits;
  int below, equal;
};

__device__ __forceinline__ Median find_median(const SplitCounts& counts, int places, int rank) {
  __shared__ Median found;
  Median median{0, 0, 0};
  for (int place = 0; place < places; ++place) {
    const int count = counts.digits[place][threadIdx.x], below = median.below + block_scan<kFlatThreads>(count).before;
    if (below <= rank && rank < below + count) found = {median.digits << kDigitBits | threadIdx.x, below, count};
    __syncthreads();
    median = found;
  }
  return median;
}

__device__ __forceinline__ void partition(Range own, int64_t first_of_cut, Median median, const uint32_t* keys,
                                          RowOrder from, uint32_t* to, SplitCounts& counts) {
  __shared__ int reserved;
  const auto side_of = [&](int64_t slot) { return int(keys[slot] >= median.digits) + int(keys[slot] > median.digits); };
  for (int side = 0; side < 3; ++side) {
    int count = 0;
    for (int64_t slot = own.begin + threadIdx.x; slot < own.end; slot += kFlatThreads) count += side_of(slot) == side;
    const Scan scan = block_scan<kFlatThreads>(count);
    if (threadIdx.x == 0) reserved = atomicAdd(&counts.placed[side], scan.total);
    __syncthreads();
    int64_t place = first_of_cut + (side > 0) * median.below + (side > 1) * median.equal + reserved + scan.before;
    for (int64_t slot = own.begin + threadIdx.x; slot < own.end; slot += kFlatThreads) {
      if (side_of(slot) == side) to[place++] = from[slot];
    }
  }
}

// The stages before kSplitDigits count one digit each, and that stage partitions.
template <class T, class Source = T>
__global__ void __launch_bounds__(kFlatThreads)
    split_nodes(const __grid_constant__ TreeBuild build, int64_t first_slot, int level, int stage, RowOrder from,
                uint32_t* to, uint32_t* keys, SplitCounts* nodes) {
  const Tree& tree = build.tree;
  const int64_t first = first_slot + int64_t{blockIdx.x} * kSubtreeSlots, half = int64_t{kWarp} << (level - 1);
  const Range slots{first, min(first + kSubtreeSlots, tree.clouds.rows)};
  const int64_t position = first >> (plan::kLeafBits + level), middle = (2 * position + 1) * half;
  const Range cut = tree.cut_by(middle, half), own = intersection(cut, slots);
  for (int64_t slot = first + threadIdx.x; stage == kSplitDigits && slot < slots.end; slot += kFlatThreads) {
    if (!contains(cut, slot)) to[slot] = from[slot];
  }
  if (own.size() <= 0) return;

  SplitCounts& counts = nodes[position];
  const Median median = find_median(counts, stage, int(middle - cut.begin));
  if (stage == kSplitDigits) return partition(own, cut.begin, median, keys, from, to, counts);

  __shared__ int histogram[kFlatThreads];
  histogram[threadIdx.x] = 0;
  __syncthreads();
  SplitAxis<T> axis{};
  if (stage == 0)
    axis = widest_axis<T>(stored_row<Source>(build.source, from[sample_of(cut, threadIdx.x % kWarp)]), tree.features);
  for (int64_t slot = own.begin + threadIdx.x; slot < own.end; slot += kFlatThreads) {
    if (stage == 0)
      keys[slot] = axis.key_of(stored_row<Source>(build.source, from[slot])) >> (32 - kSplitDigits * kDigitBits);
    const uint32_t digits = keys[slot] >> (kSplitDigits - 1 - stage) * kDigitBits;
    if (digits >> kDigitBits == median.digits) atomicAdd(&histogram[digits % kFlatThreads], 1);
  }
  __syncthreads();
  if (histogram[threadIdx.x] > 0) atomicAdd(&counts.digits[stage][threadIdx.x], histogram[threadIdx.x]);
}

template <class T>
__device__ __forceinline__ void fit_levels(const Tree& tree, Node root, int lowest_level) {
  for (int level = lowest_level; level <= root.level; ++level) {
    const int depth = root.level - level;
    const int64_t position = (root.position << depth) + threadIdx.x;
    if (threadIdx.x < 1u << depth && position < tree.nodes_at(level)) fit_box<T>(tree, {level, position});
    __syncthreads();
  }
}

// A bitonic sort of each aligned run of `length` entries.
__device__ __forceinline__ void sort_runs(uint32_t* entries, int length) {
  for (int size = 2; size <= length; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      for (int pair = threadIdx.x; pair < kSubtreeSlots / 2; pair += kSubtreeThreads) {
        const int low = 2 * pair - (pair & (stride - 1)), high = low ^ (stride == size / 2 ? size - 1 : stride);
        const uint32_t a = entries[low], b = entries[high];
        entries[low] = min(a, b);
        entries[high] = max(a, b);
      }
      __syncthreads();
    }
  }
}

template <class T, class Source = T>
__global__ void __launch_bounds__(kSubtreeThreads)
    finish_subtrees(const __grid_constant__ TreeBuild build, int64_t first_slot, RowOrder from) {
  constexpr int kOwnSlots = kSubtreeSlots / kSubtreeThreads, kMaxNodes = kSubtreeSlots / (2 * kWarp);
  constexpr uint32_t kSlotMask = kSubtreeSlots - 1;
  __shared__ uint32_t rows[kSubtreeSlots], entries[kSubtreeSlots];
  __shared__ SplitAxis<T> axes[kMaxNodes];
  __shared__ Range cuts[kMaxNodes];
  const Tree& tree = build.tree;
  const int64_t first = first_slot + int64_t{blockIdx.x} * kSubtreeSlots;
  const int count = int(min<int64_t>(tree.clouds.rows - first, kSubtreeSlots));
  for (int slot = threadIdx.x; slot < kSubtreeSlots; slot += kSubtreeThreads)
    rows[slot] = slot < count ? from[first + slot] : 0;
  __syncthreads();

  for (int half = kSubtreeSlots / 2; half >= kWarp; half /= 2) {
    bool has_cut = false;
    for (int node = threadIdx.x / kWarp; node < kSubtreeSlots / (2 * half); node += kSubtreeThreads / kWarp) {
      const Range cut = tree.cut_by(first + (2 * node + 1) * half, half);
      if (threadIdx.x % kWarp == 0) cuts[node] = cut;
      if (cut.size() == 0) continue;
      has_cut = true;
      const auto sample = stored_row<Source>(build.source, rows[sample_of(cut, threadIdx.x % kWarp) - first]);
      const SplitAxis<T> axis = widest_axis<T>(sample, tree.features);
      if (threadIdx.x % kWarp == 0) axes[node] = axis;
    }
    if (!__syncthreads_or(has_cut)) continue;

    // An entry is a key and then its slot. The extreme keys keep the rows outside the cut where they are.
    for (int slot = threadIdx.x; slot < kSubtreeSlots; slot += kSubtreeThreads) {
      const int node = slot / (2 * half);
      uint32_t key = first + slot < cuts[node].begin ? 0 : ~uint32_t{0};
      if (contains(cuts[node], first + slot)) key = axes[node].key_of(stored_row<Source>(build.source, rows[slot]));
      entries[slot] = (key & ~kSlotMask) | slot;
    }
    __syncthreads();
    sort_runs(entries, 2 * half);
    uint32_t moved[kOwnSlots];
#pragma unroll
    for (int n = 0; n < kOwnSlots; ++n) moved[n] = rows[entries[threadIdx.x + n * kSubtreeThreads] & kSlotMask];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kOwnSlots; ++n) rows[threadIdx.x + n * kSubtreeThreads] = moved[n];
    __syncthreads();
  }

  for (int slot = threadIdx.x; slot < count; slot += kSubtreeThreads) {
    tree.rows[first + slot] = rows[slot];
    build.copy_point<T, Source>(first + slot);
  }
  __syncthreads();
  if (tree.boxes) fit_levels<T>(tree, {min(tree.root_level(), +kSubtreeLevel), first / kSubtreeSlots}, 0);
}

template <class T>
__global__ void __launch_bounds__(kFlatThreads)
    fit_boxes(const __grid_constant__ Tree tree, int64_t first_node, int lowest_level, int top_level) {
  fit_levels<T>(tree, {top_level, first_node + blockIdx.x}, lowest_level);
}

// The splits move the rows back and forth between the tree's array and a spare one.
uint32_t* rows_after(const Job& job, const plan::BuildArrays& arrays, int level) {
  const Tree& tree = std::get<TreeBuild>(job.plan.job).tree;
  if (level > tree.root_level()) return nullptr;
  return level % 2 ? tree.rows : arrays.spare_rows.in<uint32_t>(job.workspace);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SplitNodes& config) {
  const TreeBuild& build = std::get<TreeBuild>(job.plan.job);
  const plan::BuildArrays& arrays = config.arrays;
  SplitCounts* const counts = arrays.counts.in<SplitCounts>(job.workspace);
  if (config.first_node == 0 && config.stage == 0 && job.launch.origin.cols == 0)
    cudaMemsetAsync(counts, 0, arrays.split_nodes * sizeof(SplitCounts), job.stream);
  const auto of_floats = build.source.is_half() ? split_nodes<float, HalfBits> : split_nodes<float>;
  start(build.real == Dtype::float64 ? split_nodes<double> : of_floats, job, 0, build, job.launch.origin.cols,
        config.level, config.stage, RowOrder{rows_after(job, arrays, config.level + 1)},
        rows_after(job, arrays, config.level), arrays.keys.in<uint32_t>(job.workspace), counts + config.first_node);
}

template <>
void launch_kernel(const Job& job, const plan::FinishSubtrees& config) {
  const TreeBuild& build = std::get<TreeBuild>(job.plan.job);
  const auto of_floats = build.source.is_half() ? finish_subtrees<float, HalfBits> : finish_subtrees<float>;
  start(build.real == Dtype::float64 ? finish_subtrees<double> : of_floats, job, 0, build, job.launch.origin.cols,
        RowOrder{rows_after(job, config.arrays, kSubtreeLevel + 1)});
}

template <>
void launch_kernel(const Job& job, const plan::FitBoxes& config) {
  const TreeBuild& build = std::get<TreeBuild>(job.plan.job);
  start(build.real == Dtype::float64 ? fit_boxes<double> : fit_boxes<float>, job, 0, build.tree,
        job.launch.origin.cols / kFlatThreads, config.lowest_level, config.top_level);
}

}  // namespace cdist::cuda
