// Transposes an edge list: a stable radix sort of each matrix's edges by row, lowest digit first.
#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/kernels.h"

namespace cdist::cpu {

void sort_edges(const SortSchedule& schedule, Worker& worker, Range tasks) {
  // These are copies, so that the compiler knows that no store changes them.
  const EdgeChunk chunk = schedule.chunk;
  const EdgeVjp vjp = schedule.vjp;
  const int places = digit_places(chunk);
  for (int64_t matrix = tasks.begin; matrix < tasks.end && !worker.is_interrupted(); ++matrix) {
    SortedEdge *from = schedule.entries + matrix * chunk.edges, *to = from + chunk.matrices * chunk.edges;
    if (places % 2) std::swap(from, to);
    const auto for_each_edge = [&](auto visit) {
      constexpr int64_t kStep = 1 << 16;
      for (int64_t first = 0; first < chunk.edges && !worker.is_interrupted(); first += kStep) {
        for (int64_t n = first; n < min(first + kStep, chunk.edges); ++n) visit(uint32_t(n));
      }
    };
    uint32_t counts[sizeof(uint32_t)][kDigits + 1] = {}, previous = 0;
    bool is_sorted = true;
    const int64_t* const x_rows = chunk.x_rows(vjp, matrix);
    for_each_edge([&](uint32_t n) {
      const SortedEdge entry = from[n] = chunk.entry(x_rows ? x_rows[n] : chunk.x_row(vjp, matrix, n), n);
      is_sorted &= std::exchange(previous, entry.row) <= entry.row;
    });
    if (is_sorted) {
      if (places % 2) std::copy_n(from, chunk.edges, to);
      continue;
    }
    for_each_edge([&](uint32_t n) {
      for (int place = 0; place < places; ++place) ++counts[place][digit_of(from[n], place) + 1];
    });
    for (int place = 0; place < places; ++place, std::swap(from, to)) {
      uint32_t* const next = counts[place];
      std::partial_sum(next, next + kDigits, next);
      for_each_edge([&](uint32_t n) { to[next[digit_of(from[n], place)]++] = from[n]; });
    }
  }
}

}  // namespace cdist::cpu
