// The packed operands that the packing kernels write to the workspace for the GEMM kernels.
#pragma once

#include "core/real.h"
#include "cuda/arch/launch.cuh"
#include "plan/gemm_shapes.h"

namespace cdist::cuda {

using plan::Format;

template <Format kFormat>
using RealOf = std::conditional_t<kFormat == Format::fp64, double, float>;

// A centred row equals `unit` times its packed values, and `norm` is its squared length. A row that is too large, too
// small or not finite is packed as zeros with a NaN norm, so all its pairs fail the guard.
template <class T>
struct alignas(2 * sizeof(T)) RowStats {
  T norm, unit;
};

// In backward, what a pair's distance must exceed, given the squared length of its centred row of y. It is NaN if that
// row could not be packed. A row that equals its pivot causes no cancellation, so any squared distance to it passes,
// even 0.
template <class T>
__device__ __forceinline__ T min_distance(T norm, T guard, bool squared) {
  if (squared) return norm == 0 ? T(-1) : guard * norm;
  return root(guard * norm) + RealTraits<T>::kMinNormal;
}

// What gradient_gemm needs to know of a row of y.
template <class T>
struct alignas(2 * sizeof(T)) ColumnStats {
  T min_distance, unit;
};

// A centred row can be packed if its largest coordinate is within this factor of 1. Then no norm, dot product or weight
// overflows or underflows.
template <class T>
inline constexpr T kModerate = sizeof(T) == 4 ? 0x1p40 : 0x1p400;

// The points on which rows are centred, for each batch of a launch's box: pivot 0, and perhaps the sampled pivots.
template <class T>
struct Centres {
  T* data;                   // [batch][pivot][feature]
  int features, batch_rows;  // the second is 0 if the batches share one centre
  int* close_pairs;          // null if there is only pivot 0
  int min_close_pairs;

  __device__ __forceinline__ bool uses_pivots(int64_t batch) const {
    return close_pairs && __ldg(close_pairs + batch) >= min_close_pairs;
  }
  __device__ __forceinline__ T* row(int64_t batch, int pivot) const {
    return data + (batch * batch_rows + pivot) * features;
  }
};

// One side of a launch's box. Each of its batches has `slots` rows, a whole number of tiles or steps. With 0
// slots, the batches share their rows.
template <class T>
struct Operand {
  RowStats<T>* stats;
  uint8_t* cells;      // the pivot of each row, in the batches that use pivots
  char* packed_tiles;  // forward: [batch][row tile][step]; backward, for y only: [batch][feature tile][step]
  int64_t slots;
  int tile_steps;

  // In forward, the packed tiles that hold a slot.
  CDIST_INLINE char* tiles_of(int64_t batch, int64_t slot) const {
    return packed_tiles + uint64_t(batch * slots + slot) / plan::kGemmTile * tile_steps * plan::kPackedTileBytes;
  }
};

template <class T>
struct Operands {
  Centres<T> centres;
  Operand<T> x, y;
};

// The memory that holds a GEMM's centres and pivots.
inline void* storage_of_centres(const Job& job) {
  return job.pass.gemm()->prepared ? job.problem().packed_y : job.workspace;
}

template <class T>
Operands<T> operands_of(const Job& job) {
  const plan::Gemm& gemm = *job.pass.gemm();
  const auto side = [&](const plan::PackedOperand& place) {
    return Operand<T>{place.stats.in<RowStats<T>>(job.workspace), place.cells.in<uint8_t>(job.workspace),
                      place.packed_tiles.in<char>(job.workspace), place.slots, gemm.tile_steps};
  };
  void* const storage = storage_of_centres(job);
  const auto& rows = gemm.prepared;
  const Centres<T> centres{(rows ? rows->centres : gemm.centres).template in<T>(storage), int(gemm.features),
                           rows          ? 0
                           : gemm.pivots ? plan::kPivots
                                         : 1,
                           gemm.pivots ? gemm.pivots->close_pairs.in<int>(storage) : nullptr,
                           gemm.pivots ? gemm.pivots->min_close_pairs : 0};
  if (!rows) return {centres, side(gemm.x), side(gemm.y)};
  const int64_t first = job.launch.origin.cols;
  Operand<T> y{rows->stats.in<RowStats<T>>(storage) + first, rows->cells.in<uint8_t>(storage) + first,
               rows->packed_tiles.in<char>(storage), 0, gemm.tile_steps};
  y.packed_tiles = y.tiles_of(0, first);
  return {centres, side(gemm.x), y};
}

// In backward, K counts steps of rows of y, and each summed batch starts a new step.
struct StepPlace {
  int64_t batch, col;

  __device__ __forceinline__ StepPlace(const Vjp& vjp, int64_t kept, int64_t step, int step_rows) {
    const int64_t per_matrix = (vjp.problem.cols + step_rows - 1) / step_rows,
                  passed = vjp.summed == 1 ? 0 : step / per_matrix;
    batch = kept * vjp.summed + passed;
    col = (step - passed * per_matrix) * step_rows;
  }
};

template <class Visit>
void with_format(const Job& job, Visit&& visit) {
  with_index<plan::kFormatCount>(int(job.pass.gemm()->format), [&](auto index) {
    visit(std::integral_constant<Format, Format(decltype(index)::value)>());
  });
}

}  // namespace cdist::cuda
