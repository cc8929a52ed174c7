// Lays out the arrays of a workspace, one after another.
#pragma once

#include "core/compiler.h"

namespace cdist {

inline constexpr int64_t kWorkspaceAlignment = 256;

// The location of one array in the workspace.
struct Slot {
  int64_t offset = 0;

  template <class T>
  CDIST_INLINE T* in(void* workspace) const {
    return reinterpret_cast<T*>(static_cast<char*>(workspace) + offset);
  }
};

struct WorkspaceLayout {
  int64_t bytes = 0;

  Slot take(int64_t size) {
    const Slot slot{round_up(bytes, kWorkspaceAlignment)};
    bytes = slot.offset + size;
    return slot;
  }
};

}  // namespace cdist
