// Walks a tree with a group of adjacent queries, one in each lane. core/walk.h has the order and the rules of the walk.
#pragma once

#include "core/collector.h"
#include "core/walk.h"
#include "cpu/half_rows.h"
#include "cpu/pair_distances.h"
#include "cpu/spatial.h"
#include "cpu/vector_lists.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The most points of a leaf that are summed together.
inline constexpr int kMaxTileSlots = 8;

template <class T>
struct GroupScratch {
  VectorLists<T> lists;
  Vector<T> queries[kMaxKeptFeatures], sums[kLeafSlots];
  T widened[kMaxTileSlots * kMaxPanelK];
};
static_assert(max(sizeof(GroupScratch<float>), sizeof(GroupScratch<double>)) <= kGroupScratchBytes);

// The queries in some adjacent slots of one cloud.
template <class Metric>
class QueryGroup {
  using T = typename Metric::Real;
  using V = Vector<T>;
  using Keys = Bits<V>;
  using Neighbours = NeighbourLanes<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  CDIST_INLINE QueryGroup(const Metric& metric, const Traversal& job, Worker& worker, Range slots, int64_t cloud)
      : metric_(metric),
        job_(job),
        worker_(worker),
        scratch_(worker.scratch<GroupScratch<T>>()),
        queries_(job.x.points, 0, slots, {0, job.x.features}),
        cloud_(cloud),
        count_(int(slots.size())),
        rows_fit_lanes_(job.y.clouds.rows <= kMaxTreeRows),
        has_vector_lists_(job.collects == Collect::lists && job.k <= kMaxVectorList && rows_fit_lanes_),
        is_uncapped_(job.collects != Collect::lists && job.k == 0 && rows_fit_lanes_),
        active_(first_lanes<V>(count_)) {
    for (int lane = 0; lane < count_; ++lane) {
      rows_[lane] = job.x.row_at(slots.begin + lane);
      excluded_[lane] = SortKey<T>(min(job.excluded(rows_[lane], cloud), kMaxTreeRows));
      if (job.x_labels.data) labels_[lane] = job.x_label(rows_[lane], cloud);
      if (job.y.is_sorted()) lowest_keys_[lane] = lowest_key_from(queries_[lane], queries_.features);
      if (has_vector_lists_) continue;
      collectors_[lane] = Collector<T>::start(job, rows_[lane], heap_of(lane));
      if (job.collects == Collect::keys) is_uncapped_ &= job.pairs.end_of(rows_[lane]) <= job.pairs.capacity;
    }
    if (has_vector_lists_) scratch_.lists.clear(int(job.k));
  }

  CDIST_INLINE void search() {
    if (job_.pairs.lattices) return search_images(job_.pairs.lattices[cloud_]);
    for (int lane = 0; job_.metric.form == Form::cosine && lane < count_; ++lane)
      zero_rows_[lane] = -is_zero_row(queries_[lane]);
    if (queries_.features <= kMaxKeptFeatures) pack_panel(queries_, panel());
    walk();
  }

  CDIST_INLINE void store() {
    const int64_t first_index = job_.y.clouds.first_index(cloud_);
    for (int lane = 0; lane < count_; ++lane) {
      if (has_vector_lists_) {
        scratch_.lists.store(lane, int(job_.k), first_index, job_.list_of<T>(rows_[lane]));
      } else if (job_.collects == Collect::lists) {
        for (int64_t slot = job_.k; slot-- > 0 && !(slot % 1024 == 1023 && worker_.poll());)
          collectors_[lane].store_slot(job_, rows_[lane], first_index, slot);
      } else if (job_.collects == Collect::counts) {
        collectors_[lane].store_count(job_, rows_[lane]);
      }
    }
  }

  struct Probe {
    V gaps;  // the largest along any axis, or inf for a query that does not need the node
    bool is_needed;
  };

  CDIST_INLINE Probe probe(Node node) const {
    const int64_t features = queries_.features;
    const T* const box = job_.y.box_of<T>(node);
    V sums{}, gaps{};
    for (int64_t k = 0; k < features; ++k) {
      const V query = scratch_.queries[k], nearest = min(max(query, splat(box[k])), splat(box[features + k]));
      sums = metric_.accumulate(sums, query, nearest);
      gaps = max(gaps, absolute(query - nearest));
    }
    Mask<V> needs = active_ & ~(sums > sum_bounds_) & ~(gaps > gap_bounds_);
    if (job_.k > 0) {
      const NodeTies ties = job_.y.ties[job_.y.number_of(node)];
      Keys lowest = lowest_keys_;
      // A sum between wrapped points is only an estimate.
      if (ties.is_point() && !job_.pairs.lattices) {
        lowest = (is_out_of_range(metric_, sums) | (sums != sums)) ? lowest : sort_keys_of(metric_.finalize(sums));
      }
      needs &= Neighbours{lowest, Keys{} + ties.lowest_row()}.before(limits_);
    }
    return {needs ? gaps : splat(RealTraits<T>::kInfinity), any(needs)};
  }

  CDIST_INLINE int vote(const Probe& first, const Probe& second) const {
    return count_set_bits(lane_flags(first.gaps < second.gaps)) - count_set_bits(lane_flags(second.gaps < first.gaps));
  }

 private:
  CDIST_INLINE T* panel() const { return reinterpret_cast<T*>(scratch_.queries); }

  CDIST_INLINE T* widened_row() const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(&scratch_) + kGroupScratchBytes);
  }

  CDIST_INLINE NeighbourHeap<T> heap_of(int lane) const {
    if (job_.collects == Collect::lists) return job_.list_of<T>(rows_[lane]);
    const int64_t slots = job_.heap_slots();
    int64_t* const indices =
        reinterpret_cast<int64_t*>(widened_row() + widened_pitch(job_.y.points, job_.y.features)) + 2 * lane * slots;
    return {reinterpret_cast<T*>(indices + slots), indices, slots};
  }

  CDIST_INLINE void search_images(const Lattice& lattice) {
    Vector3 points[kWidth];
    Images own[kWidth], all;
    for (int lane = 0; lane < count_; ++lane) {
      points[lane] = PairList::point_of<T>(job_.pairs.x, rows_[lane], queries_.features);
      own[lane] = lattice.images_of(points[lane]);
      all.include(own[lane]);
    }
    for (int number = 0; number < all.count() && !worker_.is_interrupted(); ++number) {
      image_ = {&lattice, all.at(number), lattice.code_of(all.at(number)), 0};
      for (int lane = 0; lane < count_; ++lane) {
        const Vector3 moved = lattice.moved(points[lane], image_.image);
        moved.store(panel() + lane, queries_.features, kWidth);
        slacks_[lane] = lattice.slack<T>(moved, image_.image, job_.pairs.radius);
        active_[lane] = own[lane].holds(image_.image) ? -1 : 0;
      }
      walk();
    }
  }

  CDIST_INLINE void walk() {
    read_limits(~uint32_t{0} >> (32 - count_));
    Walk walk = Walk::over(job_.y, job_.y.clouds.real_rows(cloud_));
    if (job_.heap_slots() > 0) walk.move_to_nearest_inner_node(job_.y, *this);
    while (!walk.is_done) {
      const Range leaf = walk.step(job_.y, *this);
      if (leaf.size() > 0) visit(leaf);
      if (worker_.is_interrupted()) break;
    }
    for (int lane = 0; is_uncapped_ && lane < count_; ++lane) collectors_[lane].count += counts_[lane];
    counts_ = Mask<V>{};
  }

  // Updates the limits of these lanes, and the bounds that follow from them.
  CDIST_INLINE void read_limits(uint32_t lanes) {
    if (has_vector_lists_) limits_ = scratch_.lists.slots[job_.k - 1];
    for (; lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      if (!has_vector_lists_) {
        // With cells, an index also holds an image, and the limit's own column may have a lower one.
        const Neighbour<T> limit = collectors_[lane].limit;
        limits_.set(lane, {limit.key, job_.pairs.lattices ? (limit.index >> kImageBits) + 1 : limit.index});
      }
      sum_bounds_[lane] = metric_.scalar.sum_bound(from_bits(limits_.keys[lane]) + slacks_[lane]);
    }
    gap_bounds_ =
        metric_.scalar.bounds_differences() ? (V(limits_.keys) + slacks_) * T(kGapMargin) : splat(RealTraits<T>::kNan);
  }

  // Stores the sums of the leaf's points, and returns a bit for each that some query may want.
  CDIST_INLINE uint32_t sum_leaf(Range leaf) const {
    constexpr int kTile = Metric::kTileRows >= kMaxTileSlots ? kMaxTileSlots : Metric::kTileRows >= 4 ? 4 : 2;
    const int64_t features = queries_.features;
    const bool is_half = sizeof(T) == 4 && job_.y.points.is_half();
    uint32_t candidates = 0;
    for (int first = 0; first < leaf.size(); first += kTile) {
      const T* points[kTile] = {};
      if (!is_half) {
        CDIST_UNROLL
        for (int n = 0; n < kTile; ++n) points[n] = job_.y.point_at<T>(min(leaf.begin + first + n, leaf.end - 1));
      }
      V sums[kTile];
      sum_in_runs<Metric>(sums, features, [&](V(&runs)[kTile], Range run) CDIST_INLINE_LAMBDA {
        const bool is_kept = features <= kMaxKeptFeatures;
        if (!is_kept && worker_.is_interrupted()) return;
        if (!is_kept) pack_panel(queries_.sliced(run), panel());
        const V* query = scratch_.queries + (is_kept ? run.begin : 0);
        if (is_half) {
          // The run of each row is widened into the scratch, and read from there instead.
          const Range slots{leaf.begin + first, min(leaf.begin + first + kTile, leaf.end)};
          const Rows<T> rows =
              read_rows(job_.y.points, 0, slots, run, job_.y.points.scaling_of(slots.begin), scratch_.widened);
          CDIST_UNROLL
          for (int n = 0; n < kTile; ++n) points[n] = rows[min<int64_t>(n, rows.count - 1)];
          run = {0, run.size()};
        }
        for (int64_t k = run.begin; k < run.end; ++k, ++query) {
          CDIST_UNROLL
          for (int n = 0; n < kTile; ++n) runs[n] = metric_.accumulate(runs[n], *query, splat(points[n][k]));
        }
      });
      CDIST_UNROLL
      for (int n = 0; n < kTile; ++n) {
        scratch_.sums[first + n] = sums[n];
        candidates |= uint32_t{any(active_ & ~(sums[n] > sum_bounds_))} << (first + n);
      }
    }
    return candidates & ((1u << leaf.size()) - 1);
  }

  CDIST_INLINE void visit(Range leaf) {
    uint32_t changed = 0;
    for (uint32_t candidates = sum_leaf(leaf); candidates; candidates &= candidates - 1) {
      const int64_t slot = leaf.begin + lowest_set_bit(candidates), col = job_.y.row_at(slot);
      const V sums = scratch_.sums[slot - leaf.begin];
      const Mask<V> wanted = active_ & ~(sums > sum_bounds_);
      changed |= job_.pairs.lattices ? offer_images(col, sums, wanted) : offer(slot, col, sums, wanted);
    }
    if (changed && job_.heap_slots() > 0) read_limits(changed);
  }

  CDIST_INLINE void accept(Mask<V> accepted, int64_t key) {
    if (job_.collects == Collect::counts) {
      counts_ -= accepted;
      return;
    }
    int64_t* const keys = job_.pairs.keys();
    for (uint32_t lanes = lane_flags(accepted); lanes; lanes &= lanes - 1) {
      Collector<T>& collector = collectors_[lowest_set_bit(lanes)];
      if (collector.count < collector.end) keys[collector.count++] = key;
    }
  }

  // This and the next return the lanes whose limits may have changed.
  CDIST_INLINE uint32_t offer(int64_t slot, int64_t col, V sums, Mask<V> wanted) {
    const Keys cols = Keys{} + SortKey<T>(col);
    if (rows_fit_lanes_) wanted &= cols != excluded_;
    if (job_.x_labels.data) {
      const int64_t label = job_.y_label(col, cloud_);
      for (int lane = 0; lane < count_; ++lane) wanted[lane] = labels_[lane] == label ? 0 : wanted[lane];
    }
    V distances = finalize_pairs(
        metric_, sums, wanted, queries_.features, [&](int lane) CDIST_INLINE_LAMBDA { return queries_[lane]; },
        [&](int) CDIST_INLINE_LAMBDA {
          return read_row(job_.y.points, 0, slot, job_.y.clouds.rows, {0, queries_.features},
                          job_.y.points.scaling_of(slot), widened_row());
        });
    if (job_.metric.form == Form::cosine) {
      const Mask<V> has_zero_row = is_zero_row<T>(job_.y.points, slot) ? ~Mask<V>{} : zero_rows_;
      distances = (has_zero_row & (distances == distances)) ? splat(T(2)) : distances;
    }
    const Neighbours candidates{sort_keys_of(distances), cols};
    if (has_vector_lists_) return scratch_.lists.offer(candidates, wanted, int(job_.k));
    if (is_uncapped_) {
      accept(wanted & (distances <= T(job_.pairs.radius)), col);
      return 0;
    }
    const uint32_t offered = lane_flags(wanted & (candidates.keys <= limits_.keys));
    for (uint32_t lanes = offered; lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      if (rows_fit_lanes_ || col != job_.excluded(rows_[lane], cloud_))
        collectors_[lane].offer(job_, {candidates.keys[lane], col});
    }
    return offered;
  }

  CDIST_INLINE uint32_t offer_images(int64_t col, V sums, Mask<V> wanted) {
    // An estimate from a sum that is out of range is useless, and NaN sends its pair to the exact test.
    const V estimates = is_out_of_range(metric_, sums) ? splat(RealTraits<T>::kNan) : metric_.finalize(sums);
    wanted &= sums == sums;
    if (is_uncapped_) {
      const Mask<V> is_clear =
          wanted & (estimates + slacks_ <= T(job_.pairs.radius)) & (Keys{} + SortKey<T>(col) != excluded_);
      accept(is_clear, col << kImageBits | image_.code);
      wanted &= ~is_clear;
    }
    const uint32_t offered = lane_flags(wanted);
    for (uint32_t lanes = offered; lanes; lanes &= lanes - 1) {
      const int lane = lowest_set_bit(lanes);
      image_.slack = slacks_[lane];
      collectors_[lane].offer_image(job_, rows_[lane], col, image_, estimates[lane]);
    }
    return offered;
  }

  const Metric metric_;
  const Traversal& job_;
  Worker& worker_;
  GroupScratch<T>& scratch_;
  const Rows<T> queries_;
  const int64_t cloud_;
  const int count_;
  const bool rows_fit_lanes_, has_vector_lists_;
  bool is_uncapped_;  // whether every pair within the radius counts, and is stored if keys are
  Mask<V> active_, counts_{}, zero_rows_{};
  Keys excluded_{}, lowest_keys_{};
  Neighbours limits_{};
  V sum_bounds_{}, gap_bounds_{}, slacks_{};
  QueryImage<T> image_{};
  int64_t rows_[kWidth], labels_[kWidth];
  Collector<T> collectors_[kWidth];
};

template <class Metric>
CDIST_NOINLINE void traverse(const Metric metric, const RowSchedule<Traversal>& schedule, Worker& worker, Range tasks) {
  const Traversal& job = schedule.job;
  const Clouds& clouds = job.x.clouds;
  const int64_t end = schedule.rows.at(tasks.end - 1).end;
  for (int64_t slot = schedule.rows.at(tasks.begin).begin; slot < end && !worker.is_interrupted();) {
    const int64_t cloud = clouds.of_row(slot), real_end = clouds.real_rows(cloud).end;
    const bool is_real = slot < real_end;
    const int64_t group_end = round_up(slot + 1, kLanes<typename Metric::Real>);
    const Range slots{slot, min(group_end, is_real ? real_end : (cloud + 1) * clouds.pitch)};
    QueryGroup<Metric> group(metric, job, worker, slots, cloud);
    if (is_real) group.search();
    group.store();
    slot = slots.end;
  }
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
