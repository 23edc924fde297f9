// LibTorch's threads, in the form that the kernels take.
#pragma once

#include <algorithm>

#include "kernel/cpu/machine.h"

namespace headwise::ops {

/// Their `count` is LibTorch's. On a busy machine the caller may do all the tasks itself, which
/// changes no result.
kernel::Workers torch_workers();

/// While it lives, LibTorch's operators and the kernels keep to the thread that made it. Other
/// threads are not affected. In a task, this makes an operator's result the same on any worker.
class OneThread {
 public:
  OneThread();
  /// Only for work on so few `floats` that a team would gain little, and on a busy machine lose
  /// much.
  explicit OneThread(std::int64_t floats);
  ~OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int earlier_;
};

/// Decides whether to call on other threads. One that shares its core with another process is away
/// for milliseconds at a time, and a small piece of work would spend far longer waiting for it than
/// it saves. All times are in seconds.
class TeamRecord {
 public:
  /// The team took `elapsed` for work that one thread would have done in `alone`.
  void add(double now, double elapsed, double alone) {
    watch_until_ = elapsed > kShortCall ? now + kShortestPause : watch_until_;
    saved_ = std::min(saved_ + std::max(alone - elapsed, -kAdvance), kMostSaved);
    if (saved_ == kMostSaved) {
      pause_ = kShortestPause;
    } else if (saved_ < 0) {
      next_try_ = now + pause_;
      pause_ = std::min(2 * pause_, kLongestPause);
      saved_ = kAdvance;
    }
  }

  bool is_worth_calling(double now) const { return now >= next_try_; }
  /// Whether a thread may lately have lost its core in the middle of a call.
  bool is_on_watch(double now) const { return now < watch_until_; }

  /// About a time slice. Work that goes on for longer than this gains from a team in any case.
  static constexpr double kLongWork = 0.005;

 private:
  // What a new try may lose. One call counts as no more, so that a single hitch is forgiven.
  static constexpr double kAdvance = 2 * kLongWork;
  static constexpr double kMostSaved = 8 * kLongWork;  // so that an old gain hides no new loss
  static constexpr double kShortCall = kLongWork / 10;
  static constexpr double kShortestPause = 0.05;
  static constexpr double kLongestPause = 1;

  double saved_ = kAdvance;
  double pause_ = kShortestPause;
  double next_try_ = 0;
  double watch_until_ = 0;
};

}  // namespace headwise::ops
