// Plans the stages of core/forms.h.
#include "plan/forward.h"
#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {

Plan normalize(const Normalization& job, const Device& device, const Limits& limits) {
  constexpr int64_t kLongRow = 4096;
  constexpr double kPasses = 5, kLoadsInFlight = 4;
  Plan plan(device);
  plan.job = job;
  Pass pass(NormalizeRows{});
  pass.size = {1, job.rows, 1};
  pass.tile = {1, 1, 1};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;
  // The lanes set the order of the sums, so they may depend on nothing but the width and the computing type. In float32
  // a lane takes a vector at least, and four once its row has enough lanes to fill a cache line.
  pass.lanes = job.features > kLongRow ? kFlatThreads : 1;
  const auto lane_features = [&] { return job.real == Dtype::float64 ? 2 : pass.lanes < 8 ? 4 : 16; };
  while (pass.lanes < kWarp && 2 * pass.lanes * lane_features() <= job.features) pass.lanes *= 2;

  const Rates rates(device, Dtype::float64);
  const double steps = kPasses * double(ceil_div(job.features, pass.lanes));
  const double step_ns = max(8 * rates.instruction_ns, 2 * size_of(job.real) * rates.memory_ns);
  pass.worst = with_margin({{kFlatThreads * (steps * step_ns + 200 * rates.instruction_ns), 0},
                            {(kPasses + steps / kLoadsInFlight) * kMemoryLatencyNs, 0}});
  schedule(pass, plan, limits);
  return plan;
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
