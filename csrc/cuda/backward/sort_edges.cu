// Transposes an edge list with a stable LSD radix sort of each matrix's edges by row.
//
// A block owns a range of one matrix's entries, and thread d handles digit value d. For each digit place, the blocks
// first build histograms of their entries, and then scatter them to the offsets that all the histograms determine.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"

namespace cdist::cuda {
namespace {

using plan::kSortTile;
constexpr int kWarps = kDigits / kWarp, kOwnEntries = kSortTile / kDigits;

struct SortMemory {
  int starts[kWarps][kDigits];
  int shifts[kDigits];  // from a digit's place in the tile to its place in the result
  SortedEdge tile[kSortTile];
};
static_assert(sizeof(SortMemory) <= plan::kSortSharedBytes);

// A warp takes adjacent entries of a tile, in rounds of one for each lane.
__device__ __forceinline__ int position_of(int tile, int round) {
  return tile + (threadIdx.x / kWarp * kOwnEntries + round) * kWarp + threadIdx.x % kWarp;
}

// The lanes that have the same value, below 2^kBits. Ballots are faster than __match_any_sync when most values differ.
template <int kBits>
__device__ __forceinline__ unsigned lanes_with_same(int value) {
  unsigned peers = kAllLanes;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    const unsigned set = __ballot_sync(kAllLanes, value >> bit & 1);
    peers &= value >> bit & 1 ? set : ~set;
  }
  return peers;
}

// Returns how many of the entries have this thread's digit. Entry n is entry_of(load(n), n), in two steps so that the
// loads overlap.
template <class Load, class EntryOf>
__device__ __forceinline__ int count_digits(int* counts, int begin, int end, int place, SortedEdge* copy, Load load,
                                            EntryOf entry_of) {
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (int tile = begin; tile < end; tile += kSortTile) {
    decltype(load(0)) loaded[kOwnEntries];
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) loaded[round] = load(min(position_of(tile, round), end - 1));
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) {
      if (position_of(tile, round) >= end) break;
      const SortedEdge entry = entry_of(loaded[round], position_of(tile, round));
      atomicAdd(&counts[digit_of(entry, place)], 1);
      if (copy) copy[position_of(tile, round)] = entry;
    }
  }
  __syncthreads();
  return counts[threadIdx.x];
}

// `next` is where the first entry with this thread's digit goes. A tile is sorted in shared memory, so that the entries
// with one digit are stored together.
__device__ __forceinline__ void scatter(SortMemory& memory, const SortedEdge* from, SortedEdge* to, int begin, int end,
                                        int place, int next) {
  int* const own_starts = memory.starts[threadIdx.x / kWarp];
  const unsigned earlier_lanes = (1u << threadIdx.x % kWarp) - 1;
  SortedEdge entries[kOwnEntries];
  const auto load = [&](int tile) {
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) entries[round] = from[min(position_of(tile, round), end - 1)];
  };
  load(begin);
#pragma unroll 1
  for (int tile = begin; tile < end; tile += kSortTile) {
#pragma unroll
    for (auto& of_warp : memory.starts) of_warp[threadIdx.x] = 0;
    __syncthreads();

    // An entry's rank is the number of earlier entries in its warp that have its digit.
    int ranks[kOwnEntries];
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) {
      const bool exists = position_of(tile, round) < end;
      const int digit = digit_of(entries[round], place);
      const unsigned peers = lanes_with_same<kDigitBits + 1>(exists ? digit : kDigits);
      ranks[round] = own_starts[digit] + __popc(peers & earlier_lanes);
      __syncwarp();
      if (exists && (peers & earlier_lanes) == 0) own_starts[digit] += __popc(peers);
      __syncwarp();
    }
    __syncthreads();
    int count = 0;
#pragma unroll
    for (auto& of_warp : memory.starts) count += of_warp[threadIdx.x];
    int start = block_scan<kDigits>(count).before;
    memory.shifts[threadIdx.x] = next - start;
    next += count;
#pragma unroll
    for (auto& of_warp : memory.starts) {
      const int in_warp = of_warp[threadIdx.x];
      of_warp[threadIdx.x] = start;
      start += in_warp;
    }
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) {
      if (position_of(tile, round) < end)
        memory.tile[own_starts[digit_of(entries[round], place)] + ranks[round]] = entries[round];
    }
    if (tile + kSortTile < end) load(tile + kSortTile);
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kOwnEntries; ++round) {
      const int n = round * kDigits + threadIdx.x;
      if (n < end - tile) to[memory.shifts[digit_of(memory.tile[n], place)] + n] = memory.tile[n];
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kDigits, plan::kSortBlocksPerSm)
    sort_edges(const __grid_constant__ plan::EdgeJob job, const plan::Extent origin, const plan::SortEdges config,
               int block_edges, void* workspace) {
  __shared__ SortMemory memory;
  const int64_t matrix = origin.batches + blockIdx.z;
  const int edges = int(job.chunk.edges), blocks = (edges + block_edges - 1) / block_edges;
  const int block = int(origin.cols) / block_edges + blockIdx.x;
  const int begin = block * block_edges, end = begin + min(block_edges, edges - begin);
  int* const counts = config.counts.in<int>(workspace) + matrix * blocks * kDigits + threadIdx.x;
  const auto entries = [&](int place) {
    return (place % 2 ? config.entries[1] : config.entries[0]).in<SortedEdge>(workspace) + matrix * edges;
  };

  int count = 0;
#pragma unroll 1
  for (int stage = config.first_stage; stage < config.end_stage; ++stage) {
    const int place = stage / 2;
    SortedEdge* const from = entries(place);
    if (stage % 2 == 0) {
      const auto make_entries = [&](auto x_row) {
        return count_digits(memory.shifts, begin, end, place, from, x_row,
                            [&](int64_t row, int n) { return job.chunk.entry(row, n); });
      };
      if (stage > 0) {
        count = count_digits(
            memory.shifts, begin, end, place, nullptr, [&](int n) { return from[n]; },
            [](SortedEdge entry, int) { return entry; });
      } else if (const int64_t* const x_rows = job.chunk.x_rows(job.vjp, matrix)) {
        count = make_entries([&](int n) { return x_rows[n]; });
      } else {
        count = make_entries([&](int n) { return job.chunk.x_row(job.vjp, matrix, n); });
      }
      if (blocks > 1) counts[block * kDigits] = count;
      continue;
    }
    int in_earlier_blocks = 0;
    if (blocks > 1) {
#pragma unroll 16
      for (int other = 0; other < blocks; ++other) {
        if (other == block) in_earlier_blocks = count;
        count += counts[other * kDigits];
      }
    }
    scatter(memory, from, entries(place + 1), begin, end, place, block_scan<kDigits>(count).before + in_earlier_blocks);
  }
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::SortEdges& config) {
  start(sort_edges, job, 0, std::get<plan::EdgeJob>(job.plan.job), job.launch.origin, config, int(job.pass.tile.cols),
        job.workspace);
}

}  // namespace cdist::cuda
