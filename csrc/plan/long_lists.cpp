// Plans the launches that merge a chunk of distances into long neighbour lists.
#include <algorithm>
#include <cmath>

#include "plan/schedule.h"
#include "plan/shapes.h"

namespace cdist::plan {

Plan update_lists(const ListUpdate& update, const Device& device, const Limits& limits) {
  constexpr int kCapacity = 2 * kMaxLongListSlots;
  Plan plan(device);
  plan.job = update;
  Pass pass(SelectLong{});
  pass.threads = kFlatThreads;
  pass.blocks_per_sm =
      std::clamp<int>(device.shared_bytes_per_sm / (kCapacity * sizeof(Neighbour<double>) + 2048), 1, 4);

  // In the worst case each step's columns are nearer than all earlier ones, so every step ends in a sort. Shared memory
  // moves the 64 bytes of one compare-exchange in half a cycle.
  const double levels = std::log2(kCapacity), stages = levels * (levels + 1) / 2;
  const Rates rates(device, Dtype::float32);
  const double busy = stages * kCapacity / 2 * max(30 * rates.instruction_ns, 0.5 / device.clock_ghz) +
                      kMaxLongListSlots * 16 * rates.memory_ns;
  const Cost step = with_margin({{busy, 0}, {stages * 100 / device.clock_ghz + 2 * kMemoryLatencyNs, 0}});
  const double step_ns = pass.blocks_per_sm * step.busy.fixed + step.waiting.fixed;
  const int64_t all_steps = max<int64_t>(ceil_div(update.cols, kMaxLongListSlots), 1);
  const double steps = std::floor(std::clamp(limits.launch_ms * kNsPerMs / step_ns - 1, 1.0, double(all_steps)));
  pass.worst = {scaled(step.busy, steps + 1), scaled(step.waiting, steps + 1)};

  // The tiles of one row update the same list, so each needs a separate launch.
  pass.size = {update.batches, update.rows, 1};
  pass.tile = {1, 1, int64_t(steps) * kMaxLongListSlots};
  choose_boxes(pass, device, limits);
  pass.size.cols = max<int64_t>(update.cols, 1);
  pass.chunk.cols = pass.tile.cols;
  schedule(pass, plan, limits);
  return plan;
}

}  // namespace cdist::plan
