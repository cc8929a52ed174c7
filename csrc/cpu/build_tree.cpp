// Builds the tree of core/tree.h. The upper levels are split one at a time, and then each task finishes a subtree.
#include <algorithm>
#include <numeric>

#include "cpu/spatial.h"

namespace cdist::cpu {
namespace {

using Step = BuildSchedule::Step;

// A subtree of this level stays in the L2 cache.
constexpr int kSubtreeLevel = 8;
// A leaf is split once more, since a vector may hold only half as many queries.
constexpr int64_t kSmallestHalf = kLeafSlots / 2;

uint64_t median_of(uint64_t a, uint64_t b, uint64_t c) { return max(min(a, b), min(max(a, b), c)); }

// std::nth_element for distinct entries. It is several times faster, since its partition has no branch to mispredict.
void select(uint64_t* begin, uint64_t* middle, uint64_t* end) {
  constexpr int kMaxRounds = 64, kFewEntries = 64;
  for (int round = 0; begin < middle && middle < end; ++round) {
    const int64_t count = end - begin;
    if (count <= 2 || round == kMaxRounds) return std::nth_element(begin, middle, end);
    const auto median_from = [&](int64_t first, int64_t step) {
      return median_of(begin[first], begin[first + step], begin[first + 2 * step]);
    };
    const int64_t ninth = count / 9;
    const uint64_t pivot = count < kFewEntries ? median_from(0, (count - 1) / 2)
                                               : median_of(median_from(0, 3 * ninth), median_from(ninth, 3 * ninth),
                                                           median_from(2 * ninth, 3 * ninth));
    uint64_t* border = begin;
    for (uint64_t* entry = begin; entry < end; ++entry) {
      const uint64_t value = *entry;
      *entry = *border;
      *border = value;
      border += value < pivot;
    }
    (border <= middle ? begin : end) = border;
  }
}

// Source is the type in which the rows are stored.
template <class T, class Source>
class Builder {
 public:
  explicit Builder(const BuildSchedule& schedule)
      : build_(schedule.build), tree_(schedule.build.tree), entries_(schedule.entries) {}

  void start() const { std::iota(entries_, entries_ + tree_.clouds.rows, uint64_t{0}); }

  void split(int64_t middle, int64_t half) const {
    const Range cut = tree_.cut_by(middle, half);
    if (cut.size() == 0) return;
    const SplitAxis<T> axis = widest_axis(cut);
    for (int64_t slot = cut.begin; slot < cut.end; ++slot)
      entries_[slot] = uint64_t{axis.key_of(row_in(slot))} << 32 | uint32_t(entries_[slot]);
    select(entries_ + cut.begin, entries_ + middle, entries_ + cut.end);
  }

  void finish_subtree(Node root) const {
    const Range slots = tree_.slots_of(root);
    for (int64_t half = int64_t{kLeafSlots} << root.level >> 1; half >= kSmallestHalf; half /= 2) {
      for (int64_t middle = slots.begin + half; middle < slots.end; middle += 2 * half) split(middle, half);
    }
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      tree_.rows[slot] = uint32_t(entries_[slot]);
      build_.copy_point<T, Source>(slot);
    }
    fit_boxes(root, 0);
  }

  void fit_boxes(Node root, int lowest_level) const {
    for (int level = lowest_level; tree_.boxes && level <= root.level; ++level) {
      const int depth = root.level - level;
      const int64_t end = min((root.position + 1) << depth, tree_.nodes_at(level));
      for (int64_t position = root.position << depth; position < end; ++position) fit_box<T>(tree_, {level, position});
    }
  }

 private:
  using Row = decltype(stored_row<Source>(Points(), 0));

  Row row_in(int64_t slot) const { return stored_row<Source>(build_.source, uint32_t(entries_[slot])); }

  SplitAxis<T> widest_axis(Range cut) const {
    Row samples[kSplitSamples];
    const int count = int(min<int64_t>(cut.size(), kSplitSamples));
    for (int n = 0; n < count; ++n) samples[n] = row_in(count < kSplitSamples ? cut.begin + n : sample_of(cut, n));
    SplitAxis<T> axis{};
    for (int k = 0; k < tree_.features; ++k) {
      T low = RealTraits<T>::kInfinity, high = -RealTraits<T>::kInfinity;
      for (int n = 0; n < count; ++n) {
        low = min(low, samples[n][k]);
        high = max(high, samples[n][k]);
      }
      axis.keep_wider(k, low, high, samples[count / 2][k]);
    }
    return axis;
  }

  const TreeBuild& build_;
  const Tree& tree_;
  uint64_t* const entries_;
};

template <class T, class Source = T>
void run_step(const BuildSchedule& schedule, Node node) {
  const Builder<T, Source> builder(schedule);
  if (schedule.step == Step::fit_upper_boxes) return builder.fit_boxes(node, kSubtreeLevel + 1);
  if (node.level == schedule.build.tree.root_level()) builder.start();
  if (schedule.step == Step::finish_subtree) return builder.finish_subtree(node);
  const int64_t half = int64_t{kLeafSlots} << (node.level - 1);
  builder.split((2 * node.position + 1) * half, half);
}

}  // namespace

std::vector<BuildSchedule> schedule_build(const TreeBuild& build, uint64_t* entries) {
  const int root = build.tree.root_level();
  std::vector<BuildSchedule> steps;
  const auto add = [&](Step step, int level) {
    steps.push_back({{true, build.tree.nodes_at(level), 0, 0, 0}, build, entries, step, level});
  };
  for (int level = root; level > kSubtreeLevel; --level) add(Step::split, level);
  add(Step::finish_subtree, min(root, kSubtreeLevel));
  if (root > kSubtreeLevel) add(Step::fit_upper_boxes, root);
  return steps;
}

void build_nodes(const BuildSchedule& schedule, Worker& worker, Range tasks) {
  const TreeBuild& build = schedule.build;
  const auto run = build.real == Dtype::float64 ? run_step<double>
                   : build.source.is_half()     ? run_step<float, HalfBits>
                                                : run_step<float>;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.poll(); ++task) run(schedule, {schedule.level, task});
}

}  // namespace cdist::cpu
