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

constexpr int kSpinsBeforeYield = 20000;

// Runs task(0) to task(count - 1). Each thread walks its own range of tasks in order, which keeps memory reads
// sequential. Then it steals from the other ranges, so the caller never waits for a thread to start.
template <class Task> void parallel_for(ffi::ThreadPool* pool, int64_t count, const Task& task) {
  int64_t threads = pool ? std::min(pool->num_threads(), count) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }

  // One counter for the tasks taken from each range, and a last one for all the tasks that have finished.
  // They are shared, because a thread that starts late reads them after this call has returned.
  struct alignas(64) Counter { std::atomic<int64_t> value{0}; };
  std::shared_ptr<Counter[]> counters(new Counter[threads + 1]);
  auto work = [counters, threads, count, &task](int64_t self) {
    int64_t finished = 0;
    for (int64_t turn = 0; turn < threads; ++turn) {
      int64_t owner = (self + turn) % threads;
      int64_t begin = count * owner / threads;
      int64_t end = count * (owner + 1) / threads;
      while (true) {
        int64_t i = begin + counters[owner].value++;
        if (i >= end) break;
        task(i);
        ++finished;
      }
    }
    counters[threads].value += finished;
  };

  for (int64_t self = 1; self < threads; ++self) pool->Schedule([work, self] { work(self); });
  work(0);
  for (int spins = 0; counters[threads].value < count; ++spins)
    if (spins > kSpinsBeforeYield) std::this_thread::yield();
}

}  // namespace
