// For tests, which must reach every kernel with small inputs.
#pragma once

namespace cdist::plan {

struct Switches {
  bool prefers_gemm = false;  // and in a search, minima: whenever they can serve
  bool unguarded = false;     // the product trusts every pair
  int num_sms = 0;            // if not zero, plan for so many: few of them make large tiles pay
};

inline Switches switches;

}  // namespace cdist::plan
