// Plans the stages of core/forms.h.
#include <cmath>

#include "plan/forward.h"
#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {
namespace {

constexpr int64_t kLongRow = 4096;

// An item is a row, which its lanes read `passes` times in the worst case.
Pass pass_over_rows(const Config& config, int64_t features, Dtype real, double passes, const Device& device) {
  constexpr double kLoadsInFlight = 4;
  Pass pass(config);
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;
  // The lanes set the order of the sums, so they may depend on nothing but the width and the computing type. In float32
  // a lane takes a vector at least, and four once its row has enough lanes to fill a cache line.
  pass.lanes = features > kLongRow ? kFlatThreads : 1;
  const auto lane_features = [&] { return real == Dtype::float64 ? 2 : pass.lanes < 8 ? 4 : 16; };
  while (pass.lanes < kWarp && 2 * pass.lanes * lane_features() <= features) pass.lanes *= 2;

  const Rates rates(device, Dtype::float64);
  const double steps = passes * double(ceil_div(features, pass.lanes));
  const double step_ns = max(8 * rates.instruction_ns, 2 * size_of(real) * rates.memory_ns);
  pass.worst = with_margin({{kFlatThreads * (steps * step_ns + 200 * rates.instruction_ns), 0},
                            {(passes + steps / kLoadsInFlight) * kMemoryLatencyNs, 0}});
  return pass;
}

}  // namespace

Plan normalize(const Normalization& job, const Device& device, const Limits& limits) {
  Plan plan(device);
  plan.job = job;
  Pass pass = pass_over_rows(NormalizeRows{}, job.features, job.real, 5, device);
  pass.size = {1, job.rows, 1};
  pass.tile = {1, 1, 1};
  schedule(pass, plan, limits);
  return plan;
}

Candidate cosine_bounds(const Problem& problem, const Device& device, const Limits& limits) {
  // The kernel gives a row a warp at most.
  if (problem.features > kLongRow) return {{}, INFINITY};
  Pass pass = pass_over_rows(CosineBounds{}, problem.features, problem.real, double(2 + problem.rows), device);
  pass.size = {1, problem.rows, problem.cols};
  pass.tile = {1, problem.rows, 1};

  // Each further query reads the row again, which is faster if the L1 cache holds the rows of all resident blocks.
  const Rates rates(device, problem.real);
  const double queries = double(problem.rows), lane_features = double(ceil_div(problem.features, pass.lanes));
  const double for_scaling = 300 + 9 * lane_features, per_query = (problem.y.is_half() ? 150 : 80) + 5 * lane_features;
  const double block_bytes = double(kFlatThreads / pass.lanes * problem.features * size_of(problem.y.dtype));
  const double reads = 1 + (queries - 1) * (pass.blocks_per_sm * block_bytes > device.shared_bytes_per_sm ? 1 : 0.25);
  const double arithmetic_ns = kFlatThreads * (for_scaling + queries * per_query) * rates.instruction_ns;
  pass.typical = {{max(arithmetic_ns, reads * block_bytes * rates.memory_ns), 0},
                  {(1 + queries) * kMemoryLatencyNs, 0}};
  return with_best_splits(pass, device, limits, false);
}

void schedule_finishing(const Finishing& job, bool only_zero_rows, Plan& plan, const Limits& limits) {
  const Problem& problem = job.problem;
  const Device& device = plan.device;
  plan.job = job;
  Pass pass(FinishValues{{}, only_zero_rows});
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;
  const Rates rates(device, problem.real);
  const double entry_ns = max(80 * rates.instruction_ns, (2 * size_of(problem.real) + 2) * rates.memory_ns);
  // Zero rows are rare, so a block then checks many rows, and most likely ends.
  for (int64_t tile_rows = (only_zero_rows ? 32 : 1) * kFinishedRows; tile_rows >= kFinishedRows; tile_rows /= 2) {
    pass.tile = {1, tile_rows, kFlatThreads};
    const int64_t rows = min(problem.rows, tile_rows);
    pass.worst = with_margin({{double(rows + problem.batch.rank) * kFlatThreads * entry_ns, 0},
                              {double(2 + round_up(rows, kFinishedRows) / 2) * kMemoryLatencyNs, 0}});
    if (worst_ms(pass.worst, pass.blocks_per_sm, device.num_sms * pass.blocks_per_sm, 0, device) <= limits.launch_ms)
      break;
  }
  schedule(pass, plan, limits);
}

Plan finish(const Finishing& job, const Device& device, const Limits& limits) {
  Plan plan(device);
  schedule_finishing(job, false, plan, limits);
  return plan;
}

}  // namespace cdist::plan
