// Describes a batch whose point clouds lie end to end in one array of rows.
#pragma once

#include "core/segments.h"

namespace cdist {

// The last position in a rising array whose value is at most `value`, or else 0.
CDIST_INLINE int64_t last_at_most(const int64_t* rising, int64_t count, int64_t value) {
  int64_t low = 0;
  for (int64_t half = count / 2; half > 0; count -= half, half = count / 2) {
    if (rising[low + half] <= value) low += half;
  }
  return low;
}

// A GPU's offsets are never checked, so the results here stay within the array whatever they hold.
struct Clouds {
  int64_t count, rows;     // of all clouds together
  const int64_t* offsets;  // count + 1 of them for a ragged batch, and null otherwise
  int64_t pitch;           // without offsets, the rows of each cloud, including its padding
  Segments padding{};

  CDIST_INLINE int64_t of_row(int64_t row) const {
    return offsets ? last_at_most(offsets, count, row) : count == 1 ? 0 : row / pitch;
  }

  CDIST_INLINE Range real_rows(int64_t cloud) const {
    if (!offsets) return {cloud * pitch, cloud * pitch + padding.real_rows(cloud, 0, pitch)};
    const int64_t begin = min(max<int64_t>(offsets[cloud], 0), rows);
    return {begin, min(max(offsets[cloud + 1], begin), rows)};
  }

  // The row that has index 0 in a result. A ragged batch numbers the rows of all its clouds together.
  CDIST_INLINE int64_t first_index(int64_t cloud) const { return offsets ? 0 : cloud * pitch; }
};

CDIST_INLINE Range intersection(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }
CDIST_INLINE bool contains(Range range, int64_t value) { return value >= range.begin && value < range.end; }

}  // namespace cdist
