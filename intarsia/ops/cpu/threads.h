// A parallel loop on XLA's thread pool.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// Runs task(0) to task(count - 1). Each thread walks its own stretch in order, which keeps memory
// reads sequential, then helps with the others'. The caller never waits for a helper to start.
template <class Task> void parallel_for(ffi::ThreadPool* pool, int64_t count, const Task& task) {
  int64_t threads = pool ? std::min(pool->num_threads(), count) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct alignas(64) Counter { std::atomic<int64_t> value{0}; };
  std::shared_ptr<Counter[]> counters(new Counter[threads + 1]);  // a late helper outlives this call
  auto work = [counters, threads, count, &task](int64_t self) {
    int64_t done = 0;
    for (int64_t turn = 0; turn < threads; ++turn) {
      int64_t owner = (self + turn) % threads, begin = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t i; (i = begin + counters[owner].value++) < end; ++done) task(i);
    }
    counters[threads].value += done;
  };
  for (int64_t self = 1; self < threads; ++self) pool->Schedule([work, self] { work(self); });
  work(0);
  for (int spins = 0; counters[threads].value < count; ++spins)
    if (spins > 20000) std::this_thread::yield();
}

}  // namespace
