// Runs tasks on torch's threads, and stops them when the user interrupts the call.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "cpu/schedule.h"

namespace cdist::cpu {

struct Threads {
  int count;
  // Calls body(begin, end, context) on disjoint ranges that cover [0, tasks).
  void (*run)(int64_t tasks, void (*body)(int64_t begin, int64_t end, void* context), void* context);
  // Throws if a signal such as Ctrl-C should end the call. Only the calling thread may check.
  void (*check_signals)();
};

class Pool;

// The state of one thread while it runs tasks. An interrupted kernel returns at once, and the pool then throws.
class Worker {
 public:
  Worker(Pool& pool, void* partials, void* scratch) : partials(partials), pool_(pool), scratch_(scratch) {}

  void* const partials;

  template <class Buffers>
  CDIST_INLINE Buffers& scratch() const {
    return *static_cast<Buffers*>(scratch_);
  }

  // Call this at least every few milliseconds. Only some calls read the clock.
  CDIST_INLINE bool is_interrupted() { return --countdown_ < 0 && poll(); }
  bool poll();

 private:
  static constexpr int kStepsBetweenPolls = 16;

  Pool& pool_;
  void* scratch_;
  int countdown_ = kStepsBetweenPolls;
};

// One operation's use of the threads.
class Pool {
 public:
  // Calls body(worker, range, context) on disjoint ranges that cover [0, tasks).
  struct Work {
    int64_t tasks;
    int threads;
    void *partials, *scratch;
    int64_t scratch_bytes;  // of each thread
    void (*body)(const void* context, Worker& worker, Range tasks);
    const void* context;
  };

  explicit Pool(const Threads& threads) : threads_(threads) {}

  int thread_count() const { return threads_.count; }
  void run(const Work& work);
  bool is_interrupted();

 private:
  using Clock = std::chrono::steady_clock;

  void run_parallel(const Work& work);

  const Threads threads_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_{};
  std::atomic<bool> interrupted_{false};
  std::exception_ptr cause_;
};

}  // namespace cdist::cpu
