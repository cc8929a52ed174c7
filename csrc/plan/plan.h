// The planner turns a job, a device and the limits into a list of launches. It is plain C++, so its tests need no GPU.
#pragma once

#include <functional>
#include <vector>

#include "core/copy.h"
#include "core/edges.h"
#include "core/problem.h"
#include "core/reduction.h"
#include "core/search.h"
#include "core/traversal.h"
#include "plan/arch_table.h"
#include "plan/kernels.h"

namespace cdist::plan {

inline constexpr int64_t kMaxGridX = (int64_t{1} << 31) - 1, kMaxGridYZ = 65535;

// A size or a position in a result. In a gradient, the columns are the features.
struct Extent {
  int64_t batches, rows, cols;

  CDIST_INLINE int64_t count() const { return batches * rows * cols; }
};

// One launch computes a box of the result over some splits of K. It is a kernel argument.
struct Launch {
  Kernel kernel;
  Extent origin, size;
  int64_t first_split, splits;
  int64_t split_length, k_size;
  // Tiled kernels: x runs over column tiles and then splits, y over row tiles, and z over batches.
  // Flat (one-dimensional) kernels: x runs over the box's work items, and y over splits.
  int64_t grid_x, grid_y, grid_z;
  // Only the blocks with first_block <= y * grid_x + x < end_block do any work, so that launches can be wave-aligned. A
  // selection launches only those blocks, along x.
  int64_t first_block, end_block;
  int threads;
  int lanes;                     // flat kernels: the threads that share an item
  int items_down, items_across;  // flat kernels: the items in each matrix of the box
  // A launch that overlaps may start during the previous launch's last wave, and its worst_ms includes that wave.
  bool overlaps, is_overlapped;
  double worst_ms;
  int64_t round;  // see Selection
};

// How a kernel covers its result. Each entry is a reduction over K terms: features in forward, and pairs in backward
// (steps of pairs, for the GEMM).
struct Tiling {
  Extent size{}, tile{};
  int64_t k_size = 0;
  int64_t k_granule = 1;  // split lengths are multiples of this if the time limit allows
  int64_t max_split_length = int64_t{1} << 30;
  int element_bytes = 4;
  int threads = 0, shared_bytes = 0, blocks_per_sm = 1;
  int lanes = 0;       // nonzero for a flat kernel, whose tile is one item that this many threads share
  int row_phases = 1;  // a block takes every n-th row, and shifts its columns to align its stores
};

// The time of one block, in ns, for a given length of K.
struct BlockTime {
  double fixed, per_k;

  double at(int64_t k_size) const { return fixed + per_k * double(k_size); }
};

struct Cost {
  BlockTime busy;     // time that it occupies its SM's arithmetic units or its share of the memory bandwidth
  BlockTime waiting;  // time that it stalls, during which the SM's other blocks can run
};

// The typical cost chooses between kernels. The worst-case cost sizes the launches.
struct Costs {
  Cost typical{}, worst{};
  double shared_worst_ms = 0;  // work that is not in `worst`, as its distribution over the blocks is unknown
  BlockTime reduce_worst{};    // the split-K reduce's time per entry, as a function of the number of splits
};

// How schedule.h has cut a pass into launches. With split-K, the partials of a chunk are at the start of the workspace,
// as [split][batch][row][column] in the computing type.
struct Schedule {
  int64_t split_length = 0, splits = 1;
  Extent chunk{};
  int64_t chunk_splits = 1;
  int64_t max_blocks = 0;
  bool overlaps = false;  // see Launch
  Slot carry;             // float64 running results, if the splits of one chunk take several launches
  WorkspaceLayout workspace;
  // A later kernel adds to a result of a half type. So even one split also writes partials, which are not yet rounded.
  bool keeps_partials = false;

  bool has_partials() const { return splits > 1 || keeps_partials; }
};

// How a search's group bounds relate to the distances that it returns, which always sum the features in order.
enum class BoundSource {
  in_order,   // the smallest of those distances
  reordered,  // one for each pair: its distance summed in another order, or a lower bound from cosine_bounds
  gemm,
};

// In a search, a pass writes the group bounds of one chunk instead of a result, and selection launches then update the
// neighbour lists from them. A group is a range of adjacent columns in one row.
struct Selection {
  int k;  // the slots of each list that one round fills
  int group;
  BoundSource source;
  int64_t budget = 0;       // if nonzero, a row that refines too much or too long flags its tile for the direct pass
  Cost typical{}, worst{};  // as functions of the number of columns
  int64_t splits = 1;       // the warps or blocks that share a row
  int64_t max_cols = 0;     // the most columns per chunk that keep the time limit

  Slot bounds{}, lists{};  // [batch][row][pitch], and with splits [batch][row][split][k]
  int64_t pitch = 0, split_cols = 0, max_blocks = 0;

  // The rest is for the lists of long_lists.h.
  bool is_long = false;
  int64_t rounds = 1;      // a list that the workspace cannot hold is filled k slots at a time, by repeating the pass
  int64_t run_length = 0;  // if nonzero, each split writes a run, and `lists` is two arrays of [batch][row][run_pitch]
  int64_t run_pitch = 0, max_merge_blocks = 0;
  // If nonzero, so many splits first each find their share of k neighbours. The farthest of those limits every split.
  int64_t sampled_splits = 0;

  // The GEMM gives a long list two bounds for each group, each in one half of a row's pitch: that of the nearest
  // column, with its place in the low bits, and that of all the others. So most groups need only one column refined.
  bool has_two_bounds() const { return is_long && source == BoundSource::gemm; }
  bool refines() const { return group > 1 || source != BoundSource::in_order; }
};

// One kernel over one result.
struct Pass : Tiling, Costs, Schedule {
  Config config;
  std::optional<Selection> selection;
  // A GEMM pass sets a flag for each row of tiles that the direct pass after it must compute, and that pass skips all
  // others.
  std::optional<Slot> tile_flags;
  int task = 0;         // an index into Plan::tasks
  bool halves = false;  // whether it turns the squared distances of unit rows into cosine distances

  Pass() = default;
  explicit Pass(const Config& config) : config(config) {}

  Kernel kernel() const {
    return std::visit([](const auto& own) { return own.kKernel; }, config);
  }
  // Null unless the kernel is a GEMM.
  const Gemm* gemm() const {
    return std::visit(
        [](const auto& own) -> const Gemm* {
          if constexpr (std::is_base_of_v<Gemm, std::decay_t<decltype(own)>>) return &own;
          return nullptr;
        },
        config);
  }
  Gemm* gemm() { return const_cast<Gemm*>(static_cast<const Pass*>(this)->gemm()); }
};

struct EdgeJob {
  EdgeVjp vjp;
  EdgeChunk chunk;
  int64_t first_list, first_slot;  // of the chunk's first edge, if the lists are plain
};

// Passes run in order and share the workspace.
struct Plan {
  Device device;
  std::vector<Vjp> tasks;  // for the kernels over all pairs. In forward, a task has only its problem.
  std::variant<std::monostate, Search, EdgeJob, Copies, RowSums, PairMap, Accumulation, LatticeSetup, Wrapping,
               PairVectors, TreeBuild, Traversal, PairList, Normalization, Finishing>
      job;
  std::vector<Pass> passes;
  int64_t workspace_bytes = 0;

  explicit Plan(const Device& device) : device(device) {}
};

Plan copy(const Copies& copies, const Device& device, const Limits& limits);
Plan forward(const Problem& problem, const Device& device, const Limits& limits);
// None if the problem lacks distances that the kernels would read.
std::optional<Plan> backward(const Problem& problem, Gradient of_x, Gradient of_y, const Device& device,
                             const Limits& limits);
Plan normalize(const Normalization& job, const Device& device, const Limits& limits);
Plan finish(const Finishing& job, const Device& device, const Limits& limits);
bool fuses_normalizing(const Search& search, const Device& device, const Limits& limits);
Plan search(const Search& search, const Device& device, const Limits& limits);
EdgeCapacity edge_capacity(const EdgeVjp& vjp, const Device& device, const Limits& limits);
Plan edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Device& device, const Limits& limits);

// Visits a pass's launches in order, including packing, reduce and selection. Stops if visit returns false.
void for_each_launch(const Pass& pass, const Device& device, const std::function<bool(const Launch&)>& visit);

int64_t count_launches(const Pass& pass, const Device& device);

}  // namespace cdist::plan
