#include "ops/reduction_sum.h"

#include "metrics/metrics.h"
#include "ops/describe.h"

namespace cdist::ops {
namespace {

Block relative_to(Block block, const Block& origin) {
  for (size_t d = 0; d < block.size(); ++d)
    block[d] = {block[d].begin - origin[d].begin, block[d].end - origin[d].begin};
  return block;
}

bool is_contiguous(const TensorView& view) {
  const TensorView packed{nullptr, view.dtype, view.sizes, contiguous_strides(view.sizes)};
  for (size_t d = 0; d < view.rank(); ++d) {
    if (view.stride(d) != packed.stride(d)) return false;
  }
  return true;
}

// The partials are contiguous, with the sizes (splits, sizes...). `part` is their block of the output.
Accumulation describe_accumulation(const ReductionOutput& output, const TensorView& part, const TensorView& totals,
                                   const Sizes& sizes, int64_t splits) {
  Accumulation job{};
  job.real = part.dtype;
  job.totals = static_cast<double*>(totals.data);
  job.output = part.data;
  job.is_logsumexp = output.summand == Summand::logsumexp;
  if (output.logarithms) {
    const int64_t bytes = static_cast<char*>(part.data) - static_cast<char*>(output.tensor.data);
    job.logarithms = static_cast<char*>(output.logarithms) + bytes / 2;
  }
  job.entries = job.terms = 1;
  job.summed[job.summed_rank++] = {1, 0};
  const auto sum_over = [&](int64_t size, int64_t stride) {
    Accumulation::SummedDim& inner = job.summed[job.summed_rank - 1];
    job.terms *= size;
    if (inner.size == 1) {
      inner = {size, stride};
    } else if (stride == inner.size * inner.stride) {
      inner.size *= size;
    } else if (size != 1) {
      job.summed[job.summed_rank++] = {size, stride};
    }
  };
  int64_t stride = 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const int64_t size = sizes[sizes.size() - 1 - d];
    if (part.size(d) == 1) {
      sum_over(size, stride);
    } else if (d > 0 || !job.is_logsumexp) {
      job.entries *= size;
      Accumulation::KeptDim* inner = job.kept_rank > 0 ? &job.kept[job.kept_rank - 1] : nullptr;
      if (inner && stride == inner->size * inner->partial_stride &&
          totals.stride(d) == inner->size * inner->total_stride &&
          part.stride(d) == inner->size * inner->output_stride) {
        inner->size *= size;
      } else {
        job.kept[job.kept_rank++] = {size, stride, totals.stride(d), part.stride(d)};
      }
    }
    stride *= size;
  }
  sum_over(splits, stride);
  return job;
}

}  // namespace

int64_t even_piece(int64_t length, int64_t maximum) {
  constexpr int64_t kTile = 128;
  if (length <= maximum) return length;
  const int64_t quantum = maximum >= kTile ? kTile : 1;
  return round_up(ceil_div(length, ceil_div(length, maximum / quantum * quantum)), quantum);
}

ReductionSum::ReductionSum(const Context& context, const ReductionTensors& tensors, const ReductionOutput& output,
                           const Block& region, const Sizes& chunk_sizes, Range channels, int64_t partials_capacity)
    : context_(context),
      tensors_(tensors),
      output_(output),
      region_(region),
      channels_(channels),
      partials_capacity_(partials_capacity) {
  Block live = region;
  for (size_t& d = passing_dims_; d < region.size(); ++d) {
    if (output.sums_over(d, region.size()) && chunk_sizes[d] < region[d].size()) break;
    live[d].end = min(live[d].end, live[d].begin + chunk_sizes[d]);
  }
  total_sizes_ = block_of(output.tensor, side_block(live, output.side, channels)).sizes;
}

void ReductionSum::add(const Block& chunk, ChunkMatrices matrices) {
  const size_t rank = chunk.size();
  const Block terms = side_block(chunk, output_.side, channels_);
  Sizes piece_sizes = block_sizes(sizes_of(terms), partials_capacity_);
  piece_sizes[rank - 2] = even_piece(terms[rank - 2].size(), piece_sizes[rank - 2]);
  for_each_block(terms, piece_sizes, [&](const Block& block) {
    Piece piece{chunk, block, block.back()};
    piece.pairs[rank - 2 + output_.side] = block[rank - 2];
    piece.pairs[rank - 1 - output_.side] = chunk[rank - 1 - output_.side];
    if (reads_weights() && matrices.weights && !tensors_.per_feature()) return add_cdist_gradient(piece, matrices);
    add_row_sums(piece, reads_weights() && matrices.weights ? matrices.weights : matrices.distances);
  });
}

void ReductionSum::add_row_sums(Piece piece, const TensorView* matrix) {
  const auto describe_piece = [&] {
    const Range features = reads_weights() && matrix ? piece.channels : Range{0, tensors_.features()};
    const bool is_by_value = output_.summand == Summand::value || output_.summand == Summand::scale_derivative;
    const Range values = is_by_value ? piece.channels : Range{0, tensors_.value_count()};
    const TensorView part = matrix ? block_of(*matrix, relative_to(piece.pairs, piece.chunk)) : TensorView{};
    PairTerms terms = describe_terms(tensors_, piece.pairs, features, values, matrix ? &part : nullptr);
    if (output_.side == 1) terms = transposed(terms);
    if (output_.summand == Summand::value) terms.own.values.data = nullptr;
    if (output_.summand == Summand::logsumexp) terms.own.offsets.data = terms.own.values.data = nullptr;
    return RowSums{terms, output_.summand, terms.cols, nullptr};
  };
  RowSums job = describe_piece();
  const int64_t split_length = context_.backend.split_length(job, context_.limits);
  const int64_t max_splits = partials_capacity_ / (job.terms.batches * job.terms.rows * job.channels());

  Range& cols = piece.pairs[piece.pairs.size() - 1 - output_.side];
  const Range all = cols;
  const int64_t step = min(max_splits, ceil_div(all.size(), split_length)) * split_length;
  for (int64_t begin = all.begin; begin < all.end; begin += step) {
    cols = {begin, min(begin + step, all.end)};
    if (cols.size() < all.size()) job = describe_piece();
    job.split_length = min(split_length, cols.size());
    produce(piece, job.splits(), [&](void* partials) {
      job.output = partials;
      context_.backend.sum_rows(job, context_.limits);
    });
  }
}

void ReductionSum::add_cdist_gradient(const Piece& piece, ChunkMatrices matrices) {
  const Sizes sizes = sizes_of(piece.pairs);
  const auto points_of = [&](int side) {
    return with_batch_of(block_of(tensors_.points[side], side_block(piece.pairs, side, piece.channels)), sizes);
  };
  const Block place = relative_to(piece.pairs, piece.chunk);
  const TensorView distances = block_of(*matrices.distances, place), weights = block_of(*matrices.weights, place);
  // The GEMM's guard holds only for whole rows.
  Options options{tensors_.metric, piece.channels.size() == tensors_.features(), false};
  options.metric.squared = false;
  const bool reads = gradient_reads_distances(MetricInType{options.metric, weights.dtype});
  const Problem problem =
      simplified(describe({points_of(0), points_of(1)}, reads ? &distances : nullptr, &weights, options));
  produce(piece, 1, [&](void* partials) {
    Gradient gradients[2] = {};
    gradients[output_.side] = {partials, weights.dtype};
    context_.backend.backward(problem, gradients[0], gradients[1], context_.limits);
  });
}

void ReductionSum::produce(const Piece& piece, int64_t splits, const std::function<void(void*)>& write_partials) {
  const size_t rank = region_.size();
  const bool sums_channels = output_.tensor.size(0) == 1;
  bool is_first = !sums_channels || piece.channels.begin == channels_.begin;
  bool is_last = !sums_channels || piece.channels.end == channels_.end;
  for (size_t d = 0; d < rank; ++d) {
    if (!output_.sums_over(d, rank)) continue;
    is_first &= piece.pairs[d].begin == region_[d].begin;
    is_last &= piece.pairs[d].end == region_[d].end;
  }
  const Block block = side_block(piece.pairs, output_.side, piece.channels);
  const Sizes sizes = sizes_of(block);
  const TensorView part = block_of(output_.tensor, block);
  if (is_first && is_last && splits == 1 && part.sizes == sizes && is_contiguous(part) && !output_.logarithms)
    return write_partials(part.data);

  const Array partials = context_.allocator.allocate({splits * count_of(sizes)}, part.dtype);
  write_partials(partials.data);
  Accumulation job = describe_accumulation(output_, part, totals_of(piece), sizes, splits);
  job.partials = partials.data;
  job.is_first = is_first;
  job.is_last = is_last;
  context_.backend.accumulate(job, context_.limits);
}

TensorView ReductionSum::totals_of(const Piece& piece) {
  if (!totals_.data) totals_ = context_.allocator.allocate(total_sizes_, Dtype::float64);
  Block origin = region_;
  std::copy_n(piece.chunk.begin(), passing_dims_, origin.begin());
  return block_of(totals_, relative_to(side_block(piece.pairs, output_.side, piece.channels),
                                       side_block(origin, output_.side, channels_)));
}

void write_empty_sum(const Context& context, const ReductionOutput& output) {
  TensorView no_totals = output.tensor;
  no_totals.data = nullptr;
  Accumulation job = describe_accumulation(output, output.tensor, no_totals, output.tensor.sizes, 0);
  job.is_first = job.is_last = true;
  context.backend.accumulate(job, context.limits);
}

}  // namespace cdist::ops
