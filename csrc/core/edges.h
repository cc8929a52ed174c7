// The backward of a search, as a sum over the edges that it found. An edge joins a row to one of its neighbours.
#pragma once

#include "core/problem.h"

namespace cdist {

// Neighbour lists of shape [batch][list][k]. The indices and distances are contiguous, and a negative index is no edge.
struct EdgeList {
  Batch batch;    // x's broadcast dimensions come first; the `distances` strides also apply to the indices
  int64_t lists;  // in each batch
  int64_t k;      // 0 if there are no lists
  const int64_t* indices;
  const void *distances, *grad_output;  // in the computing type; distances is null if the gradient does not read it
  int64_t grad_list_stride, grad_slot_stride;
  // The pairs of a radius search are incoming lists of one. Their rows of y are given here, and not by their places.
  const int64_t* owners;
  bool is_sorted;  // whether the indices rise, with the negative ones last
};

// The locations of one edge's inputs. The offsets count elements.
struct Edge {
  const EdgeList* source;
  bool is_outgoing;
  int64_t list, position, grad_output, y_matrix;

  // The rows that the edge joins. If its slot is empty, one of them is out of range.
  CDIST_INLINE int64_t x_row() const { return is_outgoing ? list : source->indices[position]; }
  CDIST_INLINE int64_t y_row() const {
    const int64_t* const rows = is_outgoing ? source->indices : source->owners;
    return rows ? rows[position] : list;
  }
};

// gradient[m, i, :] sums the terms of all edges that touch row i of matrix m of x, in the `summed` batches that share
// that matrix. Outgoing edges are in the lists of x's own rows, and incoming edges are in those of y's rows.
//
// Edges that are not grouped by row of x are transposed by a stable sort: the incoming ones always, and the outgoing
// ones if a row has too many for one thread. Each matrix numbers the edges that it sorts from 0, outgoing ones first.
//
// At most one side has scalings. If that is x, the terms are those of metrics/cosine_gradient.h.
struct EdgeVjp {
  MetricSpec metric;
  Dtype real;
  Points x, y;
  int64_t matrices, summed, rows, cols, features;
  EdgeList outgoing, incoming;
  bool sorts_outgoing;
  Gradient gradient;

  CDIST_INLINE int64_t out_degree() const { return summed * outgoing.k; }
  CDIST_INLINE int64_t sorted_outgoing() const { return sorts_outgoing ? rows * out_degree() : 0; }
  CDIST_INLINE int64_t sorted_edges() const { return sorted_outgoing() + summed * incoming.lists * incoming.k; }
  // Whether the sorted edges of a matrix are just one array of incoming lists, in their own order.
  CDIST_INLINE bool has_plain_lists() const { return summed == 1 && !sorts_outgoing && incoming.k <= INT32_MAX; }

  // The offset of a matrix of x. There must be a batch that uses it.
  CDIST_INLINE int64_t x_matrix(int64_t matrix) const { return outgoing.batch.offsets(matrix * summed).x; }

  // Edges are numbered by list, then by summed batch, then by slot.
  CDIST_INLINE Edge edge(bool is_outgoing, int64_t matrix, int64_t list, int64_t number) const {
    const EdgeList& source = is_outgoing ? outgoing : incoming;
    const int64_t passed = summed == 1 ? 0 : number / source.k, slot = number - passed * source.k;
    const BatchOffsets at = source.batch.offsets(matrix * summed + passed);
    return {&source,
            is_outgoing,
            list,
            at.distances + list * source.k + slot,
            at.grad_output + list * source.grad_list_stride + slot * source.grad_slot_stride,
            at.y};
  }

  CDIST_INLINE Edge sorted_edge(int64_t matrix, int64_t number) const {
    const bool is_outgoing = number < sorted_outgoing();
    if (!is_outgoing) number -= sorted_outgoing();
    const int64_t degree = summed * (is_outgoing ? outgoing.k : incoming.k);
    const int64_t list = degree == 1 ? number : number / degree;
    return edge(is_outgoing, matrix, list, number - list * degree);
  }

  // The place of a row among the scalings of its side. If such a side has several matrices, it is contiguous.
  CDIST_INLINE int64_t scaled_row(int64_t matrix_offset, int64_t row) const {
    return matrix_offset == 0 ? row : matrix_offset / features + row;
  }
  CDIST_INLINE const RowScaling* scaling_of(const Points& side, int64_t matrix_offset, int64_t row) const {
    return side.scalings ? side.scalings + scaled_row(matrix_offset, row) : nullptr;
  }

  CDIST_INLINE bool has_y_row(int64_t row) const { return uint64_t(row) < uint64_t(cols); }
};

// An edge in the transposed list. Both numbers count from the start of its chunk.
struct alignas(8) SortedEdge {
  uint32_t row, number;
};

// A box of the gradient, and a range of the sorted edges of each of its matrices.
struct EdgeChunk {
  int64_t first_matrix, matrices, first_row, rows, first_feature, features, first_edge, edges;
  // If a box takes several chunks, this holds its running sums as [row][feature][2] in the computing type: each total
  // and its compensation term. The first chunk also adds the outgoing edges that are not sorted.
  void* carry;
  bool is_first, is_last;

  CDIST_INLINE int64_t x_row(const EdgeVjp& vjp, int64_t matrix, uint32_t number) const {
    return vjp.sorted_edge(first_matrix + matrix, first_edge + number).x_row();
  }
  // The x_row of all edges of a matrix, or null unless the lists are plain.
  CDIST_INLINE const int64_t* x_rows(const EdgeVjp& vjp, int64_t matrix) const {
    if (!vjp.has_plain_lists()) return nullptr;
    return vjp.incoming.indices + vjp.incoming.batch.offsets(first_matrix + matrix).distances + first_edge;
  }
  // An edge whose row of x is outside the box sorts after all others.
  CDIST_INLINE SortedEdge entry(int64_t x_row, uint32_t number) const {
    return {uint32_t(x_row >= first_row ? min(x_row - first_row, rows) : rows), number};
  }
};

// The radix sort's digit is one byte of the row index.
inline constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

CDIST_INLINE int digit_of(SortedEdge entry, int place) { return entry.row >> (place * kDigitBits) & (kDigits - 1); }

CDIST_INLINE int digit_places(const EdgeChunk& chunk) {
  int places = 1;
  while (chunk.rows >> (places * kDigitBits)) ++places;
  return places;
}

struct EntryRange {
  int begin, end;
};

// Runs two binary searches in one loop, so that their load latencies overlap on a GPU.
CDIST_INLINE EntryRange range_of_row(const SortedEdge* entries, int count, uint32_t row) {
  int step = count > 0;
  while (step > 0 && step <= count / 2) step *= 2;
  EntryRange range{0, 0};
  for (; step > 0; step /= 2) {
    const uint32_t low = entries[min(range.begin + step, count) - 1].row;
    const uint32_t high = entries[min(range.end + step, count) - 1].row;
    if (low < row) range.begin = min(range.begin + step, count);
    if (high <= row) range.end = min(range.end + step, count);
  }
  return range;
}

// The largest chunk that a device can take within the limits.
struct EdgeCapacity {
  bool sorts_outgoing;
  int64_t edges;  // in all matrices of the chunk
  int64_t features;
};

inline constexpr int64_t kMaxChunkRows = int64_t{1} << 30;

}  // namespace cdist
