// Plans the stages of core/forms.h.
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

Plan finish(const Finishing& job, const Device& device, const Limits& limits) {
  const Problem& problem = job.problem;
  Plan plan(device);
  plan.job = job;
  Pass pass(FinishValues{});
  pass.size = {problem.batch.count, problem.rows, problem.cols};
  pass.tile = {1, kFinishedRows, kFlatThreads};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;
  const Rates rates(device, problem.real);
  const double entry_ns = max(80 * rates.instruction_ns, (2 * size_of(problem.real) + 2) * rates.memory_ns);
  const double entries = double(min<int64_t>(problem.rows, kFinishedRows) + problem.batch.rank) * kFlatThreads;
  pass.worst = with_margin({{entries * entry_ns, 0}, {(2 + kFinishedRows / 2) * kMemoryLatencyNs, 0}});
  schedule(pass, plan, limits);
  return plan;
}

}  // namespace cdist::plan
