// A parallel loop on threads of our own.
//
// A decode step has hundreds of loops of some microseconds each, and waking a thread takes about as long. So workers
// spin between loops, and sleep once the engine is idle.

#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "vectors.h"

namespace {

// Spins until `is_ready()` or until `patience` has passed. After a moment it lets other threads have the core.
template <class Ready> bool spin_until(Ready is_ready, std::chrono::nanoseconds patience) {
  constexpr int kSpinsBeforeYield = 500;
  for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
    if (is_ready()) return true;
    pause_briefly();
  }
  auto start = std::chrono::steady_clock::now();
  while (!is_ready()) {
    if (std::chrono::steady_clock::now() - start > patience) return false;
    std::this_thread::yield();
  }
  return true;
}

class ThreadPool {
 public:
  using Task = void (*)(const void* closure, int64_t index);

  // The count includes the thread that calls `run`.
  explicit ThreadPool(int threads) : ranges_(threads) {}

  int threads() const { return ranges_.size(); }

  void run(int64_t count, Task task, const void* closure) {
    // A second engine in the process does not wait for the first.
    if (count <= 1 || threads() == 1 || is_taken_.exchange(true)) {
      for (int64_t i = 0; i < count; ++i) task(closure, i);
      return;
    }
    if (!has_workers_) start_workers();
    loop_ = {task, closure, float_mode(), int(std::min<int64_t>(threads(), count))};
    for (int owner = 0; owner < loop_.ranges; ++owner) {
      ranges_[owner].next.store(count * owner / loop_.ranges, std::memory_order_relaxed);
      ranges_[owner].end = count * (owner + 1) / loop_.ranges;
    }
    open_loop_ = ++loops_;
    if (sleepers_) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    // Every task has been taken. Workers that come late find the loop closed, so nobody waits for them.
    open_loop_ = kNone;
    spin_until([&] { return workers_inside_ == 0; }, std::chrono::nanoseconds::max());
    is_taken_.store(false, std::memory_order_release);
  }

 private:
  static constexpr uint64_t kNone = 0;
  static constexpr std::chrono::milliseconds kSpinTime{2};  // longer than the host takes between two steps

  struct Loop {
    Task task;
    const void* closure;
    uint64_t float_mode;  // XLA's threads flush subnormal numbers, and all threads must compute alike
    int ranges;
  };

  struct alignas(kCacheLineBytes) Range {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void start_workers() {
    has_workers_ = true;
    try {
      for (int self = 1; self < threads(); ++self) std::thread(&ThreadPool::serve, this, self).detach();
    } catch (const std::system_error&) {
      // The threads that did start take the others' tasks.
    }
  }

  void serve(int self) {
    uint64_t last = kNone;
    auto has_news = [&] {
      uint64_t open = open_loop_;
      return open != kNone && open != last;
    };
    while (true) {
      if (!spin_until(has_news, kSpinTime)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (!has_news()) wake_.wait(lock);
        --sleepers_;
        continue;
      }
      ++workers_inside_;
      last = open_loop_;
      if (last != kNone && self < loop_.ranges) {
        set_float_mode(loop_.float_mode);
        work(self);
      }
      --workers_inside_;
    }
  }

  // Each thread walks its own range in order, which keeps its reads sequential. Then it steals from the others.
  void work(int self) {
    for (int turn = 0; turn < loop_.ranges; ++turn) {
      Range& range = ranges_[(self + turn) % loop_.ranges];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        int64_t index = range.next.fetch_add(1, std::memory_order_relaxed);
        if (index < range.end) loop_.task(loop_.closure, index);
      }
    }
  }

  std::vector<Range> ranges_;
  alignas(kCacheLineBytes) std::atomic<bool> is_taken_{false};
  bool has_workers_ = false;
  uint64_t loops_ = 0;
  alignas(kCacheLineBytes) std::atomic<uint64_t> open_loop_{kNone};
  Loop loop_ = {};
  alignas(kCacheLineBytes) std::atomic<int> workers_inside_{0};
  alignas(kCacheLineBytes) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Set as the library loads. It is never destroyed, since its workers outlive `main`.
ThreadPool* thread_pool = nullptr;

// Runs task(0) to task(count - 1).
template <class Task> void parallel_for(int64_t count, const Task& task) {
  thread_pool->run(count, [](const void* closure, int64_t i) { (*static_cast<const Task*>(closure))(i); }, &task);
}

// Runs task(line) for lines of `width` floats, in tasks that are long enough to be worth handing over.
template <class Task> void for_each_line(int64_t lines, int64_t width, const Task& task) {
  constexpr int64_t kFloatsPerTask = 8192;
  int64_t lines_per_task = ceil_div(kFloatsPerTask, std::max<int64_t>(width, 1));
  parallel_for(ceil_div(lines, lines_per_task), [&](int64_t i) {
    for (int64_t line = i * lines_per_task; line < std::min(lines, (i + 1) * lines_per_task); ++line) task(line);
  });
}

}  // namespace
