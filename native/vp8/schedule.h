// Shares a frame's three steps among threads. Each step takes the rows of macroblocks in order.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "core/threads.h"

namespace vispipe::vp8 {

// The tokens take longest, so they come first whenever they can.
enum Step { READ_TOKENS, READ_MODES, PAINT, STEPS };

// Any thread takes any step that can go on. So a helper that comes late or never holds nothing up.
class Schedule {
 public:
  // A step takes `band` rows at a time, and is at most `lead` rows ahead of the next.
  Schedule(i64 rows, i64 band, i64 lead) : rows_(rows), band_(band), lead_(lead) {}

  // Calls work(step, row) for each of both, until one gives false. Gives whether none did.
  bool run(i64 threads, const std::function<bool(Step, i64)>& work) {
    in_parallel(threads, threads, [&](i64) { take_steps(work); });
    return is_valid_;
  }

 private:
  // Gives the row before which a step must stop for now.
  i64 limit_of(Step step) const {
    if (step == READ_MODES) return least(done_[READ_TOKENS] + lead_, rows_);
    if (step == READ_TOKENS) return least(done_[PAINT] + lead_, done_[READ_MODES]);
    return done_[READ_TOKENS];
  }

  std::optional<Step> next_step() const {
    for (const Step step : {READ_TOKENS, READ_MODES, PAINT}) {
      if (!is_taken_[step] && done_[step] < limit_of(step)) return step;
    }
    return {};
  }

  void take_steps(const std::function<bool(Step, i64)>& work) {
    std::unique_lock lock(mutex_);
    while (is_valid_ && done_[PAINT] < rows_) {
      const auto step = next_step();
      if (!step) {
        changed_.wait(lock);
        continue;
      }
      const i64 start = done_[*step], end = least(start + band_, limit_of(*step));
      is_taken_[*step] = true;
      lock.unlock();
      bool is_valid = true;
      for (i64 row = start; row < end && is_valid; row++) is_valid = work(*step, row);
      lock.lock();
      is_taken_[*step] = false;
      done_[*step] = end;
      is_valid_ &= is_valid;
      changed_.notify_all();
    }
  }

  const i64 rows_, band_, lead_;
  i64 done_[STEPS] = {};
  bool is_taken_[STEPS] = {}, is_valid_ = true;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace vispipe::vp8
