// The grad_output of a reduction's distances, computed from them instead of read from a second matrix:
//
//   grad_output[i][j] = (the derivative of the profile by distance[i][j]) * own.value(i) * other.value(j)
//
// It is for float32, one column of values and one scale. The distances are squared if the profile's are.
#pragma once

#include "cuda/arch/launch.cuh"
#include "cuda/backward/pair_reader.cuh"
#include "cuda/epilogue/profiles.cuh"

namespace cdist::cuda {

// What a row or a column adds to the grad_output of its pairs.
template <int kCount>
struct SideTerms {
  float values[kCount], offsets[kCount];

  // As SideRows::value and offset, but no branch comes between the loads of an array.
  template <class RowOf>
  __device__ __forceinline__ void load(const SideRows<float>& side, RowOf row_of) {
    const auto load_all = [&](float (&to)[kCount], const float* from, int64_t stride, float otherwise) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) to[n] = from ? __ldg(from + row_of(n) * stride) : otherwise;
    };
    load_all(values, side.values, side.value_stride, 1);
    load_all(offsets, side.offsets, side.offset_stride, 0);
    if (!side.is_normalised) return;
    float sums[kCount];
    load_all(sums, side.offsets + 1, side.offset_stride, 0);
#pragma unroll
    for (int n = 0; n < kCount; ++n) values[n] = normalised(values[n], sums[n]);
  }
};

// For one matrix.
struct ComputedGradOutput {
  ProfileConstants<float> profile;
  SideRows<float> own, other;

  template <int kRows, int kCols>
  __device__ __forceinline__ void fill(float (&grad_outputs)[kRows][kCols], const float (&distances)[kRows][kCols],
                                       const SideTerms<kRows>& rows, const SideTerms<kCols>& cols) const {
    using Math = ScalarMath<float>;
    using Form = ProfileConstants<float>::Form;
    const auto fill_with = [&](auto derivative) {
      for_each_pair<kRows, kCols>([&](int r, int c) { grad_outputs[r][c] = derivative(distances[r][c], r, c); });
    };
    const auto exponential = [&](float distance, float bias, float reference) {
      return natural_exp<Math>(profile.exponent<Math>(distance, bias) - reference) * profile.rate;
    };
    // descent(s) is -K'(s).
    const auto fill_with_kernel = [&](auto descent) {
      const float inverse = profile.inverse_lengthscale;
      fill_with([&](float distance, int r, int c) {
        return descent(distance * inverse) * -inverse * (rows.values[r] * cols.values[c]);
      });
    };
    const auto finite = [](float s) { return fminf(s, RealTraits<float>::kMax); };
    if (profile.form == Form::gaussian) {
      fill_with_kernel([&](float s) { return profile.gaussian<Math>(s * s) * finite(s); });
    } else if (own.is_normalised) {
      fill_with(
          [&](float d, int r, int c) { return exponential(d, cols.offsets[c], rows.offsets[r]) * rows.values[r]; });
    } else if (other.is_normalised) {
      fill_with(
          [&](float d, int r, int c) { return exponential(d, rows.offsets[r], cols.offsets[c]) * cols.values[c]; });
    } else if (profile.form == Form::matern) {
      fill_with_kernel([&](float s) { return profile.matern<Math>(s * s) * finite(s); });
    } else {
      fill_with_kernel([&](float s) { return natural_exp<Math>(-s); });
    }
  }
};

// A kernel's last argument says where its grad_output comes from. This one stands for the problem's own matrix.
struct StoredGradOutput {
  static constexpr bool kIsComputed = false;
};

// This one has the operands of a RowSums, whose whole description would not fit among the arguments.
class GradOutputTerms {
 public:
  static constexpr bool kIsComputed = true;

  explicit GradOutputTerms(const PairTerms& terms)
      : profile_(terms.profile),
        owns_x1_(terms.own.is_x1),
        scale_(terms.scale),
        values_{terms.own.values, terms.other.values},
        offsets_{terms.own.offsets, terms.other.offsets} {}

  // The problem has the batch dimensions of the terms.
  __device__ __forceinline__ ComputedGradOutput of_matrix(const Batch& batch, int64_t index) const {
    const cdist::Operand* const operands[] = {&scale_, &values_[0], &values_[1], &offsets_[0], &offsets_[1]};
    int64_t offsets[5] = {};
#pragma unroll 1
    for (int d = 0; d < batch.rank; ++d) {
      const int64_t outer = d + 1 == batch.rank ? 0 : index / batch.dims[d].size;
#pragma unroll
      for (int n = 0; n < 5; ++n) offsets[n] += (index - outer * batch.dims[d].size) * operands[n]->batch_strides[d];
      index = outer;
    }
    // An absent operand has strides of 0, and so stays null.
    const auto start = [&](int n) { return static_cast<const float*>(operands[n]->data) + offsets[n]; };
    const auto side = [&](int s, bool is_x1) {
      return SideRows<float>{nullptr,
                             start(1 + s),
                             start(3 + s),
                             0,
                             values_[s].row_stride,
                             offsets_[s].row_stride,
                             is_x1 && profile_ == Profile::exponential};
    };
    return {ProfileConstants<float>(profile_, start(0), false, true, true), side(0, owns_x1_), side(1, !owns_x1_)};
  }

 private:
  Profile profile_;
  bool owns_x1_;
  cdist::Operand scale_, values_[2], offsets_[2];
};

// Null unless the plan's grad_output is computed.
inline const PairTerms* grad_output_terms(const Job& job) {
  const RowSums* sums = std::get_if<RowSums>(&job.plan.job);
  return sums ? &sums->terms : nullptr;
}

// Calls visit with a number of the computing type, and the kernel's last argument.
template <class Visit>
void with_grad_output(const Job& job, Visit visit) {
  if (const PairTerms* terms = grad_output_terms(job)) return visit(0.0f, GradOutputTerms(*terms));
  job.problem().real == Dtype::float64 ? visit(0.0, StoredGradOutput()) : visit(0.0f, StoredGradOutput());
}

// Takes the place of a PairReader of grad_output in gradient_gemm, and has the same rules. A lane copies what is known
// of one column of each window.
class GradOutputComputer {
 public:
  __device__ __forceinline__ GradOutputComputer(const ComputedGradOutput& computed, char* stages)
      : computed_(computed), stages_(reinterpret_cast<Stage*>(stages)) {}

  __device__ __forceinline__ void seek(int64_t, const Window& window, int64_t cols, int) {
    rows_.load(computed_.own, [&](int h) { return window.first_row + min(sum_row(2 * h), window.rows - 1); });
    next_col_ = int(window.first_col) + threadIdx.x % kWarp;
    last_col_ = int(cols) - 1;
  }

  __device__ __forceinline__ void copy() {
    const SideRows<float>& other = computed_.other;
    const int64_t col = min(next_col_, last_col_);
    Stage& stage = stages_[copy_stage_];
    if (other.values) copy_async(shared_address(stage.values + own_place()), other.values + col * other.value_stride);
    if (other.offsets) {
      const float* const offsets = other.offsets + col * other.offset_stride;
      copy_async(shared_address(stage.offsets + own_place()), offsets);
      if (other.is_normalised) copy_async(shared_address(stage.sums + own_place()), offsets + 1);
    }
    next_col_ += kWarp;
    copy_stage_ ^= 1;
  }

  // Out-of-bounds columns get 0, and out-of-bounds rows get garbage.
  __device__ __forceinline__ void compute(OwnPairs<float, 8>& grad_outputs, const OwnPairs<float, 8>& distances,
                                          const Window& window) const {
    Stage& stage = stages_[read_stage_];
    if (computed_.other.is_normalised) {
      stage.values[own_place()] = normalised(stage.values[own_place()], stage.sums[own_place()]);
      __syncwarp();
    }
    SideTerms<8> cols;  // the profile reads only the arrays that were copied
#pragma unroll
    for (int e = 0; e < 8; e += 4) {
      load_vector<4>(cols.values + e, stage.values + threadIdx.x % 4 * 8 + e);
      load_vector<4>(cols.offsets + e, stage.offsets + threadIdx.x % 4 * 8 + e);
    }
    computed_.fill(grad_outputs, distances, rows_, cols);
    if (const int last = last_col_ - int(window.first_col); last < kWarp - 1) {
      for_each_pair<2, 8>([&](int h, int e) {
        if (own_column(e) > last) grad_outputs[h][e] = 0;
      });
    }
  }

  __device__ __forceinline__ void advance() { read_stage_ ^= 1; }

 private:
  struct alignas(plan::kVectorBytes) Stage {
    float values[kWarp], offsets[kWarp], sums[kWarp];
  };
  static_assert(sizeof(Stage) == plan::kComputedWindowBytes && plan::step_rows(plan::Format::fp16x3) == kWarp);

  // The columns that a thread reads are adjacent.
  static __device__ __forceinline__ int own_place() { return threadIdx.x % 4 * 8 + threadIdx.x % kWarp / 4; }

  const ComputedGradOutput& computed_;
  Stage* const stages_;
  SideTerms<2> rows_;
  int next_col_, last_col_, read_stage_ = 0, copy_stage_ = 0;
};

}  // namespace cdist::cuda
