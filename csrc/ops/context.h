// What an operation runs with.
#pragma once

#include "core/backend.h"

namespace cdist::ops {

struct Context {
  Allocator& allocator;
  Backend& backend;
  Limits limits;

  // What a loop over chunks may take for its own arrays: 1 / divisor of the workspace, unless the stages need it.
  int64_t share_of_workspace(int64_t divisor) const {
    return min(limits.workspace_bytes / divisor, limits.workspace_bytes - backend.traits().min_workspace_bytes);
  }

  // For the stages inside such a loop.
  Context without(int64_t bytes) const {
    return {allocator, backend, {limits.launch_ms, limits.workspace_bytes - bytes}};
  }
};

}  // namespace cdist::ops
