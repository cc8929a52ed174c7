// The sums and maps of core/reduction.h over the tiles of reduction_tile.h. Compiled once for each instruction set,
// under the same rules as kernels.cpp.
//
// A row's terms are added in runs of one tile, and each run goes to a compensated total. So a sum errs by at most
// kTileCols + 3 roundings of the sum of its terms' sizes.
#include "cpu/reduction_tile.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {
namespace {

// totals[channel, i] takes in step(sum, tile[j, i], channel, i, j) for each column j of the tile.
template <class T, class Step>
CDIST_NOINLINE void add_columns(const PairTile<T>& pairs, int64_t channels, RunPlace place, const Step step) {
  using V = Vector<T>;
  ReductionScratch<T>& scratch = pairs.scratch;
  const int64_t stride = pairs.stride, cols = pairs.cols.size();
  for_each_tile<4>(0, stride / kLanes<T>, [&](int64_t vector, auto vectors) CDIST_INLINE_LAMBDA {
    for_each_tile<2>(0, channels, [&](int64_t channel, auto count) CDIST_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value, kCount = decltype(count)::value;
      const auto lane = [&](int v) CDIST_INLINE_LAMBDA { return (vector + v) * kLanes<T>; };
      V sums[kCount][kVectors];
      for_each_cell<kCount, kVectors>([&](int c, int v) CDIST_INLINE_LAMBDA {
        sums[c][v] = resume_run(place, scratch.channel_runs + (channel + c) * stride + lane(v));
      });
      for (int64_t j = 0; j < cols; ++j) {
        for_each_cell<kVectors, kCount>([&](int v, int c) CDIST_INLINE_LAMBDA {
          sums[c][v] = step(sums[c][v], load(scratch.sums + j * stride + lane(v)), channel + c, lane(v), j);
        });
      }
      for_each_cell<kCount, kVectors>([&](int c, int v) CDIST_INLINE_LAMBDA {
        const int64_t at = (channel + c) * stride + lane(v);
        end_run<true>(place, sums[c][v], scratch.channel_totals + at, scratch.channel_runs + at);
      });
    });
  });
}

template <class T>
CDIST_INLINE void add_products(const PairTile<T>& pairs, Summand summand, Range channels, RunPlace place) {
  using V = Vector<T>;
  T* const squares = pairs.scratch.factors;
  fill_distances(pairs);
  if (summand == Summand::scale_derivative)
    memcpy(squares, pairs.scratch.sums, pairs.cols.size() * pairs.stride * sizeof(T));
  apply_profile(pairs);
  if (summand == Summand::scale_derivative) {
    pairs.transform([=](V slope, int64_t n)
                        CDIST_INLINE_LAMBDA { return slope * min(load(squares + n), splat(RealTraits<T>::kMax)); });
  }
  const Rows<T> values = pairs.other_values().sliced(channels);
  add_columns(pairs, channels.size(), place, [=](V sum, V term, int64_t e, int64_t, int64_t j) CDIST_INLINE_LAMBDA {
    return multiply_add(term, splat(values[j][e]), sum);
  });
}

template <class T>
CDIST_INLINE void add_differences(const PairTile<T>& pairs, Summand summand, Range features, RunPlace place) {
  using V = Vector<T>;
  ReductionScratch<T>& scratch = pairs.scratch;
  if (place.first) {
    pack_panel(pairs.points(pairs.own, pairs.rows, features), scratch.own_points);
    for (int64_t k = 0; k < features.size(); ++k) scratch.weights[k] = pairs.profile.weight(features.begin + k);
  }
  if (pairs.matrix) {
    read_matrix(pairs);
  } else {
    fill_distances(pairs);
    apply_profile(pairs);
    multiply_by_values(pairs);
  }
  const Rows<T> other = pairs.points(pairs.other, pairs.cols, features);
  const T *const own = scratch.own_points, *const weights = scratch.weights;
  const auto difference = [=](int64_t k, int64_t i, int64_t j) CDIST_INLINE_LAMBDA {
    return (load(own + i * other.features + k * kLanes<T>) - other[j][k]) * weights[k];
  };
  if (summand == Summand::gradient) {
    add_columns(pairs, features.size(), place, [=](V sum, V term, int64_t k, int64_t i, int64_t j) CDIST_INLINE_LAMBDA {
      return multiply_add(term, difference(k, i, j), sum);
    });
  } else {
    add_columns(pairs, features.size(), place, [=](V sum, V term, int64_t k, int64_t i, int64_t j) CDIST_INLINE_LAMBDA {
      const V t = difference(k, i, j);
      return multiply_add(term * t, t, sum);
    });
  }
}

// Channel 0 is the reference, and channel 1 the sum.
template <class T>
CDIST_NOINLINE void add_exponentials(const PairTile<T>& pairs, RunPlace place) {
  using V = Vector<T>;
  using Math = VectorMath<T>;
  ReductionScratch<T>& scratch = pairs.scratch;
  const ProfileConstants<T> profile = pairs.profile;
  const int64_t stride = pairs.stride, cols = pairs.cols.size();
  fill_distances(pairs);
  T* const biases = scratch.other_values;
  for (int64_t j = 0; j < cols; ++j) biases[j] = pairs.other.offset(pairs.cols.begin + j);
  for (int64_t i = 0; i < stride; i += kLanes<T>) {
    T *const tile = scratch.sums + i, *const total = scratch.channel_totals + stride + i;
    V reference = place.first ? splat(-RealTraits<T>::kMax) : load(scratch.channel_totals + i), largest = reference;
    for (int64_t j = 0; j < cols; ++j) {
      const V exponent = profile.template exponent<Math>(load(tile + j * stride), splat(biases[j]));
      store(tile + j * stride, exponent);
      largest = max(largest, exponent);
    }
    V sum = resume_run(place, scratch.channel_runs + i);
    if (const Mask<V> moves = largest - reference > T(kMaxExcess); any(moves)) {
      const V factor = moves ? natural_exp<Math>(reference - largest) : splat(T(1));
      reference = moves ? largest : reference;
      sum *= factor;
      store(total, resume_run(place, total) * factor);
    }
    store(scratch.channel_totals + i, reference);
    for (int64_t j = 0; j < cols; ++j) sum += natural_exp<Math>(load(tile + j * stride) - reference);
    end_run<true>(place, sum, total, scratch.channel_runs + i);
  }
}

template <class T>
CDIST_FLATTEN void sum_rows(const RowSumSchedule& schedule, Worker& worker, Range tasks) {
  const RowSums& job = schedule.job;
  const PairTerms& terms = job.terms;
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t digits = task;
    const Range channels = schedule.channels.take(digits), rows = schedule.rows.take(digits);
    const int64_t split = schedule.splits.take_index(digits), batch = digits;
    const Range cols = schedule.splits.at(split);
    PairTile<T> pairs(terms, batch, rows, job.summand != Summand::value, worker);
    for (int64_t j = cols.begin; j < cols.end; j += kTileCols) {
      if (worker.is_interrupted()) return;
      pairs.cols = {j, min<int64_t>(j + kTileCols, cols.end)};
      const RunPlace place{j == cols.begin, pairs.cols.end == cols.end};
      if (job.summand == Summand::logsumexp) {
        add_exponentials(pairs, place);
      } else if (job.is_by_feature()) {
        add_differences(pairs, job.summand, channels, place);
      } else {
        add_products(pairs, job.summand, channels, place);
      }
    }

    const int64_t width = job.channels();
    T* const output = static_cast<T*>(job.output) + (split * terms.batches + batch) * terms.rows * width;
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      const T factor = pairs.profile.final_factor(job.summand, channel, true);
      const T* const totals = pairs.scratch.channel_totals + (channel - channels.begin) * pairs.stride;
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const T sum = totals[i - rows.begin] * factor;
        output[i * width + channel] =
            job.summand == Summand::scale_derivative ? sum * pairs.own.value(i, channel) : sum;
      }
    }
  }
}

template <class T>
CDIST_FLATTEN void map_pairs(const PairMapSchedule& schedule, Worker& worker, Range tasks) {
  using V = Vector<T>;
  const PairTerms& terms = schedule.terms;
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task) {
    int64_t digits = task;
    const Range rows = schedule.rows.take(digits), cols = schedule.cols.take(digits);
    const int64_t batch = digits;
    PairTile<T> pairs(terms, batch, rows, true, worker);
    pairs.cols = cols;
    fill_distances(pairs);
    if (pairs.matrix) {
      apply_profile(pairs);
      multiply_by_values(pairs);
    }
    const ProfileConstants<T> profile = pairs.profile;
    const bool needs_distances = pairs.matrix && !terms.per_feature, squared = terms.squared;
    for (int64_t j = cols.begin; j < cols.end; ++j) {
      const T* const line = pairs.scratch.sums + (j - cols.begin) * pairs.stride;
      T* const output = static_cast<T*>(schedule.output) + (batch * terms.cols + j) * terms.rows + rows.begin;
      for (int64_t i = 0; i < rows.size(); i += kLanes<T>) {
        V result = load(line + i);
        if (needs_distances) {
          T* const stored = const_cast<T*>(pairs.matrix) + j * terms.matrix_col_stride + rows.begin + i;
          V distance = load_up_to(stored, rows.size() - i);
          if (squared) store_up_to(stored, distance = square_root(distance), rows.size() - i);
          result = profile.template distance_derivative<VectorMath<T>>(result, distance, squared);
        }
        store_up_to(output + i, result, rows.size() - i);
      }
    }
  }
}

void sum_rows_by_type(const RowSumSchedule& schedule, Worker& worker, Range tasks) {
  (schedule.job.terms.real == Dtype::float64 ? sum_rows<double> : sum_rows<float>)(schedule, worker, tasks);
}

void map_pairs_by_type(const PairMapSchedule& schedule, Worker& worker, Range tasks) {
  (schedule.terms.real == Dtype::float64 ? map_pairs<double> : map_pairs<float>)(schedule, worker, tasks);
}

}  // namespace

const ReductionKernels kReductionKernels{{sum_rows_by_type, nullptr}, {map_pairs_by_type, nullptr}};

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
