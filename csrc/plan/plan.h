// Problem + device + limits -> every launch of every kernel. Plain C++, so it is tested without a GPU.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/problem.h"

namespace cdist::plan {

struct Device {
  int capability;           // 90 for sm_90
  int compiled_capability;  // of the kernels that it runs, which may be older
  int num_sms;
  int threads_per_sm;
  int shared_bytes_per_sm;
  int float64_slowdown;
  double clock_ghz;
  double bytes_per_ns;
};

inline constexpr int64_t kMaxGridX = (int64_t{1} << 31) - 1, kMaxGridYZ = 65535;

enum class Kernel {
  distance_tiles,
  distance_skinny,
  reduce_distances,
  gradient_tiles,
  gradient_small,
  gradient_low_dim,
  reduce_sums,
  find_centres,
  pack_x,
  pack_y,
  transpose_y,
  distance_gemm,
  gradient_gemm,
  group_min_tiles,
  group_min_gemm,
  select_nearest,
  merge_lists,
  gradient_edges,
};

const char* name_of(Kernel kernel);

// A size or a position in a result. In a gradient, the columns are the features.
struct Extent {
  int64_t batches, rows, cols;

  CDIST_INLINE int64_t count() const { return batches * rows * cols; }
};

// One launch computes a box of the result over some slices of the depth. It is a kernel argument.
struct Launch {
  Kernel kernel;
  Extent origin, size;
  int64_t first_split, splits;
  int64_t split_length, k_size;
  // Tiled kernels: x runs over column tiles and then slices, y over row tiles, z over batches.
  // Flat kernels: x runs over the box's items, y over slices.
  int64_t grid_x, grid_y, grid_z;
  // Only the blocks with first_block <= y * grid_x + x < end_block work, so that launches end on whole waves. In a
  // selection, x runs over just those blocks.
  int64_t first_block, end_block;
  int threads;
  int lanes;                     // flat kernels: the threads that share an item
  int items_down, items_across;  // flat kernels: in each matrix of the box
  // A launch that overlaps may start during the last wave of the one before it, which its worst time includes.
  bool overlaps, is_overlapped;
  double worst_ms;
};

// The time of one block, in ns, for a given share of the depth.
struct BlockTime {
  double fixed, per_k;

  double at(int64_t k_size) const { return fixed + per_k * double(k_size); }
};

struct Cost {
  BlockTime busy;     // for which it occupies its multiprocessor's arithmetic, or its share of the memory bus
  BlockTime waiting;  // for which it stalls, while the other resident blocks can run
};

// Where partial results lie in the workspace: [slice][batch][row][column] over a box, in the computing type.
struct Partials {
  int64_t offset = 0;
  bool is_result = false;     // a single part needs no adding up, and goes straight to the result
  int64_t carry_offset = -1;  // float64 results so far, when one box takes several launches
};

// Workspace offsets of one side of a matrix product, which has room for `slots` rows in each batch of a chunk.
struct OperandPlace {
  int64_t stats = 0, packed_tiles = -1, slots = 0;
};

struct GemmPlan {
  int64_t features = 0;  // zero in a pass of any other kernel
  double guard = 0;
  // A search: relative errors of a stored row, and of a squared distance beside |a|^2 + |b|^2.
  double row_error = 0, square_error = 0;
  int stages = 0, window_stages = 0;
  int64_t centres = 0;
  OperandPlace x, y;
};

// In a search a pass writes no result, but the keys of one chunk, from which selecting launches update the lists of
// neighbours. A key stands for a group of adjacent columns in one row. With one column a group, it is the distance.
struct Selection {
  int k = 0;  // zero in a pass of any other job
  int group = 1;
  int64_t budget = 0;       // nonzero if a row with many groups to rescan flags its tile for the direct pass
  Cost typical{}, worst{};  // by number of columns
  int64_t splits = 1;       // warps that share a row
  int64_t max_cols = 0;     // of a chunk, for the sake of the time limit

  int64_t bounds = 0, lists = 0;  // workspace offsets: [batch][row][pitch], and with slices [batch][row][slice][k]
  int64_t pitch = 0, split_cols = 0, max_blocks = 0;
};

// One kernel over one result. Each entry is a reduction over `depth` terms: features in forward, pairs in backward
// (steps of pairs, for the matrix product).
struct Pass {
  Kernel kernel;
  Extent size, tile;
  int64_t k_size = 0;
  int64_t k_granule = 1;  // slices are multiples of this where time allows

  int64_t max_split_length = int64_t{1} << 30;

  int threads = 0;
  int shared_bytes = 0;
  int blocks_per_sm = 1;  // blocks on a multiprocessor at once
  int variant = 0;        // an index into the kernel's table in shapes.h
  int lanes = 0;          // nonzero for a flat kernel, whose "tile" is one item
  int row_phases = 1;     // distance_tiles: a block takes every so-manyth row, and shifts its columns to align stores

  Cost typical{}, worst{};
  double set_aside_ms = 0;   // the worst time of work that all blocks of a launch share, and `worst` leaves out
  BlockTime reduce_worst{};  // one entry's share of a combining block, by number of parts
  int element_bytes = 4;

  // Filled in by schedule().
  int64_t split_length = 0, splits = 1;
  Extent chunk{};
  int64_t chunk_splits = 1;
  int64_t max_blocks = 0;
  bool overlaps = false;  // see Launch
  Partials partials;
  int64_t workspace_bytes = 0;

  GemmPlan gemm;
  Selection selection;
  // Forward: a byte for each tile of the product, which says that the direct pass after it must redo that tile. A
  // search has one for each row of tiles.
  int64_t flags_offset = -1;

  bool adds = false;        // gradient_edges: to what the result holds
  int task = 0;             // an index into Plan::tasks
  Partials other_partials;  // gradient_low_dim: those of the second gradient
};

// Passes run in order and share the workspace. In forward, a task has only its problem.
struct Plan {
  Device device;
  std::vector<Vjp> tasks;
  std::vector<Pass> passes;
  int64_t workspace_bytes = 0;
  std::optional<Search> search{};
};

Plan forward(const Problem& problem, const Device& device, const Limits& limits);
Plan backward(const Problem& problem, Gradient of_x, Gradient of_y, const Device& device, const Limits& limits);
Plan search(const Search& search, const Device& device, const Limits& limits);
// With adds_to_x, the gradient of x is added to what its array holds.
Plan search_backward(const Search& search, Gradient of_x, Gradient of_y, bool adds_to_x, const Device& device,
                     const Limits& limits);

// The launches of a pass in order, with those that prepare, combine and select. Stops early if visit returns false.
void for_each_launch(const Pass& pass, const Device& device, const std::function<bool(const Launch&)>& visit);

int64_t count_launches(const Pass& pass);

}  // namespace cdist::plan
