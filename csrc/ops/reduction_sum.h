// One result of a reduction, added up from chunks of pairs.
#pragma once

#include "ops/context.h"
#include "ops/reduction_terms.h"

namespace cdist::ops {

// Its terms have the sizes (..., rows of `side`, channels), and are summed wherever the tensor has size 1.
struct ReductionOutput {
  Summand summand;
  int side;
  TensorView tensor;  // contiguous
  int64_t channels;
  void* logarithms = nullptr;  // see Accumulation

  bool reads_weights() const { return summand == Summand::gradient || summand == Summand::moment; }
  // For a dimension of the pairs, which have this rank.
  bool sums_over(size_t d, size_t rank) const {
    if (d + 2 < rank) return tensor.size(rank - 1 - d) == 1;
    return d != rank - 2 + side || tensor.size(1) == 1;
  }
};

// The matrices of one chunk. A fused kernel needs neither, and a gradient that the backend fuses needs no weights.
struct ChunkMatrices {
  const TensorView *distances = nullptr, *weights = nullptr;
};

// Takes the chunks of a region in row-major order, and writes each entry of the output after its last term.
class ReductionSum {
 public:
  ReductionSum(const Context& context, const ReductionTensors& tensors, const ReductionOutput& output,
               const Block& region, const Sizes& chunk_sizes, Range channels, int64_t partials_capacity);

  // The float64 totals that it may allocate.
  int64_t count_totals() const { return count_of(total_sizes_); }
  bool reads_weights() const { return output_.reads_weights(); }
  void add(const Block& chunk, ChunkMatrices matrices);

 private:
  // Part of a chunk, with few enough rows and channels that its partial results fit.
  struct Piece {
    const Block& chunk;
    Block pairs;
    Range channels;
  };

  void add_row_sums(Piece piece, const TensorView* matrix);
  void add_cdist_gradient(const Piece& piece, ChunkMatrices matrices);
  void produce(const Piece& piece, int64_t splits, const std::function<void(void*)>& write_partials);
  TensorView totals_of(const Piece& piece);

  const Context& context_;
  const ReductionTensors& tensors_;
  const ReductionOutput output_;
  const Block region_;
  const Range channels_;
  const int64_t partials_capacity_;
  // Chunks never come back to an earlier place in this many leading dimensions, so one chunk's totals are enough there.
  size_t passing_dims_ = 0;
  Sizes total_sizes_;
  Array totals_{};
};

// Equal pieces of at most `maximum`, in whole tiles of the GEMMs where there is room for one.
int64_t even_piece(int64_t length, int64_t maximum);

// Writes the sum of no terms.
void write_empty_sum(const Context& context, const ReductionOutput& output);

}  // namespace cdist::ops
