// Long sums, kept in memory between runs as a total and its rounding error (see compensated_add in core/real.h).
#pragma once

#include "simd/vector.h"

namespace cdist::cpu::CDIST_INSTRUCTION_SET {

// The position of a run in its sum. The first reads no state, and the last leaves the whole sum in the totals.
struct RunPlace {
  bool first, last;
};

template <class T>
CDIST_INLINE Vector<T> resume_run(RunPlace place, const T* run) {
  return place.first ? Vector<T>{} : load(run);
}

template <bool kAdds, class T>
CDIST_INLINE void end_run(RunPlace place, Vector<T> sum, T* total, T* run) {
  if constexpr (kAdds) {
    Vector<T> earlier = resume_run(place, total);
    if (place.last) return store(total, earlier + sum);
    compensated_add_lanes(earlier, sum);
    store(total, earlier);
  }
  store(place.last ? total : run, sum);
}

}  // namespace cdist::cpu::CDIST_INSTRUCTION_SET
