// Planner overrides for the tests, which must reach every kernel with small inputs.
#pragma once

#include <optional>

namespace cdist {

struct Switches {
  bool prefers_gemm = false;   // use the GEMM, and in a search group_min_tiles, whenever they apply
  bool unguarded = false;      // every pair passes the GEMM's guard
  int num_sms = 0;             // if nonzero, plan for this many SMs; a small number favours large tiles
  std::optional<bool> pivots;  // if set, whether the GEMM uses sampled pivots, whatever the sizes and the data
  std::optional<bool> tree;    // if set, whether a search that can use a tree does
  bool merges_runs = false;    // a long list is merged from sorted runs if it can be
};

inline Switches switches;

// If set, plans are made as if the GPU had these properties of another card.
struct PretendedCard {
  int capability, threads_per_sm, shared_bytes_per_sm, float64_slowdown;
};

inline std::optional<PretendedCard> pretended_card;

}  // namespace cdist
