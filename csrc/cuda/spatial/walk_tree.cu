// Walks a tree with 32 adjacent queries in each warp, one per lane. core/walk.h has the order and the rules of the
// walk.
//
// Warps take groups of queries from a counter until none is left. A warp whose launch runs out of time saves its state
// to the workspace, and goes on from there in the next launch.
#include "cuda/arch/launch.cuh"
#include "cuda/mainloop/sums.cuh"
#include "cuda/spatial/pair_distance.cuh"
#include "plan/spatial_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kWalkWarps;
using plan::WalkProgress;

constexpr int kStagedFeatures = int(kMaxTreeFeatures);

struct WalkArrays {
  unsigned long long* next_group;
  WalkProgress* progress;  // [warp]
  void* collectors;        // [warp][lane]
  int64_t* heaps;          // [warp][indices, keys][slot][lane]
  bool shares_heaps;
};

struct Deadline {
  int64_t start, cycles;

  __device__ __forceinline__ bool has_passed() const { return __any_sync(kAllLanes, clock64() - start > cycles); }
};

// The whole warp must call each member.
template <class Metric>
class QueryWarp {
  using T = typename Metric::Real;

 public:
  __device__ __forceinline__ QueryWarp(const Metric& metric, const Traversal& job, const WalkArrays& arrays,
                                       int64_t warp, char* shared, int64_t first_slot)
      : metric_(metric),
        job_(job),
        lane_(threadIdx.x % kWarp),
        exists_(first_slot + lane_ < job.x.clouds.rows),
        slot_(exists_ ? first_slot + lane_ : first_slot),
        row_(job.x.row_at(slot_)),
        cloud_(job.x.clouds.of_row(slot_)),
        saved_(static_cast<Collector<T>*>(arrays.collectors) + warp * kWarp + lane_),
        saved_heap_(heap_at(arrays.heaps + warp * 2 * kWarp * job.heap_slots())),
        shares_heap_(arrays.shares_heaps && job.heap_slots() > 0),
        shared_heap_(heap_at(reinterpret_cast<int64_t*>(shared))),
        sums_(reinterpret_cast<T*>(shared + (shares_heap_ ? job.k * kWarp * (sizeof(int64_t) + sizeof(T)) : 0))),
        query_(sums_ + kWarp * kWarp + lane_) {}

  // Returns the lanes that have a query.
  __device__ __forceinline__ uint32_t start() {
    const NeighbourHeap<T> heap = shares_heap_                      ? shared_heap_
                                  : job_.collects == Collect::lists ? job_.list_of<T>(row_)
                                                                    : saved_heap_;
    if (exists_) collector_ = Collector<T>::start(job_, row_, heap);
    return __ballot_sync(kAllLanes, exists_ && contains(job_.x.clouds.real_rows(cloud_), slot_));
  }

  __device__ __forceinline__ void suspend() const {
    *saved_ = collector_;
    for (int slot = 0; shares_heap_ && exists_ && slot < job_.k; ++slot) saved_heap_.put(slot, shared_heap_.at(slot));
  }

  __device__ __forceinline__ void resume() {
    collector_ = *saved_;
    if (shares_heap_) collector_.heap = shared_heap_;
    for (int slot = 0; shares_heap_ && exists_ && slot < job_.k; ++slot) shared_heap_.put(slot, saved_heap_.at(slot));
  }

  // Takes the lanes' clouds in turn, and each of their images. Returns false if the time ran out.
  __device__ __forceinline__ bool search(WalkProgress& progress, Deadline deadline) {
    for (; progress.waiting; progress.image = 0) {
      const int64_t cloud = __shfl_sync(kAllLanes, cloud_, __ffs(progress.waiting) - 1);
      const bool is_member = (progress.waiting >> lane_ & 1) && cloud == cloud_;
      image_.lattice = job_.pairs.lattices ? job_.pairs.lattices + cloud : nullptr;
      const Images images = images_of_warp(is_member);
      for (; progress.image < images.count(); ++progress.image, progress.is_walking = false) {
        load_query(is_member, images.at(progress.image));
        if (!progress.is_walking) progress.walk = Walk::over(job_.y, job_.y.clouds.real_rows(cloud));
        progress.is_walking = true;
        while (!progress.walk.is_done) {
          const Range leaf = progress.walk.step(job_.y, *this);
          if (leaf.size() > 0) visit(leaf);
          if (deadline.has_passed()) return false;
        }
      }
      progress.waiting &= ~__ballot_sync(kAllLanes, is_member);
    }
    return true;
  }

  __device__ __forceinline__ void store() const {
    if (!exists_ || job_.collects == Collect::keys) return;
    if (job_.collects == Collect::counts) return collector_.store_count(job_, row_);
    for (int64_t slot = job_.k; slot-- > 0;) collector_.store_slot(job_, row_, job_.y.clouds.first_index(cloud_), slot);
  }

  struct Probe {
    T gap;  // the largest along any axis, or inf if this lane does not need the node
    bool is_needed;
  };

  __device__ __forceinline__ Probe probe(Node node) const {
    const int features = int(job_.y.features);
    const T* const box = job_.y.box_of<T>(node);
    const NodeTies ties = job_.y.ties[job_.y.number_of(node)];
    T sum = 0, gap = 0;
#pragma unroll 1
    for (int k = 0; k < features; ++k) {
      const T query = query_[k * kWarp], nearest = min(max(query, box[k]), box[features + k]);
      sum = metric_.accumulate(sum, query, nearest);
      gap = max(gap, magnitude(query - nearest));
    }
    bool needs = is_active_ && !(sum > sum_bound_) && !(gap > gap_bound_);
    // A sum between wrapped points is only an estimate.
    const bool is_exact = !image_.lattice && ties.is_point() && sum == sum && !is_out_of_range(metric_, sum);
    const Neighbour<T> best{is_exact ? sort_key_of(metric_.finalize(sum)) : lowest_key_,
                            int64_t{ties.lowest_row()} << (image_.lattice ? kImageBits : 0)};
    needs &= best.before(collector_.limit);
    return {needs ? gap : RealTraits<T>::kInfinity, __any_sync(kAllLanes, needs) != 0};
  }

  __device__ __forceinline__ int vote(const Probe& first, const Probe& second) const {
    return __popc(__ballot_sync(kAllLanes, first.gap < second.gap)) -
           __popc(__ballot_sync(kAllLanes, second.gap < first.gap));
  }

 private:
  // The lanes' heaps are interleaved, so that they fall into different banks.
  __device__ __forceinline__ NeighbourHeap<T> heap_at(int64_t* storage) const {
    const int64_t slots = job_.heap_slots();
    return {reinterpret_cast<T*>(storage + slots * kWarp) + lane_, storage + lane_, slots, kWarp};
  }

  __device__ __forceinline__ Vector3 given_point() const {
    return PairList::point_of<T>(job_.pairs.x, row_, job_.x.features);
  }

  // Without a cell there is one image.
  __device__ __forceinline__ Images images_of_warp(bool is_member) const {
    if (!image_.lattice) return {{{0, 0, 0}}, {{0, 0, 0}}};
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
    if (const Lattice* const lattice = image_.lattice) {
      const Vector3 point = given_point(), moved = lattice->moved(point, image);
      moved.store(query_, job_.x.features, kWarp);
      image_ = {lattice, image, lattice->code_of(image), lattice->slack<T>(moved, image, job_.pairs.radius)};
      is_active_ = is_member && lattice->images_of(point).holds(image);
    } else if (job_.x.features <= kStagedFeatures) {
      stage(query_, job_.x.point_at<T>(slot_), int(job_.x.features));
      lowest_key_ = lowest_key_from(job_.x.point_at<T>(slot_), job_.x.features);
    }
    update_bounds();
  }

  __device__ __forceinline__ void update_bounds() {
    const T limit = from_bits(collector_.limit.key) + image_.slack;
    sum_bound_ = metric_.sum_bound(limit);
    gap_bound_ = metric_.bounds_differences() ? limit * T(kGapMargin) : RealTraits<T>::kNan;
  }

  static __device__ __forceinline__ void stage(T* column, const T* row, int count) {
#pragma unroll 4
    for (int k = 0; k < count; ++k) column[k * kWarp] = row[k];
  }

  // Leaves the sums in shared memory, where the points are staged first. Returns a bit for each that this lane may
  // want.
  __device__ __forceinline__ uint32_t sum_leaf(Range leaf) const {
    struct alignas(plan::kVectorBytes) Coordinates {
      T of[plan::kVectorBytes / sizeof(T)];
    };
    constexpr int kWidth = plan::kVectorBytes / sizeof(T);
    const int64_t features = job_.x.features;
    const T* const own_point = job_.y.point_at<T>(min(leaf.begin + lane_, leaf.end - 1));
    T sums[1][kWarp] = {};
    Totals<T, 1, kWarp> totals;
#pragma unroll 1
    for (int64_t begin = 0; begin < features; begin += kStagedFeatures) {
      const int count = int(min<int64_t>(features - begin, kStagedFeatures));
      if (Metric::kAdds && begin > 0 && begin % Metric::kRun == 0) totals.absorb(sums, begin == Metric::kRun);
      __syncwarp();
      stage(sums_ + lane_, own_point + begin, count);
      if (features > kStagedFeatures) stage(query_, job_.x.point_at<T>(slot_) + begin, count);
      __syncwarp();
#pragma unroll 1
      for (int k = 0; k < count; ++k) {
        const T query = query_[k * kWarp];
#pragma unroll
        for (int n = 0; n < kWarp; n += kWidth) {
          const Coordinates points = *reinterpret_cast<const Coordinates*>(sums_ + k * kWarp + n);
#pragma unroll
          for (int e = 0; e < kWidth; ++e) sums[0][n + e] = metric_.accumulate(sums[0][n + e], query, points.of[e]);
        }
      }
    }
    if (Metric::kAdds && features > Metric::kRun) totals.add_to(sums);
    __syncwarp();
    uint32_t candidates = 0;
#pragma unroll
    for (int n = 0; n < kWarp; ++n) {
      sums_[n * kWarp + lane_] = sums[0][n];
      candidates |= uint32_t{!(sums[0][n] > sum_bound_)} << n;
    }
    return is_active_ ? candidates & kAllLanes >> (kWarp - leaf.size()) : 0;
  }

  __device__ __forceinline__ void visit(Range leaf) {
    for (uint32_t candidates = sum_leaf(leaf); candidates; candidates &= candidates - 1) {
      const int n = __ffs(candidates) - 1;
      const T sum = sums_[n * kWarp + lane_];
      if (sum > sum_bound_) continue;
      offer(leaf.begin + n, sum);
      if (job_.heap_slots() > 0) update_bounds();
    }
  }

  __device__ __forceinline__ void offer(int64_t slot, T sum) {
    const int64_t col = job_.y.row_at(slot);
    if constexpr (Metric::kIsEuclidean) {
      if (image_.lattice) {
        // An estimate from a sum that is out of range is useless, and NaN sends its pair to the exact test.
        const T estimate = is_out_of_range(metric_, sum) ? RealTraits<T>::kNan : metric_.finalize(sum);
        if (sum == sum) collector_.offer_image(job_, row_, col, image_, estimate);
        return;
      }
    }
    if (col == job_.excluded(row_, cloud_)) return;
    if (job_.x_labels.data && job_.x_label(row_, cloud_) == job_.y_label(col, cloud_)) return;
    const T *const x = job_.x.point_at<T>(slot_), *const y = job_.y.point_at<T>(slot);
    const bool has_zero_row = job_.metric.form == Form::cosine && (is_zero_row(x) || is_zero_row(y));
    const T distance = at_right_angle_if(has_zero_row, finalize_pair(metric_, sum, x, y, job_.x.features));
    collector_.offer(job_, {sort_key_of(distance), col});
  }

  const Metric& metric_;
  const Traversal& job_;
  const int lane_;
  const bool exists_;  // a lane past the last slot repeats the first, and stores nothing
  const int64_t slot_, row_, cloud_;
  Collector<T>* const saved_;
  const NeighbourHeap<T> saved_heap_;
  const bool shares_heap_;
  const NeighbourHeap<T> shared_heap_;
  T *const sums_, *const query_;
  Collector<T> collector_{};
  QueryImage<T> image_{};
  SortKey<T> lowest_key_ = 0;
  T sum_bound_ = 0, gap_bound_ = 0;
  bool is_active_ = false;
};

template <class Metric>
__global__ void __launch_bounds__(kWalkWarps* kWarp, plan::kWalkBlocksPerSm)
    walk_tree(const Metric metric, const __grid_constant__ Traversal job, const WalkArrays arrays, int warp_bytes,
              bool resumes, int64_t cycles) {
  extern __shared__ __align__(16) char shared[];
  const Deadline deadline{clock64(), cycles};
  const int64_t warp = int64_t{blockIdx.x} * kWalkWarps + threadIdx.x / kWarp;
  WalkProgress progress = resumes ? arrays.progress[warp] : WalkProgress{};
  while (progress.first_slot < job.x.clouds.rows) {
    const bool is_new = !progress.has_queries;
    if (is_new) {
      const int64_t group = threadIdx.x % kWarp == 0 ? int64_t(atomicAdd(arrays.next_group, 1ull)) : 0;
      progress = {__shfl_sync(kAllLanes, group, 0) * kWarp, 0, 0, true, false, {}};
      if (progress.first_slot >= job.x.clouds.rows) break;
    }
    QueryWarp<Metric> queries(metric, job, arrays, warp, shared + threadIdx.x / kWarp * warp_bytes,
                              progress.first_slot);
    if (is_new) {
      progress.waiting = queries.start();
    } else {
      queries.resume();
    }
    if (!queries.search(progress, deadline)) {
      queries.suspend();
      break;
    }
    queries.store();
    progress.has_queries = false;
    if (deadline.has_passed()) break;
  }
  __syncwarp();
  if (threadIdx.x % kWarp == 0) arrays.progress[warp] = progress;
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::WalkTree& config) {
  const Traversal& traversal = std::get<Traversal>(job.plan.job);
  const WalkArrays arrays{config.next_group.in<unsigned long long>(job.workspace),
                          config.progress.in<WalkProgress>(job.workspace), config.collectors.in<char>(job.workspace),
                          config.heaps.in<int64_t>(job.workspace), config.shares_heaps};
  const int64_t round = job.launch.origin.batches;
  if (round == 0) cudaMemsetAsync(arrays.next_group, 0, sizeof(*arrays.next_group), job.stream);
  // The last launch must finish the work, whatever the estimate missed.
  const int64_t cycles = round + 1 < job.pass.size.batches ? config.cycles : INT64_MAX;
  with_metric(traversal, [&](auto metric) {
    start(walk_tree<decltype(metric)>, job, job.pass.shared_bytes, metric, traversal, arrays,
          job.pass.shared_bytes / kWalkWarps, round > 0, cycles);
  });
}

}  // namespace cdist::cuda
