#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "headwise/train/trainer.h"

namespace headwise::program {

/// A bar on a terminal; elsewhere, a plain line every few seconds. Evaluations keep their lines.
class ProgressDisplay {
 public:
  ProgressDisplay(std::int64_t steps, std::int64_t tokens_per_step);
  ~ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;

  void show(const StepReport& report);
  /// Prints a line that stays.
  void say(const std::string& line) const;

 private:
  std::string status(const StepReport& report) const;

  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  bool on_terminal_;
  std::chrono::steady_clock::time_point last_shown_;
  std::optional<StepReport> first_;  // speeds count from here, past the start-up
};

/// Takes the share of some work that is done, and every few seconds prints it on standard error,
/// before `what`. Quick work prints nothing.
std::function<void(double)> occasional_progress(const char* what);

}  // namespace headwise::program
