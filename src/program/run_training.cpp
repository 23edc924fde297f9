#include "program/run_training.h"

#include <iostream>

#include "program/progress.h"
#include "program/stop_signals.h"

namespace headwise::program {
namespace {

void print_notes(const Trainer& trainer, const TrainOptions& options) {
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

bool train_with_progress(Trainer& trainer, const TrainOptions& options, std::int64_t length) {
  ProgressDisplay display(options.steps, options.batch * options.accumulation * length);
  return trainer.run([&](const StepReport& report) {
    display.show(report);
    return stop_signal() == 0;
  });
}

}  // namespace

void run_training(Trainer& trainer, const Training& training, const char* advice) {
  const TrainOptions& options = training.recipe.train;
  print_notes(trainer, options);
  if (!train_with_progress(trainer, options, training.tokens_per_sequence)) {
    const std::string message =
        c10::str("Stopped and saved at step ", trainer.steps_done(), ". ", advice, '\n');
    if (!(std::cout << message << std::flush)) {
      std::cerr << message;
    }
    throw CLI::RuntimeError(128 + stop_signal());
  }
}

}  // namespace headwise::program
