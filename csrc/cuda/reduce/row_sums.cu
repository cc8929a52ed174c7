// output[split, batch, i, channel] = the sum over the split's columns j of a Summand (see core/reduction.h).
//
// A block owns a tile of rows and channels, and a thread a few of its rows, whose coordinates and sums stay in
// registers. The other side passes through shared memory, where all lanes read the same address. So no sum crosses
// lanes, and a pair of 3-D points under rbf takes nine instructions. Rows too wide for that read their distances from
// a matrix, in either orientation.
// Error: runs of at most kRun terms are added to a compensated total, so kRun + 3 roundings of the terms' sizes.
#include "cuda/arch/grid.cuh"
#include "cuda/arch/launch.cuh"
#include "cuda/arch/memory.cuh"
#include "cuda/epilogue/profiles.cuh"
#include "cuda/mainloop/sums.cuh"
#include "plan/reduction_shapes.h"

namespace cdist::cuda {
namespace {

using plan::kRowSumThreads;
using plan::RowSumKind;

constexpr int kRun = 128;

template <class Real, int kIndex>
struct Shape {
  using T = Real;
  static constexpr RowSumKind kKind = plan::row_sum_shape(kIndex).kind;
  static constexpr bool kReadsMatrix = plan::row_sum_shape(kIndex).reads_matrix;
  static constexpr int kWidth = plan::row_sum_shape(kIndex).width, kValues = plan::row_sum_shape(kIndex).values;
  static constexpr int kChannels = plan::row_sum_shape(kIndex).channels();
  static constexpr int kStageCols = plan::row_sum_shape(kIndex).stage_cols();
  static constexpr int kRows = plan::row_sum_shape(kIndex).thread_rows(sizeof(T));
  static constexpr int kCols = plan::row_sum_shape(kIndex).step_cols(sizeof(T));
  static constexpr int kBlocksPerSm = plan::row_sum_shape(kIndex).blocks_per_sm(sizeof(T));
  // An array cannot be empty.
  static constexpr int kWidthSlots = max(kWidth, 1), kValueSlots = max(kValues, 1);
  // Whether the special-function units take a large share of the time.
  static constexpr bool kIsNarrow = sizeof(T) == 4 && !kReadsMatrix && kWidth <= (kValues > 1 ? 3 : 8);
};

// Columns past the end repeat the last one, so their terms are finite, and have a value of 0. Their offset makes the
// exponential profile 0.
template <class S, class T = typename S::T>
struct Stage {
  alignas(plan::kVectorBytes) T points[S::kWidthSlots][S::kStageCols];
  alignas(plan::kVectorBytes) T values[S::kValueSlots][S::kStageCols];
  alignas(plan::kVectorBytes) T offsets[S::kStageCols];
  T weights[S::kWidthSlots];
  T matrix[S::kReadsMatrix ? S::kStageCols : 1][S::kReadsMatrix ? kRowSumThreads + 1 : 1];
};

template <int kCount, class T>
__device__ __forceinline__ void load_line(T (&to)[kCount], const T* from) {
#pragma unroll
  for (int n = 0; n < kCount; n += kVectorWidth<T>) load_vector<kVectorWidth<T>>(to + n, from + n);
}

// These live in local memory, and so would every other member of an object that held them.
template <class S>
using RunTotals = Totals<typename S::T, S::kRows, S::kChannels>;

// One thread's share of a block.
template <class S, class T = typename S::T>
class RowOwner {
 public:
  __device__ __forceinline__ RowOwner(const RowSums& job, Stage<S>& stage, int64_t batch, Range rows, Range channels)
      : job_(job),
        stage_(stage),
        profile_(job.terms, batch, job.summand != Summand::value),
        other_(job.terms.rows_of<T>(job.terms.other, batch)),
        matrix_(job.terms.start<T>(job.terms.matrix, batch)),
        batch_(batch),
        rows_(rows),
        first_channel_(channels.begin),
        channels_(int(channels.size())) {
    const SideRows<T> own = job.terms.rows_of<T>(job.terms.own, batch);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = min(row_of(r), rows.end - 1);
      offsets_[r] = S::kKind == RowSumKind::logsumexp ? -RealTraits<T>::kMax : own.offset(row);
#pragma unroll
      for (int k = 0; k < S::kWidth; ++k) points_[r][k] = k < features() ? own.coordinate(row, first_feature() + k) : 0;
      if constexpr (kHoldsValues) {
#pragma unroll
        for (int e = 0; e < S::kValues; ++e) values_[r][e] = e < value_count() ? own.value(row, e) : 0;
      }
    }
    if (const int k = threadIdx.x; k < S::kWidth)
      stage.weights[k] = k < features() ? profile_.weight(first_feature() + k) : 0;
  }

  __device__ __forceinline__ bool warp_has_rows() const { return row_of(0) - threadIdx.x % kWarp < rows_.end; }

  __device__ __forceinline__ void fill_stage(int64_t first_col, int cols) const {
    if (const int c = threadIdx.x; c < S::kStageCols) {
      const int64_t col = first_col + min(c, cols - 1);
#pragma unroll
      for (int k = 0; k < S::kWidth; ++k)
        stage_.points[k][c] = k < features() ? other_.coordinate(col, first_feature() + k) : 0;
#pragma unroll
      for (int e = 0; e < S::kValues; ++e)
        stage_.values[e][c] = c < cols && e < value_count() ? other_.value(col, first_value() + e) : 0;
      stage_.offsets[c] = c < cols ? other_.offset(col) : T(job_.terms.other.is_x1 ? 1 : -1) * RealTraits<T>::kInfinity;
    }
    if constexpr (S::kReadsMatrix) fill_matrix(first_col, cols);
  }

  // A branch within a step keeps the compiler from interleaving its exponentials with its other arithmetic, and the
  // times of the two then add up. So for narrow rows the loop is unswitched for the usual jobs.
  __device__ __forceinline__ void add_stage(int cols) {
    const bool is_by_scale = job_.summand == Summand::scale_derivative || job_.summand == Summand::moment;
    const Variant given{profile_.form, job_.terms.own.is_x1, profile_.weighs_differences, is_by_scale};
    if constexpr (S::kIsNarrow && S::kKind != RowSumKind::logsumexp) {
      if (!given.weighs_differences && !given.is_by_scale) {
        if (given.form == Form::gaussian) return add_steps(cols, {Form::gaussian});
        if (given.form == Form::matern) return add_steps(cols, {Form::matern});
        if (kByFeature && S::kValues == 1 && given.form == Form::exponential)
          return given.owns_x1 ? add_steps(cols, {Form::exponential, true}) : add_steps(cols, {Form::exponential});
      }
    }
    add_steps(cols, given);
  }

  __device__ __forceinline__ void end_run(RunTotals<S>& totals, bool is_first) {
    if constexpr (S::kKind == RowSumKind::logsumexp) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) compensated_add(sums_[r][1], sums_[r][0]);
    } else {
      totals.absorb(sums_, is_first);
    }
  }

  __device__ __forceinline__ void store(T* output, RunTotals<S>& totals, bool has_totals) {
    if (S::kKind != RowSumKind::logsumexp && has_totals) totals.add_to(sums_);
    const SideRows<T> own = job_.terms.rows_of<T>(job_.terms.own, batch_);
    const int64_t width = job_.channels();
    if constexpr (S::kKind == RowSumKind::logsumexp) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (row_of(r) >= rows_.end) break;
        output[row_of(r) * width] = offsets_[r];
        output[row_of(r) * width + 1] = sums_[r][0] + sums_[r][1];
      }
    } else {
      // Through local memory, so that this rare code is not unrolled. See Totals for threadIdx.y.
      T spilled[kRows * S::kChannels + 1];
      for_each_pair<kRows, S::kChannels>(
          [&](int r, int n) { spilled[threadIdx.y + r * S::kChannels + n] = sums_[r][n]; });
      const bool has_own_value = S::kKind == RowSumKind::products ? job_.summand != Summand::value : S::kValues == 1;
#pragma unroll 1
      for (int n = 0; n < channels_; ++n) {
        const int64_t channel = first_channel_ + n;
        const T factor = profile_.final_factor(job_.summand, channel, profile_.weighs_differences);
#pragma unroll 1
        for (int r = 0; r < kRows && row_of(r) < rows_.end; ++r) {
          const T value = has_own_value ? own.value(row_of(r), S::kKind == RowSumKind::products ? channel : 0) : 1;
          output[row_of(r) * width + channel] = spilled[r * S::kChannels + n] * factor * value;
        }
      }
    }
  }

 private:
  using Math = ScalarMath<T>;
  static constexpr int kRows = S::kRows, kCols = S::kCols;
  static constexpr bool kByFeature = S::kKind == RowSumKind::differences;
  // A single own value is a factor of the whole sum.
  static constexpr bool kHoldsValues = kByFeature && S::kValues > 1;

  using Form = typename ProfileConstants<T>::Form;

  // All that a step branches on.
  struct Variant {
    Form form;
    bool owns_x1, weighs_differences, is_by_scale;
  };

  __device__ __forceinline__ void add_steps(int cols, Variant variant) {
    T q[kRows][kCols];
    if constexpr (S::kIsNarrow && S::kKind == RowSumKind::products && S::kWidth == 3 && S::kValues == 1) {
      // The distances run one step ahead, so that the exponentials are spread over a whole iteration.
      find_distances(q, 0, variant);
      int col = 0;
#pragma unroll 1
      for (; col + kCols < cols; col += kCols) {
        T current[kRows][kCols];
        for_each_pair<kRows, kCols>([&](int r, int c) { current[r][c] = q[r][c]; });
        find_distances(q, col + kCols, variant);
        add_products(current, col, variant);
      }
      add_products(q, col, variant);
    } else {
#pragma unroll 1
      for (int col = 0; col < cols; col += kCols) {
        if constexpr (kByFeature) {
          add_differences(q, col, variant);
        } else if constexpr (S::kKind == RowSumKind::products) {
          find_distances(q, col, variant);
          add_products(q, col, variant);
        } else {
          find_distances(q, col, variant);
          add_exponentials(q, col);
        }
      }
    }
  }

  __device__ __forceinline__ void find_distances(T (&q)[kRows][kCols], int col, Variant variant) const {
    if constexpr (S::kReadsMatrix) {
      read_matrix(q, col);
    } else if (variant.weighs_differences && S::kKind == RowSumKind::products) {
      square_distances<true>(q, col);
    } else {
      square_distances<false>(q, col);
    }
  }

  __device__ __forceinline__ int64_t row_of(int r) const {
    return rows_.begin + (threadIdx.x / kWarp * kRows + r) * kWarp + threadIdx.x % kWarp;
  }
  __device__ __forceinline__ int features() const { return kByFeature ? channels_ : int(job_.terms.features); }
  __device__ __forceinline__ int64_t first_feature() const { return kByFeature ? first_channel_ : 0; }
  __device__ __forceinline__ int value_count() const { return kByFeature ? int(job_.terms.values) : channels_; }
  __device__ __forceinline__ int64_t first_value() const { return kByFeature ? 0 : first_channel_; }

  // Lanes run along whichever dimension is adjacent in memory. The padded pitch keeps both free of bank conflicts.
  __device__ __forceinline__ void fill_matrix(int64_t first_col, int cols) const {
    constexpr int kWarps = kRowSumThreads / kWarp, kInFlight = 16;
    const int64_t row_stride = job_.terms.matrix.row_stride, col_stride = job_.terms.matrix_col_stride;
    const bool along_cols = col_stride == 1;
    const int rows = int(rows_.size()), row_step = along_cols ? kWarps : 0, col_step = along_cols ? 0 : 1;
    const int row = along_cols ? threadIdx.x / kWarp : threadIdx.x, col = along_cols ? threadIdx.x % kWarp : 0;
    const T* const corner = matrix_ + rows_.begin * row_stride + first_col * col_stride;
    const T* const from = corner + row * row_stride + col * col_stride;
    const int64_t step = row_step * row_stride + col_step * col_stride;
    // A weight of 0 adds nothing, and any finite distance will do beside a value of 0.
    const int count = along_cols ? (col < cols ? (rows - row + kWarps - 1) / kWarps : 0) : (row < rows ? cols : 0);
#pragma unroll 1
    for (int first = 0; first < kWarp; first += kInFlight) {
      T loaded[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) loaded[n] = first + n < count ? from[(first + n) * step] : 0;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n)
        stage_.matrix[col + (first + n) * col_step][row + (first + n) * row_step] = loaded[n];
    }
  }

  __device__ __forceinline__ void read_matrix(T (&q)[kRows][kCols], int col) const {
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const T stored = stage_.matrix[col + c][threadIdx.x], scaled = stored * profile_.inverse_lengthscale;
      q[0][c] = !kByFeature && profile_.squares_matrix() ? scaled * scaled : stored;
    }
  }

  // Every shape takes the same operations in the same order, so backward sees the bits that forward did.
  template <bool kWeighs>
  __device__ __forceinline__ void square_distances(T (&q)[kRows][kCols], int col) const {
#pragma unroll
    for (int k = 0; k < S::kWidth; ++k) {
      T y[kCols];
      load_line(y, &stage_.points[k][col]);
      const T weight = kWeighs ? stage_.weights[k] : 1;
      for_each_pair<kRows, kCols>([&](int r, int c) {
        const T t = kWeighs ? (points_[r][k] - y[c]) * weight : points_[r][k] - y[c];
        q[r][c] = fma(t, t, k == 0 ? T(0) : q[r][c]);
      });
    }
  }

  __device__ __forceinline__ void terms_of(const T (&q)[kRows][kCols], T (&terms)[kRows][kCols], int col,
                                           Variant variant) const {
    apply_profile(profile_, variant.form, q, terms, variant.owns_x1, offsets_,
                  [&](int c) { return stage_.offsets[col + c]; });
  }

  __device__ __forceinline__ void add_products(const T (&q)[kRows][kCols], int col, Variant variant) {
    T terms[kRows][kCols];
    terms_of(q, terms, col, variant);
    if (variant.is_by_scale)
      for_each_pair<kRows, kCols>([&](int r, int c) { terms[r][c] *= min(q[r][c], +RealTraits<T>::kMax); });
#pragma unroll
    for (int e = 0; e < S::kValues; ++e) {
      T v[kCols];
      load_line(v, &stage_.values[e][col]);
      for_each_pair<kRows, kCols>([&](int r, int c) { sums_[r][e] = fma(terms[r][c], v[c], sums_[r][e]); });
    }
  }

  // offsets_ holds each row's reference, and sums_ its run and its total. The terms come before the rare move of a
  // reference, so that no branch parts them from the distances.
  __device__ __forceinline__ void add_exponentials(T (&q)[kRows][kCols], int col) {
    T biases[kCols], added[kRows] = {};
    load_line(biases, &stage_.offsets[col]);
    const auto add_term = [&](int r, int c) {
      const T term = natural_exp<Math>(q[r][c] - offsets_[r]);
      added[r] = c == 0 ? term : added[r] + term;
    };
    for_each_pair<kRows, kCols>([&](int r, int c) {
      q[r][c] = profile_.template exponent<Math>(q[r][c], biases[c]);
      add_term(r, c);
    });
    bool all_stay = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) all_stay &= added[r] <= kCols * T(kMaxTerm);
    if (!all_stay) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        T largest = q[r][0];
#pragma unroll
        for (int c = 1; c < kCols; ++c) largest = fmax(largest, q[r][c]);
        if (added[r] <= kCols * T(kMaxTerm) || !(largest > offsets_[r])) continue;
        const T factor = natural_exp<Math>(offsets_[r] - largest);
        sums_[r][0] *= factor;
        sums_[r][1] *= factor;
        offsets_[r] = largest;
#pragma unroll
        for (int c = 0; c < kCols; ++c) add_term(r, c);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums_[r][0] += added[r];
  }

  __device__ __forceinline__ void add_differences(T (&q)[kRows][kCols], int col, Variant variant) {
    T t[S::kWidth][kRows][kCols], terms[kRows][kCols];
    const auto for_each_difference = [&](auto visit) {
#pragma unroll
      for (int k = 0; k < S::kWidth; ++k) for_each_pair<kRows, kCols>([&](int r, int c) { visit(k, r, c); });
    };
#pragma unroll
    for (int k = 0; k < S::kWidth; ++k) {
      T y[kCols];
      load_line(y, &stage_.points[k][col]);
      for_each_pair<kRows, kCols>([&](int r, int c) { t[k][r][c] = points_[r][k] - y[c]; });
    }
    if (variant.weighs_differences) for_each_difference([&](int k, int r, int c) { t[k][r][c] *= stage_.weights[k]; });
    if constexpr (S::kReadsMatrix) {
      read_matrix(terms, col);
    } else {
      for_each_difference([&](int k, int r, int c) { q[r][c] = fma(t[k][r][c], t[k][r][c], k == 0 ? T(0) : q[r][c]); });
      terms_of(q, terms, col, variant);
      T products[kRows][kCols];
#pragma unroll
      for (int e = 0; e < S::kValues; ++e) {
        T v[kCols];
        load_line(v, &stage_.values[e][col]);
        for_each_pair<kRows, kCols>([&](int r, int c) {
          products[r][c] = kHoldsValues ? fma(values_[r][e], v[c], e == 0 ? T(0) : products[r][c]) : v[c];
        });
      }
      for_each_pair<kRows, kCols>([&](int r, int c) { terms[r][c] *= products[r][c]; });
    }
    if (variant.is_by_scale) {
      for_each_difference(
          [&](int k, int r, int c) { sums_[r][k] = fma(terms[r][c] * t[k][r][c], t[k][r][c], sums_[r][k]); });
    } else {
      for_each_difference([&](int k, int r, int c) { sums_[r][k] = fma(terms[r][c], t[k][r][c], sums_[r][k]); });
    }
  }

  const RowSums& job_;
  Stage<S>& stage_;
  const ProfileConstants<T> profile_;
  const SideRows<T> other_;
  const T* const matrix_;
  const int64_t batch_;
  const Range rows_;
  const int64_t first_channel_;
  const int channels_;
  T points_[kRows][S::kWidthSlots], values_[kRows][S::kValueSlots], offsets_[kRows];
  T sums_[kRows][S::kChannels] = {};
};

template <class S>
__global__ void __launch_bounds__(kRowSumThreads, S::kBlocksPerSm)
    row_sums(const __grid_constant__ RowSums job, const Launch launch) {
  using T = typename S::T;
  __shared__ Stage<S> stage;
  if (block_is_idle(launch)) return;
  const PairTerms& terms = job.terms;
  const TilePlace place = TilePlace::of(launch);
  const int64_t split = place.batch / terms.batches, batch = place.batch - split * terms.batches;
  const int64_t row = launch.origin.rows + place.row_tile * (kRowSumThreads * S::kRows);
  const int64_t channel = launch.origin.cols + place.col_tile * S::kChannels;
  RowOwner<S> owner(job, stage, batch, {row, min(row + kRowSumThreads * S::kRows, terms.rows)},
                    {channel, min(channel + S::kChannels, job.channels())});

  RunTotals<S> totals;
  const int64_t first_col = split * job.split_length;
  const int length = int(min(job.split_length, terms.cols - first_col));
#pragma unroll 1
  for (int done = 0; done < length; done += S::kStageCols) {
    const int cols = min(length - done, +S::kStageCols);
    __syncthreads();
    owner.fill_stage(first_col + done, cols);
    __syncthreads();
    if (!owner.warp_has_rows()) continue;
    if (done > 0 && done % kRun == 0) owner.end_run(totals, done == kRun);
    owner.add_stage(cols);
  }
  if (owner.warp_has_rows())
    owner.store(static_cast<T*>(job.output) + place.batch * terms.rows * job.channels(), totals, length > kRun);
}

}  // namespace

template <>
void launch_kernel(const Job& job, const plan::RowSumTiles& config) {
  const RowSums& sums = std::get<RowSums>(job.plan.job);
  with_index<plan::kRowSumShapeCount>(config.shape, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    const auto kernel =
        sums.terms.real == Dtype::float64 ? row_sums<Shape<double, kIndex>> : row_sums<Shape<float, kIndex>>;
    start(kernel, job, 0, sums, job.launch);
  });
}

}  // namespace cdist::cuda
