#include "program/progress.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "program/table.h"
#include "program/terminal.h"

namespace headwise::program {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

std::string minutes_and_seconds(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  return c10::str(whole / 60, ":", std::setfill('0'), std::setw(2), whole % 60);
}

/// `text` behind a bar, in one line of the terminal.
std::string with_bar(const std::string& text, double done) {
  const int room = terminal_columns() - 1;
  const int cells = std::clamp(room - static_cast<int>(text.size()) - 1, 0, 30);
  std::string bar;
  for (int cell = 0; cell < cells; ++cell) {
    bar += cell < done * cells ? "█" : "░";
  }
  return cells > 0 ? bar + ' ' + text : text.substr(0, room);
}

}  // namespace

ProgressDisplay::ProgressDisplay(std::int64_t steps, std::int64_t tokens_per_step)
    : steps_(steps), tokens_per_step_(tokens_per_step), on_terminal_(on_terminal()) {}

ProgressDisplay::~ProgressDisplay() { std::cout << (on_terminal_ ? kClearLine : "") << std::flush; }

void ProgressDisplay::show(const StepReport& report) {
  first_ = first_.value_or(report);
  const auto now = std::chrono::steady_clock::now();
  if (!report.evaluation &&
      now - last_shown_ < std::chrono::milliseconds(on_terminal_ ? 100 : 5000)) {
    return;
  }
  last_shown_ = now;
  std::string line = status(report);
  if (const auto& evaluation = report.evaluation) {
    line += "  val_loss " + fixed(evaluation->loss, 4);
    if (evaluation->accuracy) {
      line += "  accuracy " + fixed(100 * *evaluation->accuracy, 1) + "%";
    }
  }
  const double done = static_cast<double>(report.step) / static_cast<double>(steps_);
  std::cout << (on_terminal_ ? kClearLine : "")
            << (on_terminal_ && !report.evaluation ? with_bar(line, done) : line + '\n')
            << std::flush;
}

void ProgressDisplay::say(const std::string& line) const {
  std::cout << (on_terminal_ ? kClearLine : "") << printable(line) << '\n' << std::flush;
}

std::string ProgressDisplay::status(const StepReport& report) const {
  const StepReport from = first_ && first_->step < report.step ? *first_ : StepReport{};
  const double each =
      (report.seconds - from.seconds) / static_cast<double>(report.step - from.step);
  return c10::str("step ", report.step, "/", steps_, "  loss ", fixed(report.loss, 4), "  ",
                  fixed(static_cast<double>(tokens_per_step_) / each, 0), " tokens/s  ",
                  minutes_and_seconds(each * static_cast<double>(steps_ - report.step)), " left");
}

std::function<void(double)> occasional_progress(const char* what) {
  using Clock = std::chrono::steady_clock;
  return [what, last = std::optional<Clock::time_point>()](double done) mutable {
    const bool is_due = last && Clock::now() - *last > std::chrono::seconds(3);
    if (done >= 1) {
      last.reset();  // for the next piece of work
    } else if (is_due || !last) {
      last = Clock::now();
      std::cerr << (is_due ? c10::str(on_terminal() && isatty(STDERR_FILENO) != 0 ? kClearLine : "",
                                      fixed(100 * done, 0), "% ", what, '\n')
                           : "");
    }
  };
}

}  // namespace headwise::program
