// Which rows of each matrix in a batch are real. Kernels ask here, so they need not know how the batch is stored.
#pragma once

#include "core/compiler.h"

namespace cdist {

struct Segments {
  const int64_t* lengths = nullptr;  // a padded batch: one for each matrix, not yet clamped. Null for a dense batch.
  int64_t first_row = 0;             // the rows that the kernels see start here, if they are given a chunk

  CDIST_INLINE bool is_dense() const { return lengths == nullptr; }

  // How many of the `count` rows from `first` on are real. The result is not positive if none is.
  CDIST_INLINE int64_t real_rows(int64_t batch, int64_t first, int64_t count) const {
    return lengths ? min(max<int64_t>(lengths[batch], 0) - first_row - first, count) : count;
  }

  // The same segments, as a chunk that starts at this matrix and row sees them.
  CDIST_INLINE Segments from(int64_t batch, int64_t row) const {
    return {lengths ? lengths + batch : nullptr, first_row + row};
  }
};

}  // namespace cdist
