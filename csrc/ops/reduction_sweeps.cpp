#include "ops/reduction_sweeps.h"

#include <cmath>

#include "ops/distance_chunks.h"

namespace cdist::ops {
namespace {

using Outputs = std::vector<ReductionOutput>;

bool reads_weights(const ReductionOutput& output) { return output.reads_weights(); }

class Sweeps {
 public:
  // Three quarters of the workspace go to a chunk's matrices, the totals and the partial results, as 4 : 3 : 1. The
  // matrices also get what the totals cannot use. Without matrices, their part goes to the stages.
  Sweeps(const Context& outer, const ReductionTensors& tensors, bool has_matrices)
      : bytes_(min(3 * outer.share_of_workspace(4), outer.share_of_workspace(1))),
        context_(outer.without(has_matrices ? bytes_ : bytes_ - bytes_ / 2)),
        tensors_(tensors),
        rank_(tensors.pairs.size()),
        totals_capacity_(bytes_ / 8 * 3 / sizeof(double)),
        partials_capacity_(bytes_ / 8 / size_of(tensors.scale.dtype)) {}

  bool fuses_wide_rows(const ReductionOutput& output, const Sizes& sizes, const TensorView* distances) const {
    PairTerms terms =
        describe_terms(tensors_, whole(sizes), {0, tensors_.features()}, {0, tensors_.value_count()}, distances);
    if (output.side == 1) terms = transposed(terms);
    return context_.backend.fuses_wide_rows({terms, output.summand, terms.cols, output.tensor.data}, context_.limits);
  }

  // Each output takes its own pass over the pairs, and a chunk is as much of it as has room for totals.
  void run_fused(const ReductionOutput& output) const {
    Sizes own(rank_), chunk_sizes = tensors_.pairs;
    for (size_t d = 0; d < rank_; ++d) own[d] = output.tensor.size(rank_ - 1 - d);
    // A GEMM packs its rows again for each round of partial results, so those must have room for many splits.
    constexpr int64_t kGemmSplits = 16;
    const bool is_wide = tensors_.features() > kMaxFusedFeatures;
    own = block_sizes(own, is_wide ? partials_capacity_ / kGemmSplits : totals_capacity_);
    for (size_t d = 0; d < rank_; ++d) {
      if (!output.sums_over(d, rank_)) chunk_sizes[d] = own[min(d, rank_ - 2)];
    }
    for_each_region(output, chunk_sizes, [&](const Block& region, ReductionSum& sum) { sum.add(region, {}); });
  }

  // All sweeps cut the pairs alike, so each sees the same bits of a distance.
  void run_chunked(Outputs outputs) {
    // The gradient GEMMs pack the rows of both sides for each chunk, and a square has the fewest for its size.
    const bool has_gradients = std::any_of(outputs.begin(), outputs.end(), reads_weights);
    Sizes chunk_sizes = choose_chunks(outputs, 1, has_gradients && outputs[0].summand != Summand::logsumexp);
    maps_weights_ = std::any_of(outputs.begin(), outputs.end(),
                                [&](const ReductionOutput& output) { return needs_weights(output, chunk_sizes); });
    if (maps_weights_) chunk_sizes = choose_chunks(outputs, 2, false);
    const Block all = whole(tensors_.pairs);
    const auto run_alone = [&](const ReductionOutput& output) {
      for_each_region(output, chunk_sizes,
                      [&](const Block& region, ReductionSum& sum) { sweep(region, chunk_sizes, &sum, &sum + 1); });
    };
    // A chunk of whole rows can give their logsumexp and use it at once.
    if (outputs[0].summand == Summand::logsumexp && chunk_sizes.back() < tensors_.pairs.back()) {
      run_alone(outputs[0]);
      outputs.erase(outputs.begin());
    }
    std::vector<ReductionSum> together;
    together.reserve(outputs.size());
    Outputs left;
    int64_t totals = 0;
    for (const ReductionOutput& output : outputs) {
      together.push_back(sum_of(output, all, chunk_sizes, {0, output.channels}));
      if (totals + together.back().count_totals() <= totals_capacity_) {
        totals += together.back().count_totals();
      } else {
        together.pop_back();
        left.push_back(output);
      }
    }
    if (!together.empty()) sweep(all, chunk_sizes, together.data(), together.data() + together.size());
    together.clear();
    for (const ReductionOutput& output : left) run_alone(output);
  }

 private:
  static constexpr int64_t kMinSide = 64;

  // Whether a matrix of weights must be written for this output. The backend can fuse only the gradients of whole rows.
  bool needs_weights(const ReductionOutput& output, const Sizes& chunk_sizes) const {
    if (!reads_weights(output)) return false;
    const bool has_whole_rows = tensors_.features() <= min(partials_capacity_, totals_capacity_ / kMinSide);
    if (tensors_.per_feature() || tensors_.metric.p != 2 || !has_whole_rows) return true;
    // The backend only plans, so any address will do.
    const TensorView distances{output.tensor.data, tensors_.scale.dtype, chunk_sizes, contiguous_strides(chunk_sizes)};
    return !fuses_wide_rows(output, chunk_sizes, &distances);
  }

  ReductionSum sum_of(const ReductionOutput& output, const Block& region, const Sizes& chunk_sizes,
                      Range channels) const {
    return {context_, tensors_, output, region, chunk_sizes, channels, partials_capacity_};
  }

  // A region is one chunk wide in the dimensions that the output keeps, and whole in those that it sums.
  void for_each_region(const ReductionOutput& output, const Sizes& chunk_sizes,
                       const std::function<void(const Block&, ReductionSum&)>& visit) const {
    Sizes region_sizes = chunk_sizes;
    int64_t kept = 1;
    for (size_t d = 0; d < rank_; ++d) {
      if (output.sums_over(d, rank_)) region_sizes[d] = tensors_.pairs[d];
      kept *= output.sums_over(d, rank_) ? 1 : chunk_sizes[d];
    }
    const int64_t step = output.tensor.size(0) == 1 ? output.channels : totals_capacity_ / kept;
    for_each_block(whole(tensors_.pairs), region_sizes, [&](const Block& region) {
      for (int64_t begin = 0; begin < output.channels; begin += step) {
        ReductionSum sum = sum_of(output, region, chunk_sizes, {begin, min(begin + step, output.channels)});
        visit(region, sum);
      }
    });
  }

  // Whole rows if enough of them fit to keep a GEMM busy, or else squares. Neither side may outgrow its totals. Squares
  // need totals for both sides, and are not preferred if that would take a second sweep.
  Sizes choose_chunks(const Outputs& outputs, int matrices, bool prefers_squares) const {
    constexpr int64_t kMinWholeRows = 512;
    int64_t channels[2] = {1, 1}, totals = 0;
    for (const ReductionOutput& output : outputs) {
      channels[output.side] = max(channels[output.side], output.tensor.size(0));
      totals = min(totals + count_of(output.tensor.sizes), totals_capacity_);
    }
    const int64_t matrix_bytes = (bytes_ / 2 + (totals_capacity_ - totals) * int64_t{sizeof(double)}) / matrices;
    const int64_t capacity =
        min(matrix_bytes, context_.backend.traits().max_chunk_bytes) / size_of(tensors_.scale.dtype);
    const int64_t max_rows = max(totals_capacity_ / channels[0], kMinSide);
    const int64_t max_cols = max(totals_capacity_ / channels[1], kMinSide);
    const int64_t m = tensors_.pairs[rank_ - 2], n = tensors_.pairs[rank_ - 1];
    const bool has_whole_rows = n <= capacity / kMinWholeRows && !(prefers_squares && totals < totals_capacity_);
    const int64_t wanted_cols = has_whole_rows ? n : max(int64_t(std::sqrt(capacity)), capacity / m);
    const int64_t cols = even_piece(n, min(wanted_cols, max_cols));
    const int64_t rows = even_piece(m, min(capacity / cols, max_rows));
    const int64_t batches = min(capacity / (rows * cols), min(max_rows / rows, max_cols / cols));
    Sizes sizes = block_sizes(Sizes(tensors_.pairs.begin(), tensors_.pairs.end() - 2), batches);
    sizes.insert(sizes.end(), {rows, cols});
    return sizes;
  }

  Array map_pairs(const Block& chunk, const TensorView* distances) const {
    Array result = context_.allocator.allocate(sizes_of(chunk), tensors_.scale.dtype);
    const Range features{0, tensors_.features()}, values{0, tensors_.value_count()};
    context_.backend.map_pairs({describe_terms(tensors_, chunk, features, values, distances), result.data},
                               context_.limits);
    return result;
  }

  // The sums that read weights come last, since making those may overwrite the distances.
  void sweep(const Block& region, const Sizes& chunk_sizes, ReductionSum* begin, ReductionSum* end) const {
    const auto consume = [&](const Block& chunk, const TensorView& distances) {
      Array weights{};
      for (ReductionSum* sum = begin; sum != end; ++sum) {
        if (maps_weights_ && sum->reads_weights() && !weights.data) weights = map_pairs(chunk, &distances);
        sum->add(chunk, {&distances, weights.data ? &weights : nullptr});
      }
    };
    if (tensors_.per_feature()) {
      return for_each_block(region, chunk_sizes,
                            [&](const Block& chunk) { consume(chunk, map_pairs(chunk, nullptr)); });
    }
    const Operands operands{with_batch_of(tensors_.points[0], tensors_.pairs), tensors_.points[1]};
    for_each_distance_chunk(context_, operands, {tensors_.metric, true, false}, region, chunk_sizes,
                            [&](const DistanceChunk& chunk) { consume(chunk.block, chunk.distances); });
  }

  const int64_t bytes_;
  const Context context_;
  const ReductionTensors& tensors_;
  const size_t rank_;
  const int64_t totals_capacity_, partials_capacity_;
  bool maps_weights_ = false;
};

}  // namespace

bool is_fused(const ReductionTensors& tensors, const Outputs& outputs) {
  // Other distances need the rescaling of cdist's kernels to stay in range.
  const bool reads_squares = tensors.profile != Profile::exponential || tensors.metric.squared;
  return reads_squares && tensors.features() <= kMaxFusedFeatures &&
         (tensors.value_count() <= kMaxFusedValues || std::none_of(outputs.begin(), outputs.end(), reads_weights));
}

void fill_outputs(const Context& context, const ReductionTensors& tensors, Outputs outputs) {
  const auto is_empty = [](const ReductionOutput& output) { return output.tensor.is_empty(); };
  outputs.erase(std::remove_if(outputs.begin(), outputs.end(), is_empty), outputs.end());
  if (outputs.empty()) return;
  if (count_of(tensors.pairs) == 0 || tensors.value_count() == 0) {
    for (const ReductionOutput& output : outputs) write_empty_sum(context, output);
    return;
  }
  const Sweeps fused(context, tensors, false);
  if (is_fused(tensors, outputs) ||
      (outputs.size() == 1 && fused.fuses_wide_rows(outputs[0], tensors.pairs, nullptr))) {
    for (const ReductionOutput& output : outputs) fused.run_fused(output);
  } else {
    std::stable_partition(outputs.begin(), outputs.end(), [](const auto& output) { return !reads_weights(output); });
    Sweeps(context, tensors, true).run_chunked(outputs);
  }
}

}  // namespace cdist::ops
