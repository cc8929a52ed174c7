// Narrows a group down to the columns of the row's own cluster, where that is too tight for the GEMM's bounds.
//
// Such a row must refine every group that holds a member of its cluster, and most other columns of those groups are far
// away. So where a group's bound is about as small as its error, the GEMM finds the close columns, whose own bounds are
// not much larger. If there are only a few, it lists them in the low bits of the bound, which it rounds down:
//
//   bit 0: whether there is a list      bits 1 to 15: three places in the group, of which some may be equal
#pragma once

#include "core/search.h"
#include "cuda/mainloop/sums.cuh"
#include "plan/kernels.h"
#include "plan/shapes.h"

namespace cdist::cuda {

inline constexpr int kListedPlaces = 3, kPlaceBits = 5;
static_assert(plan::kMaxGemmGroup == 1 << kPlaceBits);

// What counts as close, for one row.
template <class T>
struct Closeness {
  T error;      // about that of the row's smallest bounds
  T max_bound;  // only a bound under this may have a list. The error of a larger one adds few groups to those refined.

  // A column is close if its own bound is under this.
  __device__ __forceinline__ T threshold(T group_bound) const { return T(1.5) * group_bound + 8 * error; }
};

// The same, relative to the squared length of a centred row. It is a kernel argument.
template <class T>
struct RelativeCloseness {
  Closeness<T> plain, with_pivots;

  RelativeCloseness() = default;
  explicit RelativeCloseness(const plan::GroupMinGemm& gemm) {
    const auto for_error = [](double error) {
      return Closeness<T>{T(error), T(min(256 * error, 0x1p-7 + 32 * error))};
    };
    plain = for_error(gemm.square_error);
    with_pivots = for_error(gemm.square_error + gemm.pivot_error() / 2);
  }

  __device__ __forceinline__ Closeness<T> of_row(T x_norm, bool uses_pivots) const {
    const Closeness<T>& shares = uses_pivots ? with_pivots : plain;
    return {x_norm * shares.error, x_norm * shares.max_bound};
  }
};

// A bit for each of kCount values that is under the threshold. This takes far fewer integer instructions than
// comparing.
template <int kCount, class T, class ValueOf>
__device__ __forceinline__ unsigned places_under(T threshold, ValueOf value_of) {
  unsigned places = 0;
#pragma unroll
  for (int n = kCount - 1; n >= 0; --n) {
    const unsigned with_sign = unsigned(bits_of(value_of(n) - threshold) >> (8 * sizeof(T) - 32));
    places = __funnelshift_l(with_sign, places, 1);
  }
  return places;
}

// `close` has a bit for each close column. The result exceeds the bound only if both are subnormal, which is far less
// than any error but 0.
template <class T>
__device__ __forceinline__ T with_close_columns(T bound, unsigned close) {
  constexpr SortKey<T> kRange = 2 << kListedPlaces * kPlaceBits;
  const SortKey<T> bits = bits_of(bound);
  if (close == 0 || __popc(close) > kListedPlaces) return from_bits(bits & ~SortKey<T>(1));
  unsigned list = 0;
#pragma unroll
  for (int n = 0; n < kListedPlaces; ++n) {
    const int place = 31 - __clz(close);
    list = list << kPlaceBits | place;
    if (close != 1u << place) close ^= 1u << place;
  }
  const SortKey<T> listed = bits / kRange * kRange + 2 * list + 1;
  return from_bits(listed > bits && listed >= kRange ? listed - kRange : listed);
}

// Deals the close columns of queued groups out to the lanes. The whole warp must call each member.
template <class T>
class CloseColumns {
 public:
  using Buffer = int[plan::kWarp];

  // Whether every bound within this limit may have a list.
  static __device__ __forceinline__ bool apply(SortKey<T> limit, Closeness<T> closeness) {
    return from_bits(limit) < closeness.max_bound;
  }

  // For groups within the limit, which must apply. It deals out at least their columns that are within it too.
  __device__ __forceinline__ CloseColumns(const T* bounds, int group_bits, SortKey<T> limit, Closeness<T> closeness,
                                          Buffer& buffer)
      : bounds_(bounds), group_bits_(group_bits), limit_(from_bits(limit)), closeness_(closeness), buffer_(buffer) {}

  __device__ __forceinline__ bool has_more() const { return __any_sync(kAllLanes, places_ != 0); }

  // Returns a column for each lane, or -1. It takes groups as it needs them, and advances `first` past their slots.
  __device__ __forceinline__ int next(const int* queue, int queued, int& first) {
    const int lane = threadIdx.x % plan::kWarp;
    int count = 0;
#pragma unroll 1
    while (count < plan::kWarp) {
      if (!has_more()) {
        if (first >= queued << group_bits_) break;
        if (const int entry = (first >> group_bits_) + lane; entry < queued) take_group(queue[entry]);
        first += plan::kWarp << group_bits_;
      }
      const Scan scan = warp_scan(__popc(places_));
      for (int slot = count + scan.before; places_ && slot < plan::kWarp; places_ &= places_ - 1)
        buffer_[slot++] = first_col_ + __ffs(places_) - 1;
      count += scan.total;
    }
    __syncwarp();
    const int col = lane < count ? buffer_[lane] : -1;
    __syncwarp();
    return col;
  }

 private:
  __device__ __forceinline__ void take_group(int group) {
    const T bound = bounds_[group];
    const unsigned bits = unsigned(bits_of(bound));
    first_col_ = group << group_bits_;
#pragma unroll
    for (int n = 0; n < kListedPlaces; ++n) places_ |= 1u << (bits >> (1 + n * kPlaceBits)) % plan::kMaxGemmGroup;
    // This margin is far more than the rounding of the GEMM's comparison.
    const bool has_all = bits % 2 && limit_ < closeness_.threshold(bound) - closeness_.error;
    if (!has_all) places_ = kAllLanes >> (plan::kWarp - (1 << group_bits_));
  }

  const T* bounds_;
  int group_bits_;
  T limit_;
  Closeness<T> closeness_;
  Buffer& buffer_;
  int first_col_ = 0;    // of the lane's group
  unsigned places_ = 0;  // a bit for each of its columns that is still to be dealt out
};

}  // namespace cdist::cuda
