#include "core/threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace vispipe {
namespace {

constexpr std::chrono::seconds IDLE{1};  // then a thread ends, so that nobody need close the pool

struct Loop {
  const std::function<void(i64)>& task;
  const i64 count;
  i64 wanted, helping = 0;  // threads
  std::atomic<i64> next{0};
  std::mutex failing{};
  std::exception_ptr failure{};
  i64 failed = count;  // the index of the task that it came from

  void work() {
    for (i64 index; (index = next++) < count;) {
      try {
        task(index);
      } catch (...) {
        const std::lock_guard lock(failing);
        if (index < failed) {
          failed = index;
          failure = std::current_exception();
        }
      }
    }
  }
};

struct Pool {
  std::mutex mutex;
  std::condition_variable has_work, has_left;
  std::list<Loop*> loops;  // those that want more threads
  i64 threads = 0;

  void serve() {
    std::unique_lock lock(mutex);
    while (has_work.wait_for(lock, IDLE, [&] { return !loops.empty(); })) {
      Loop& loop = *loops.front();
      loop.helping++;
      const i64 still_wanted = --loop.wanted;
      if (!still_wanted) loops.pop_front();
      lock.unlock();
      // Waking a thread is slow, so the woken share that work and the caller starts at once.
      for (i64 i = 0; i < least<i64>(still_wanted, 2); i++) has_work.notify_one();
      loop.work();
      lock.lock();
      if (--loop.helping == 0) has_left.notify_all();
    }
    threads--;
  }

  void run(Loop& loop) {
    std::unique_lock lock(mutex);
    try {
      for (; threads < loop.wanted; threads++) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // the caller can do all the work itself
    }
    loops.push_back(&loop);
    lock.unlock();
    has_work.notify_one();
    loop.work();
    lock.lock();
    loops.remove(&loop);
    has_left.wait(lock, [&] { return loop.helping == 0; });
  }
};

// It is never freed, since its threads may outlive the statics. A child process gets a new one:
// the threads are gone there, and one of them may have held the mutex.
Pool* pool = [] {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
  return new Pool;
}();

}  // namespace

void in_parallel(i64 count, i64 threads, const std::function<void(i64)>& task) {
  Loop loop{task, count, least(count, threads) - 1};
  loop.wanted > 0 ? pool->run(loop) : loop.work();
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace vispipe
