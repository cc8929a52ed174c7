// The CPU kernels, as the ops see them.
#pragma once

#include "core/problem.h"

namespace cdist::cpu {

// torch's thread pool. run() calls body(begin, end, context) on disjoint ranges that cover [0, tasks).
struct Threads {
  int count;
  void (*run)(int64_t tasks, void (*body)(int64_t begin, int64_t end, void* context), void* context);
};

// What a call will do, for its allocation and for explain().
struct Summary {
  const char* kernel;
  int64_t tasks;
  int64_t workspace_bytes;  // at most the limit
};

const char* instruction_set();

Summary summarize_forward(const Problem& problem, const Limits& limits, int threads);
Summary summarize_backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits, int threads);
Summary summarize_search(const Search& search, const Limits& limits, int threads);

// All write every element of their results, for any sizes, empty ones too. The workspace has the summary's size and
// is aligned to 64 bytes.
void forward(const Problem& problem, const Limits& limits, void* workspace, const Threads& threads);
void backward(const Problem& problem, Gradient of_x, Gradient of_y, const Limits& limits, void* workspace,
              const Threads& threads);
void search(const Search& search, const Limits& limits, void* workspace, const Threads& threads);

}  // namespace cdist::cpu
