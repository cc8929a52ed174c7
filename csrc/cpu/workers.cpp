#include "cpu/workers.h"

namespace cdist::cpu {

using namespace std::chrono_literals;

bool Worker::poll() {
  const bool interrupted = pool_.is_interrupted();
  countdown_ = interrupted ? 0 : kStepsBetweenPolls;
  return interrupted;
}

bool Pool::is_interrupted() {
  // A check takes the GIL, for which it may have to wait 5 ms.
  constexpr auto kPeriod = 100ms;
  if (interrupted_ || std::this_thread::get_id() != caller_) return interrupted_;
  const Clock::time_point now = Clock::now();
  if (now < next_check_) return false;
  const bool is_first = next_check_ == Clock::time_point{};
  next_check_ = now + kPeriod;
  try {
    if (!is_first) threads_.check_signals();
  } catch (...) {
    cause_ = std::current_exception();
    interrupted_ = true;
  }
  return interrupted_;
}

// Threads take chunks of tasks dynamically, because a triangle, recomputed pairs and a busy core all make tasks
// unequal. A chunk is long, so that two threads seldom fault on the same page of a fresh result.
void Pool::run_parallel(const Work& work) {
  constexpr int64_t kChunksPerThread = 16;
  struct Queue {
    Pool& pool;
    const Work& work;
    Cut chunks;
    std::atomic<int64_t> next{0}, busy_threads{0};
  } queue{*this, work, {work.tasks, ceil_div(work.tasks, work.threads * kChunksPerThread)}};

  const auto drain = [](int64_t thread, int64_t, void* context) {
    Queue& queue = *static_cast<Queue*>(context);
    const Work& work = queue.work;
    Worker worker(queue.pool, work.partials, static_cast<char*>(work.scratch) + thread * work.scratch_bytes);
    ++queue.busy_threads;
    for (int64_t index; !queue.pool.interrupted_ && (index = queue.next++) < queue.chunks.count;)
      work.body(work.context, worker, queue.chunks.at(index));
    --queue.busy_threads;

    // No other thread can see a signal, so the caller must not yet sleep in the thread pool's barrier.
    if (std::this_thread::get_id() != queue.pool.caller_) return;
    const Clock::time_point start = Clock::now();
    while (queue.busy_threads > 0 && !queue.pool.is_interrupted()) {
      Clock::now() - start < 5ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
    }
  };
  threads_.run(work.threads, drain, &queue);
}

void Pool::run(const Work& work) {
  if (work.tasks > 0 && !is_interrupted()) {
    Worker worker(*this, work.partials, work.scratch);
    work.threads > 1 ? run_parallel(work) : work.body(work.context, worker, {0, work.tasks});
  }
  if (interrupted_) std::rethrow_exception(cause_);
}

}  // namespace cdist::cpu
