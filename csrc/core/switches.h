// For tests, which must reach every kernel with small inputs.
#pragma once

namespace cdist {

struct Switches {
  bool prefers_gemm = false;  // and in a search, group minima: whenever they apply
  bool unguarded = false;     // every pair passes the GEMM's guard
  int num_sms = 0;            // if not zero, plan for so many: few of them make large tiles pay
};

inline Switches switches;

}  // namespace cdist
