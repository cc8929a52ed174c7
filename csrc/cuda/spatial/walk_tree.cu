// Walks a tree with 32 adjacent queries in each warp, one per lane. core/walk.h has the order and the rules of the
// walk.
//
// Warps take groups of queries from a counter until none is left. With few queries, each group is taken once for each
// split of the columns. A warp whose launch runs out of time saves its state to the workspace, and goes on from there
// in the next launch.
#include "cuda/arch/deadline.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/spatial/leaf_sums.cuh"
#include "cuda/spatial/pair_distance.cuh"
#include "cuda/spatial/shared_heap.cuh"

namespace cdist::cuda {
namespace {

using plan::kWalkWarps;
using plan::WalkProgress;

struct WalkArrays {
  unsigned long long* next_group;
  WalkProgress* progress;  // [warp]
  void* collectors;        // [warp][lane]
  int64_t* heaps;          // [warp][indices, keys][slot][lane]
  int shared_slots;        // of the heaps, if they are in shared memory, or else 0
};

__device__ __forceinline__ int64_t warp_number() { return int64_t{blockIdx.x} * kWalkWarps + threadIdx.x / kWarp; }

// The whole warp must call each member.
template <class Metric, bool kIsPeriodic, class Y>
class QueryWarp {
  using T = typename Metric::Real;

 public:
  __device__ __forceinline__ QueryWarp(const Metric& metric, const Traversal& job, const WalkArrays& arrays,
                                       char* shared, int64_t first_slot)
      : metric_(metric),
        job_(job),
        arrays_(arrays),
        exists_(first_slot + lane() < job.x.clouds.rows),
        slot_(exists_ ? first_slot + lane() : first_slot),
        row_(job.x.row_at(slot_)),
        shared_heap_(shared),
        sums_(metric, job.y, shared + plan::shared_heap_bytes(shared_slots(), sizeof(T))) {}

  // Returns the lanes that have a query.
  __device__ __forceinline__ uint32_t start(int split) {
    const NeighbourHeap<T> heap = shared_slots() > 0                ? NeighbourHeap<T>{}
                                  : job_.collects == Collect::lists ? job_.list_of<T>(row_)
                                                                    : saved_heap();
    if (exists_) collector_ = Collector<T>::start(job_, row_ * job_.pairs.splits + split, heap);
    fill_shared_heap([&](int) { return collector_.limit; });
    return __ballot_sync(kAllLanes, exists_ && contains(job_.x.clouds.real_rows(own_cloud()), slot_));
  }

  __device__ __forceinline__ void suspend() const {
    saved_collector() = collector_;
    for (int slot = 0; slot < shared_slots(); ++slot) saved_heap().put(slot, shared_heap_.at(slot + 1));
  }

  __device__ __forceinline__ void resume() {
    collector_ = saved_collector();
    fill_shared_heap([&](int slot) { return saved_heap().at(slot); });
  }

  // Takes the lanes' clouds in turn, and each of their images. Returns false if the time ran out.
  __device__ __forceinline__ bool search(WalkProgress& progress, Deadline deadline) {
    for (; progress.waiting; progress.image = 0) {
      const int64_t own = own_cloud(), cloud = __shfl_sync(kAllLanes, own, __ffs(progress.waiting) - 1);
      const bool is_member = (progress.waiting >> lane() & 1) && cloud == own;
      if constexpr (kIsPeriodic) image_.lattice = job_.pairs.lattices + cloud;
      excluded_ = job_.excluded(row_, cloud);
      const Images images = images_of_warp(is_member);
      for (; progress.image < images.count(); ++progress.image, progress.is_walking = false) {
        load_query(is_member, images.at(progress.image));
        if (!progress.is_walking) {
          progress.walk = Walk::over(job_.y, job_.columns_of(cloud, progress.split));
          if (job_.heap_slots() > 0) progress.walk.move_to_nearest_inner_node(job_.y, *this);
        }
        progress.is_walking = true;
        while (!progress.walk.is_done) {
          const Range leaf = progress.walk.step(job_.y, *this);
          if (leaf.size() > 0) visit(leaf, cloud);
          if (deadline.has_passed()) return false;
        }
      }
      progress.waiting &= ~__ballot_sync(kAllLanes, is_member);
    }
    return true;
  }

  __device__ __forceinline__ void store(int split) const {
    if (!exists_ || job_.collects == Collect::keys) return;
    if (job_.collects == Collect::counts) return collector_.store_count(job_, row_ * job_.pairs.splits + split);
    const int64_t first_index = job_.y.clouds.first_index(own_cloud());
    for (int64_t slot = job_.k; slot-- > 0;) {
      const Neighbour<T> farthest = shared_slots() > 0 ? shared_heap_.pop(int(slot) + 1) : collector_.heap.pop(slot);
      job_.store_neighbour(row_, slot, farthest, first_index);
    }
  }

  struct Probe {
    T gap;  // the largest along any axis, or inf if this lane does not need the node
    bool is_needed;
  };

  __device__ __forceinline__ Probe probe(Node node) const {
    const auto [sum, gap] = sums_.to_box(job_.y.box_of<T>(node));
    const NodeTies ties = job_.y.ties[job_.y.number_of(node)];
    bool needs = is_active_ && !(sum > sum_bound_) && !(gap > gap_bound_);
    if (ties.is_point() || collector_.limit.key <= lowest_key_) {
      // A sum between wrapped points is only an estimate.
      const bool is_exact = !kIsPeriodic && ties.is_point() && sum == sum && !is_out_of_range(metric_, sum);
      const Neighbour<T> best{is_exact ? sort_key_of(metric_.finalize(sum)) : lowest_key_,
                              int64_t{ties.lowest_row()} << (kIsPeriodic ? kImageBits : 0)};
      needs &= best.before(collector_.limit);
    }
    return {needs ? gap : RealTraits<T>::kInfinity, __any_sync(kAllLanes, needs) != 0};
  }

  __device__ __forceinline__ int vote(const Probe& first, const Probe& second) const {
    return __popc(__ballot_sync(kAllLanes, first.gap < second.gap)) -
           __popc(__ballot_sync(kAllLanes, second.gap < first.gap));
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ int shared_slots() const { return kIsPeriodic ? 0 : arrays_.shared_slots; }
  __device__ __forceinline__ int64_t own_cloud() const { return job_.x.clouds.of_row(slot_); }

  __device__ __forceinline__ Collector<T>& saved_collector() const {
    return static_cast<Collector<T>*>(arrays_.collectors)[warp_number() * kWarp + lane()];
  }

  // The lanes' heaps are interleaved, so that their accesses are coalesced.
  __device__ __forceinline__ NeighbourHeap<T> saved_heap() const {
    const int64_t slots = job_.heap_slots();
    int64_t* const storage = arrays_.heaps + warp_number() * 2 * kWarp * slots;
    return {reinterpret_cast<T*>(storage + slots * kWarp) + lane(), storage + lane(), slots, kWarp};
  }

  template <class EntryOf>
  __device__ __forceinline__ void fill_shared_heap(EntryOf entry_of) const {
    for (int slot = 0; slot < shared_slots(); ++slot) shared_heap_.put(slot + 1, entry_of(slot));
    if (shared_slots() > 0) shared_heap_.end_at(shared_slots());
  }

  __device__ __forceinline__ Vector3 given_point() const {
    return PairList::point_of<T>(job_.pairs.x, row_, job_.x.features);
  }

  // Without a cell there is one image.
  __device__ __forceinline__ Images images_of_warp(bool is_member) const {
    if (!kIsPeriodic) return {{{0, 0, 0}}, {{0, 0, 0}}};
    Images images = is_member ? image_.lattice->images_of(given_point()) : Images{};
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      Images other;
#pragma unroll
      for (int axis = 0; axis < kLatticeAxes; ++axis) {
        other.first[axis] = __shfl_xor_sync(kAllLanes, images.first[axis], distance);
        other.last[axis] = __shfl_xor_sync(kAllLanes, images.last[axis], distance);
      }
      images.include(other);
    }
    return images;
  }

  __device__ __forceinline__ void load_query(bool is_member, const Triple<int>& image) {
    is_active_ = is_member;
    if constexpr (kIsPeriodic) {
      const Lattice* const lattice = image_.lattice;
      const Vector3 point = given_point(), moved = lattice->moved(point, image);
      sums_.hold_query(moved);
      image_ = {lattice, image, lattice->code_of(image), lattice->slack<T>(moved, image, job_.pairs.radius)};
      is_active_ = is_member && lattice->images_of(point).holds(image);
    } else if (job_.x.features <= kMaxTreeFeatures) {
      sums_.load_query(job_.x.point_at<T>(slot_), int(job_.x.features));
      lowest_key_ = lowest_key_from(job_.x.point_at<T>(slot_), job_.x.features);
    }
    update_bounds();
  }

  __device__ __forceinline__ void update_bounds() {
    const T limit = kIsPeriodic ? from_bits(collector_.limit.key) + image_.slack : from_bits(collector_.limit.key);
    sum_bound_ = metric_.sum_bound(limit);
    gap_bound_ = metric_.bounds_differences() ? limit * T(kGapMargin) : RealTraits<T>::kNan;
  }

  // Takes the candidates that are clearly within the radius, which needs no distance, and returns the others.
  __device__ __forceinline__ uint32_t accept_early(Range leaf, uint32_t candidates) {
    const T inner_bound = metric_.inner_sum_bound(T(job_.pairs.radius) - (kIsPeriodic ? image_.slack : 0));
    uint32_t others = 0;
#pragma unroll 1
    for (; candidates; candidates &= candidates - 1) {
      const int n = __ffs(candidates) - 1;
      const int64_t col = sums_.row_of(leaf, n);
      if (sums_.sum_of(n) <= inner_bound && col != excluded_) {
        collector_.take(job_, kIsPeriodic ? col << kImageBits | image_.code : col);
      } else {
        others |= 1u << n;
      }
    }
    return others;
  }

  __device__ __forceinline__ void visit(Range leaf, int64_t cloud) {
    const uint32_t within_bound = sums_.sum_leaf(leaf, job_.x.point_at<T>(slot_), sum_bound_);
    uint32_t candidates = is_active_ ? within_bound : 0;
    if (Metric::kIsEuclidean && job_.k == 0 && !job_.has_filter() && collector_.heap.k == 0)
      candidates = accept_early(leaf, candidates);
    for (; candidates; candidates &= candidates - 1) {
      const int n = __ffs(candidates) - 1;
      const T sum = sums_.sum_of(n);
      const int64_t col = sums_.row_of(leaf, n);
      if (sum > sum_bound_) continue;
      if constexpr (kIsPeriodic) {
        // An estimate from a sum that is out of range is useless, and NaN sends its pair to the exact test.
        const T estimate = is_out_of_range(metric_, sum) ? RealTraits<T>::kNan : metric_.finalize(sum);
        if (sum == sum) collector_.offer_image(job_, row_, col, image_, estimate);
      } else if (col != excluded_) {
        T distance = metric_.finalize(sum);
        if (job_.has_filter() || (is_out_of_range(metric_, sum) && !(distance == 0 && sums_.equals_query(n)))) {
          if (job_.x_labels.data && job_.x_label(row_, cloud) == job_.y_label(col, cloud)) continue;
          const T* const x = job_.x.point_at<T>(slot_);
          const auto y = stored_row<Y>(job_.y.points, leaf.begin + n);
          const bool has_zero_row = job_.metric.form == Form::cosine && (is_zero_row(x) || is_zero_row(y));
          distance = at_right_angle_if(has_zero_row, finalize_pair(metric_, sum, x, y, job_.x.features));
        }
        offer({sort_key_of(distance), col});
      }
      if (job_.heap_slots() > 0) update_bounds();
    }
  }

  __device__ __forceinline__ void offer(Neighbour<T> candidate) {
    if (shared_slots() == 0) return collector_.offer(job_, candidate);
    if (!candidate.before(collector_.limit)) return;
    shared_heap_.replace_top(candidate, shared_slots());
    collector_.limit = shared_heap_.at(1);
    ++collector_.count;
  }

  const Metric& metric_;
  const Traversal& job_;
  const WalkArrays& arrays_;
  const bool exists_;  // a lane past the last slot repeats the first, and stores nothing
  const int64_t slot_, row_;
  const SharedHeap<T> shared_heap_;
  LeafSums<Metric, Y> sums_;
  Collector<T> collector_{};
  QueryImage<T> image_{};
  int64_t excluded_ = -1;
  SortKey<T> lowest_key_ = 0;
  T sum_bound_ = 0, gap_bound_ = 0;
  bool is_active_ = false;
};

// Y is the type in which the rows of y are stored.
template <class Metric, bool kIsPeriodic, class Y = typename Metric::Real>
__global__ void __launch_bounds__(kWalkWarps* kWarp,
                                  plan::walk_blocks_per_sm(sizeof(typename Metric::Real), kIsPeriodic))
    walk_tree(const Metric metric, const __grid_constant__ Traversal job, const __grid_constant__ WalkArrays arrays,
              int warp_bytes, bool resumes, int64_t cycles) {
  extern __shared__ __align__(16) char shared[];
  const Deadline deadline{clock64(), cycles};
  WalkProgress progress = resumes ? arrays.progress[warp_number()] : WalkProgress{};
  while (progress.first_slot < job.x.clouds.rows) {
    const bool is_new = !progress.has_queries;
    if (is_new) {
      const int64_t taken = threadIdx.x % kWarp == 0 ? int64_t(atomicAdd(arrays.next_group, 1ull)) : 0;
      const int64_t item = __shfl_sync(kAllLanes, taken, 0), group = item / job.pairs.splits;
      progress = {group * kWarp, int(item - group * job.pairs.splits), 0, 0, true, false, {}};
      if (progress.first_slot >= job.x.clouds.rows) break;
    }
    QueryWarp<Metric, kIsPeriodic, Y> queries(metric, job, arrays, shared + threadIdx.x / kWarp * warp_bytes,
                                              progress.first_slot);
    if (is_new) {
      progress.waiting = queries.start(progress.split);
    } else {
      queries.resume();
    }
    if (!queries.search(progress, deadline)) {
      queries.suspend();
      break;
    }
    queries.store(progress.split);
    progress.has_queries = false;
    if (deadline.has_passed()) break;
  }
  __syncwarp();
  if (threadIdx.x % kWarp == 0) arrays.progress[warp_number()] = progress;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::WalkTree& config) {
  const Traversal& traversal = std::get<Traversal>(job.plan.job);
  const WalkArrays arrays{config.next_group.in<unsigned long long>(job.workspace),
                          config.progress.in<WalkProgress>(job.workspace), config.collectors.in<char>(job.workspace),
                          config.heaps.in<int64_t>(job.workspace),
                          config.shares_heaps ? int(traversal.heap_slots()) : 0};
  const int64_t round = job.launch.origin.batches;
  if (round == 0) cudaMemsetAsync(arrays.next_group, 0, sizeof(*arrays.next_group), job.stream);
  // The last launch must finish the work, whatever the estimate missed.
  const int64_t cycles = round + 1 < job.pass.size.batches ? config.cycles : INT64_MAX;
  with_metric(traversal, [&](auto metric) {
    using Metric = decltype(metric);
    auto kernel = walk_tree<Metric, false>;
    if constexpr (!Metric::kIsDouble) {
      if (traversal.y.points.is_half()) kernel = walk_tree<Metric, false, HalfBits>;
    }
    if constexpr (Metric::kIsEuclidean) {
      if (traversal.pairs.lattices) kernel = walk_tree<Metric, true>;
    }
    start(kernel, job, job.pass.shared_bytes, metric, traversal, arrays, job.pass.shared_bytes / kWalkWarps, round > 0,
          cycles);
  });
}

}  // namespace cdist::cuda
