#include "program/progress.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <chrono>
#include <iomanip>
#include <iostream>

#include "os/process.h"
#include "program/flags.h"
#include "program/printing.h"
#include "train/ranks/launch.h"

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

/// Speeds count from the step `first`, which is past the start-up.
std::string status_of(const StepReport& report, const StepReport& first,
                      const experiments::Training& training) {
  const TrainOptions& options = training.model.recipe.train;
  const StepReport from = first.step < report.step ? first : StepReport{};
  const double each =
      (report.seconds - from.seconds) / static_cast<double>(report.step - from.step);
  const std::int64_t tokens = options.batch * options.accumulation * training.data->sequence_length;
  const std::optional<Evaluation>& scores = report.evaluation;
  return c10::str(
      "step ", report.step, "/", options.steps, "  loss ", fixed(report.loss, 4), "  ",
      fixed(static_cast<double>(tokens) / each, 0), " tokens/s  ",
      minutes_and_seconds(each * static_cast<double>(options.steps - report.step)), " left",
      scores ? "  val_loss " + fixed(scores->loss, 4) : "",
      scores && scores->accuracy ? "  accuracy " + fixed(100 * *scores->accuracy, 1) + "%" : "");
}

void print_start(const Trainer& trainer, const experiments::Training& training) {
  const at::Device device = training.model.transformer->device();
  const std::optional<std::string> why_no_graph = trainer.why_no_graph();
  const char* graph = training.run.cuda_graph && !why_no_graph ? ", CUDA graph" : ", no graph";
  const std::int64_t processes = train::Launch::from_environment().count;
  std::cout << "Training on " << describe(device) << ", "
            << train::type_name(train::type_of(training.run)) << ", "
            << backend_name(training.backend) << " backend" << (device.is_cuda() ? graph : "")
            << (processes > 1 ? c10::str(", ", processes, " processes") : "") << ": "
            << sizes_of(training) << '\n'
            << (why_no_graph ? "There is no graph: " + *why_no_graph + '\n' : "");
  const TrainOptions& options = training.model.recipe.train;
  if (trainer.steps_done() > 0) {
    std::cout << "Resuming after step " << trainer.steps_done() << '\n';
  }
  if (const auto earlier = trainer.earlier_steps()) {
    std::cout << "train.steps was " << *earlier << " and is now " << options.steps
              << "; the learning rate follows the new length\n";
  }
  if (options.warmup > options.steps) {
    std::cout << "train.warmup is " << options.warmup << " steps, but the run has only "
              << options.steps << ", so it never reaches the full learning rate\n";
  }
  std::cout.flush();
}

bool run_with_display(Trainer& trainer, const experiments::Training& training) {
  const bool has_bar = on_terminal();
  const char* clear = has_bar ? kClearLine : "";
  const auto clear_at_end = c10::make_scope_exit([&] { std::cout << clear << std::flush; });
  bool has_said_why = trainer.why_no_graph().has_value();
  std::chrono::steady_clock::time_point last_shown;
  std::optional<StepReport> first;
  return trainer.run([&](const StepReport& report) {
    if (const auto reason = trainer.why_no_graph(); reason && !std::exchange(has_said_why, true)) {
      std::cout << clear << "Going on with no graph: " << printable(*reason) << '\n' << std::flush;
    }
    first = first.value_or(report);
    const auto now = std::chrono::steady_clock::now();
    if (report.evaluation || now - last_shown >= std::chrono::milliseconds(has_bar ? 100 : 5000)) {
      last_shown = now;
      const std::string line = status_of(report, *first, training);
      const double done =
          static_cast<double>(report.step) / static_cast<double>(training.model.recipe.train.steps);
      std::cout << clear << (has_bar && !report.evaluation ? with_bar(line, done) : line + '\n')
                << std::flush;
    }
    return true;
  });
}

}  // namespace

void train_with_progress(Trainer& trainer, const experiments::Training& training,
                         const char* advice) {
  print_start(trainer, training);
  if (!run_with_display(trainer, training)) {
    const std::string message =
        c10::str("Stopped and saved at step ", trainer.steps_done(), ". ", advice, '\n');
    if (!(std::cout << message << std::flush)) {
      std::cerr << message;
    }
    throw CLI::RuntimeError(128 + os::stop_signal());
  }
}

OnProgress occasional_progress(const char* what) {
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
