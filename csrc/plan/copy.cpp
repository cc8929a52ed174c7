// Plans an elementwise copy.
#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {

Plan copy(const Copies& copies, const Device& device, const Limits& limits) {
  Plan plan(device);
  plan.job = copies;
  Pass pass(CopyElements{});
  pass.size = {1, 1, 0};
  int rank = 1;
  for (int n = 0; n < copies.count; ++n) {
    pass.size.cols += count_tiles(copies.at[n]) * kCopyTile;
    rank = max(rank, copies.at[n].rank);
  }
  pass.tile = {1, 1, kCopyTile};
  pass.threads = kFlatThreads;
  pass.blocks_per_sm = 4;

  // In the worst case each element is in a different sector, and each dimension costs a 64-bit division.
  const Rates rates(device, Dtype::float32);
  const double element_ns = max((30 + 100 * rank) * rates.instruction_ns, 2 * kSectorBytes * rates.memory_ns);
  pass.worst = with_margin({{kCopyTile * element_ns, 0}, {2 * kCopyTile / kFlatThreads * kMemoryLatencyNs, 0}});
  schedule(pass, plan, limits);
  return plan;
}

}  // namespace cdist::plan
