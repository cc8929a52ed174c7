// Tells kernels which rows of each matrix are real and which are padding, so they need not know how a batch is stored.
#pragma once

#include "core/compiler.h"

namespace cdist {

struct Segments {
  const int64_t* lengths = nullptr;  // one per matrix of a padded batch, not yet clamped; null for a dense batch

  CDIST_INLINE bool is_dense() const { return lengths == nullptr; }

  // How many of the `count` rows from `first` on are real. The result is not positive if none is.
  CDIST_INLINE int64_t real_rows(int64_t batch, int64_t first, int64_t count) const {
    return lengths ? min(max<int64_t>(lengths[batch], 0) - first, count) : count;
  }
};

}  // namespace cdist
