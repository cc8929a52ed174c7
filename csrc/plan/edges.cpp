// Plans the backward of a search: sorts the edges by row, and then sums each row's terms.
//
// The planner knows the total number of edges, but not how many each row has. So the worst-case time of a launch has
// three parts: all sorted edges spread over the device, the slowest single block, and the fixed work per row.
#include <algorithm>
#include <cmath>

#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int kBlockWarps = kFlatThreads / kWarp;
constexpr int kMinRunLength = 32, kMaxEdgeThreads = 4;
// With fewer edges, a row that has them all is done before a launch for the runs would be.
constexpr int kMinEdgesForRuns = 128;
// Above this out-degree the outgoing edges are sorted too, so that several threads can share a row's edges.
constexpr int64_t kMaxUnsortedDegree = 256;
constexpr int64_t kMaxChunkEdges = int64_t{1} << 30;

// The lanes that share a row. Narrow rows leave lanes to share their edges too, whose loads are then coalesced.
struct RowThreads {
  int for_features = 1, for_edges = 1;

  explicit RowThreads(const EdgeVjp& vjp) {
    while (for_features < kWarp && for_features * kSmallFeatures < vjp.features) for_features *= 2;
    const int64_t degree =
        vjp.out_degree() + vjp.summed * vjp.incoming.lists * vjp.incoming.k / max<int64_t>(vjp.rows, 1);
    while (all() < kMaxEdgeThreads && 2 * for_edges * kEdgesInFlight <= degree) for_edges *= 2;
  }

  int all() const { return for_features * for_edges; }
  int rows_in_warp() const { return kWarp / all(); }
};

// A row that has all the edges adds at most two runs edge by edge, and then the precomputed sums of the other runs.
int run_length_for(int64_t edges) {
  int length = kMinRunLength;
  while (int64_t{16} * length * length < edges) length *= 2;
  return length;
}

int64_t runs_in(int64_t edges) { return edges > kMinEdgesForRuns ? edges / run_length_for(edges) : 0; }

// Worst-case times in ns, including the safety factor.
struct EdgeTimes {
  const Device& device;
  const RowThreads threads;
  double arithmetic, memory, waiting;  // per edge of a warp's longest row; `memory` is for one of the warp's rows
  double run_sum;                      // to add the precomputed sum of one run

  EdgeTimes(const EdgeVjp& vjp, const Device& device) : device(device), threads(vjp) {
    constexpr double kIndexInstructions = 160;
    const Rates rates(device, vjp.real), integer_rates(device, Dtype::float32);
    const Work& work = traits_of(vjp).worst;
    const double instructions = work.grad_coefficient + kSmallFeatures * (work.gradient + 6);
    const double row_bytes = threads.for_features * kSmallFeatures * size_of(vjp.real);
    arithmetic = kSafetyFactor * kWarp / threads.for_edges *
                 (kIndexInstructions * integer_rates.instruction_ns + instructions * rates.instruction_ns);
    memory = kSafetyFactor * (4 * kSectorBytes + row_bytes) * rates.memory_ns;
    waiting = kSafetyFactor / threads.for_edges *
              (3 * kMemoryLatencyNs / kEdgesInFlight + (kIndexInstructions + instructions) * rates.alone_ns);
    run_sum = kSafetyFactor * (kMemoryLatencyNs / kEdgesInFlight +
                               kEdgeBlocksPerSm * kWarp * kSmallFeatures * 8 * rates.instruction_ns);
  }

  // The time of all terms spread over the device, assuming that each may be the only active term in its block.
  double spread(double terms) const {
    return terms * (max(arithmetic, memory) + waiting / kEdgeBlocksPerSm) / device.num_sms;
  }

  // A warp processes its rows in `rounds` rounds. `edges` is the number of edges in one matrix.
  double slowest_block(int64_t edges, double terms, int rounds) const {
    const double steps = double(runs_in(edges) ? min<int64_t>(edges, 2 * rounds * run_length_for(edges)) : edges);
    return min(terms, steps * kEdgeBlocksPerSm * kBlockWarps) * arithmetic + steps * waiting +
           2 * double(runs_in(edges)) * run_sum;
  }

  // The cost of a block in which every thread adds `steps` unsorted edges.
  Cost unsorted(double steps) const {
    return {{steps * kBlockWarps * max(arithmetic, threads.rows_in_warp() * memory), 0}, {steps * waiting, 0}};
  }
};

// Each of the two data-dependent parts may take a quarter of the launch time limit.
double quarter_ns(const Limits& limits) { return limits.launch_ms * kNsPerMs / 4; }

bool fits_in_one_wave(const Cost& cost, const Limits& limits) {
  return kEdgeBlocksPerSm * cost.busy.fixed + cost.waiting.fixed <= quarter_ns(limits);
}

// Returns the workspace slot of the sorted entries.
Slot schedule_sort(const EdgeChunk& chunk, bool is_sorted, WorkspaceLayout& workspace, Plan& plan,
                   const Limits& limits) {
  const Device& device = plan.device;
  const int64_t blocks = min(ceil_div(chunk.edges, kSortTile), ceil_div(2 * device.num_sms, chunk.matrices));
  SortEdges config{};
  for (Slot& entries : config.entries) entries = workspace.take(chunk.matrices * chunk.edges * sizeof(SortedEdge));
  config.counts = workspace.take(blocks > 1 ? chunk.matrices * blocks * kDigits * sizeof(int) : 0);

  // Blocks that share a matrix must synchronise after each stage, so each stage is then a separate launch.
  // The first stage makes the entries, which is all that sorted edges need.
  const int places = is_sorted ? 0 : digit_places(chunk), all_stages = max(2 * places, 1);
  const int stages = blocks > 1 ? 1 : all_stages;
  Pass pass;
  pass.size = {chunk.matrices, 1, chunk.edges};
  pass.tile = {1, 1, round_up(ceil_div(chunk.edges, blocks), kSortTile)};
  pass.threads = kDigits;
  pass.blocks_per_sm = resident_blocks(device, kSortSharedBytes, kSortBlocksPerSm);
  pass.workspace = workspace;
  const Rates rates(device, Dtype::float32);
  const double edges = double(min(pass.tile.cols, chunk.edges)), tiles = double(pass.tile.cols / kSortTile);
  const double edge_ns = max((200.0 / stages + 40) * rates.instruction_ns, 1.5 * kSectorBytes * rates.memory_ns);
  pass.worst = with_margin({{stages * (edges + kDigits * (2 + double(blocks) / 8)) * edge_ns, 0},
                            {stages * (6 * tiles + double(blocks) / 8) * kMemoryLatencyNs, 0}});
  for (config.first_stage = 0; config.first_stage < all_stages; config.first_stage += stages) {
    config.end_stage = config.first_stage + stages;
    pass.config = config;
    schedule(pass, plan, limits);
  }
  return config.entries[places % 2];
}

}  // namespace

EdgeCapacity edge_capacity(const EdgeVjp& given, const Device& device, const Limits& limits) {
  const EdgeTimes times(given, device);
  EdgeVjp vjp = given;
  vjp.sorts_outgoing =
      vjp.out_degree() > kMaxUnsortedDegree || !fits_in_one_wave(times.unsorted(double(vjp.out_degree())), limits);

  const int64_t tile = times.threads.for_features * kSmallFeatures, per_matrix = vjp.sorted_edges();
  const auto fits = [&](int64_t edges, int64_t tiles) {
    const int64_t in_matrix = min(edges, per_matrix);
    const double terms = double(edges) * double(tiles);
    // A shorter last chunk may have up to twice as many runs.
    const double run_bytes =
        runs_in(in_matrix) ? 2 * terms / run_length_for(in_matrix) * double(tile * size_of(vjp.real)) : 0;
    const double sort_bytes = double(edges) * (2 * sizeof(SortedEdge) + 1) + 4 * kWorkspaceAlignment;
    return sort_bytes + run_bytes <= double(limits.workspace_bytes) && times.spread(terms) <= quarter_ns(limits) &&
           times.slowest_block(in_matrix, terms, 1) <= quarter_ns(limits);
  };
  const int64_t all_edges = int64_t(std::clamp(double(per_matrix) * double(vjp.matrices), 1.0, double(kMaxChunkEdges)));
  int64_t edges = all_edges;
  for (int64_t pieces = 2; edges > 1 && !fits(edges, 1); pieces += 1 + pieces / 4) edges = ceil_div(all_edges, pieces);
  int64_t tiles = ceil_div(vjp.features, tile);
  while (per_matrix > 0 && tiles > 1 && !fits(edges, tiles)) tiles = ceil_div(tiles, 2);
  return {vjp.sorts_outgoing, edges, tiles * tile};
}

Plan edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Device& device, const Limits& limits) {
  Plan plan(device);
  const int64_t k = max<int64_t>(vjp.incoming.k, 1);
  plan.job = EdgeJob{vjp, chunk, chunk.first_edge / k, chunk.first_edge % k};
  const EdgeTimes times(vjp, device);
  GradientEdges config{};
  config.feature_threads = times.threads.for_features;
  config.edge_threads = times.threads.for_edges;
  const int rows_at_once = times.threads.rows_in_warp();
  const int64_t tile_features = config.feature_threads * kSmallFeatures, runs = runs_in(chunk.edges);
  const double tiles = double(chunk.matrices) * double(ceil_div(chunk.features, tile_features));
  const double terms = tiles * double(chunk.edges);
  config.run_length = runs ? run_length_for(chunk.edges) : int(kMaxChunkEdges);

  WorkspaceLayout workspace;
  const bool is_sorted = vjp.incoming.is_sorted && chunk.rows == vjp.rows;
  if (chunk.edges > 0) config.entries = schedule_sort(chunk, is_sorted, workspace, plan, limits);
  config.run_sums = workspace.take(chunk.matrices * runs * chunk.features * size_of(vjp.real));

  const Rates rates(device, Dtype::float32);
  const auto schedule_sums = [&](int64_t rows, double unsorted_degree) {
    // Give each warp more rows as long as the device stays full, to amortize its index arithmetic.
    int rounds = 1;
    const bool is_mostly_zeros =
        !config.sums_runs && chunk.is_first && chunk.is_last && unsorted_degree == 0 && chunk.edges * 1024 < rows;
    const int max_rounds = (is_mostly_zeros ? 16 : 1) * times.threads.all();
    const auto may_double = [&] {
      const double blocks = tiles * double(rows) / (2 * rounds * rows_at_once * kBlockWarps);
      return rounds < max_rounds && blocks >= 8 * kEdgeBlocksPerSm * device.num_sms &&
             times.slowest_block(chunk.edges, terms, 2 * rounds) <= quarter_ns(limits) &&
             fits_in_one_wave(times.unsorted(2 * rounds * (unsorted_degree + kEdgesInFlight * config.edge_threads)),
                              limits);
    };
    while (may_double()) rounds *= 2;
    config.warp_rows = rounds * rows_at_once;

    Pass pass(config);
    pass.size = {chunk.matrices, rows, chunk.features};
    pass.tile = {1, kBlockWarps * config.warp_rows, tile_features};
    pass.threads = kFlatThreads;
    pass.blocks_per_sm = kEdgeBlocksPerSm;
    pass.element_bytes = size_of(vjp.real);
    pass.workspace = workspace;
    pass.shared_worst_ms = (times.spread(terms) + times.slowest_block(chunk.edges, terms, rounds)) / kNsPerMs;
    // Each row also costs a binary search in the sorted edges and the store of its result.
    const double probes = std::log2(double(chunk.edges) + 1), entries = double(pass.tile.count());
    const double searches = config.warp_rows > kWarp ? 1 + config.warp_rows / kWarp : 1;
    const Cost rest =
        with_margin({{max(kFlatThreads * (300 + 20 * probes * searches + 100 * rounds) * rates.instruction_ns,
                          (6 * entries * pass.element_bytes + double(pass.tile.rows) * kSectorBytes) * rates.memory_ns),
                      0},
                     {(2 + probes * searches + 3 * rounds) * kMemoryLatencyNs, 0}});
    pass.worst = times.unsorted(rounds * unsorted_degree);
    pass.worst.busy.fixed += rest.busy.fixed;
    pass.worst.waiting.fixed += rest.waiting.fixed;
    schedule(pass, plan, {limits.launch_ms / 2, limits.workspace_bytes});
  };
  config.sums_runs = true;
  if (runs > 0) schedule_sums(runs, 0);
  config.sums_runs = false;
  schedule_sums(chunk.rows, chunk.is_first && !vjp.sorts_outgoing ? double(vjp.out_degree()) : 0);
  return plan;
}

}  // namespace cdist::plan
