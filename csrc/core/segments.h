// Tells kernels which rows of each matrix are real and which are padding, so they need not know how a batch is stored.
#pragma once

#include "core/compiler.h"

namespace cdist {

struct Segments {
  const int64_t* lengths = nullptr;  // one per matrix of a padded batch, not yet clamped; null for a dense batch
  int64_t first_row = 0;             // the index of the kernels' row 0, if they are given a chunk

  CDIST_INLINE bool is_dense() const { return lengths == nullptr; }

  // How many of the `count` rows from `first` on are real. The result is not positive if none is.
  CDIST_INLINE int64_t real_rows(int64_t batch, int64_t first, int64_t count) const {
    return lengths ? min(max<int64_t>(lengths[batch], 0) - first_row - first, count) : count;
  }

  // The same segments, relative to a chunk that starts at this matrix and row.
  CDIST_INLINE Segments from(int64_t batch, int64_t row) const {
    return {lengths ? lengths + batch : nullptr, first_row + row};
  }
};

}  // namespace cdist
