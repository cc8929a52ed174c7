// The stages that operations are made of. Each plans its work, allocates a workspace within the limits, and runs.
#pragma once

#include "core/copy.h"
#include "core/edges.h"
#include "core/reduction.h"
#include "core/search.h"
#include "core/spatial_stages.h"
#include "core/tensor.h"

namespace cdist {

// Every stage writes all elements of its results, for any sizes.
class Backend : public SpatialStages {
 public:
  struct Traits {
    int64_t min_workspace_bytes;  // the workspace that a stage needs, whatever the problem size
    bool has_gemm;
    int64_t max_chunk_bytes;  // a larger chunk of a reduction's distances would be no faster
  };

  virtual Traits traits() const = 0;
  virtual void copy(const Copies& copies, const Limits& limits) = 0;
  // The results are final values. By cosine, the points are unit rows.
  virtual void forward(const Problem& problem, const Limits& limits) = 0;
  // Returns false, and does nothing, if the problem has no distances and the best kernel would read them.
  virtual bool backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits) = 0;
  virtual void normalize(const Normalization& job, const Limits& limits) = 0;
  virtual void finish(const Finishing& job, const Limits& limits) = 0;
  // The size of Problem::packed_y, or 0 if this y does without one.
  virtual int64_t packed_bytes(const Problem& problem, PackedFor use) const = 0;
  // Fills problem.packed_y, for one matrix that is both x and y.
  virtual void pack_rows(const Problem& problem, PackedFor use, const Limits& limits) = 0;
  // Whether search should take this job, which has Problem::normalizes_y. That saves a pass over y if x has few rows.
  virtual bool fuses_normalizing(const Search& search, const Limits& limits) = 0;
  virtual void search(const Search& search, const Limits& limits) = 0;
  virtual EdgeCapacity edge_capacity(const EdgeVjp& vjp, const Limits& limits) = 0;
  virtual void edge_backward(const EdgeVjp& vjp, const EdgeChunk& chunk, const Limits& limits) = 0;
  // Whether sum_rows should take a job that only a GEMM can: rows of over kMaxFusedFeatures without a matrix, or their
  // gradient from a matrix of Euclidean distances. It then takes any block of the job's pairs.
  virtual bool fuses_wide_rows(const RowSums&, const Limits&) { return false; }
  // The RowSums::split_length that suits the job, which sum_rows must not be given more than.
  virtual int64_t split_length(const RowSums& job, const Limits& limits) = 0;
  virtual void sum_rows(const RowSums& job, const Limits& limits) = 0;
  virtual void map_pairs(const PairMap& job, const Limits& limits) = 0;
  virtual void accumulate(const Accumulation& job, const Limits& limits) = 0;

 protected:
  ~Backend() = default;
};

}  // namespace cdist
