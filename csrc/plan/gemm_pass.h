// What the plans of all GEMM kernels share: when they apply, their pivots, their pipeline and their costs.
#pragma once

#include "plan/schedule.h"

namespace cdist::plan {

bool is_applicable(const Problem& problem, const Device& device, bool is_search = false);

Guards guards_for(Format format, const Problem& problem, const Device& device);

double pairs_per_sm(const Problem& problem, const Device& device);

// The time of one launch of assign_rows, for so many rows in each batch.
double assign_rows_ns(const Gemm& gemm, int64_t batches, int64_t rows, const Device& device);

// Gives the GEMM pivots, and returns the time that they are expected to add on ordinary data. `pivots_ns` is
// their cost if all batches use them.
double plan_pivots(Gemm& gemm, const Problem& problem, int64_t batches, double pivots_ns, double close_share,
                   const Device& device);

// The number of pipeline stages that fit in shared memory beside `other_bytes`, with this many blocks per SM.
int stages_within(const Device& device, int blocks_per_sm, int stage_bytes, int other_bytes);

// The time of a block's MMAs for one pipeline stage.
double stage_ns(Format format, const Device& device);

Pass gemm_pass(const Config& config, Format format, const Problem& problem);

Candidate finished(Candidate candidate, int64_t reserved, const Device& device, const Limits& limits);

// The setup that distance_gemm, row_sums_gemm and group_min_gemm share.
Pass tile_gemm_pass(const Config& config, Format format, const Problem& problem, const Device& device);

BlockTime tile_gemm_time(Format format, double read_ns, double epilogue_ns, const Device& device);

Candidate with_flags(const Pass& pass, const Device& device, const Limits& limits);

Candidate slowed_by(double extra_ns, Candidate candidate);

Format tile_format(const Problem& problem, bool allows_fp16);

}  // namespace cdist::plan
