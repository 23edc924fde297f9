#include "program/run_training.h"

#include <iostream>

#include "program/progress.h"
#include "train/ranks/launch.h"
#include "train/step.h"
#include "train/stop_signals.h"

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
  bool has_said_why = trainer.why_no_graph().has_value();
  return trainer.run([&](const StepReport& report) {
    if (const auto reason = trainer.why_no_graph(); reason && !std::exchange(has_said_why, true)) {
      display.say("Going on with no graph: " + *reason);
    }
    display.show(report);
    return true;
  });
}

}  // namespace

void print_start(const Trainer& trainer, const Training& training) {
  const at::Device device = training.objective.model->parameters().front().device();
  const std::optional<std::string> why_no_graph = trainer.why_no_graph();
  const char* graph = training.run.cuda_graph && !why_no_graph ? ", CUDA graph" : ", no graph";
  const std::int64_t processes = train::Launch::from_environment().count;
  std::cout << "Training on " << describe(device) << ", "
            << type_name(train::autocast_type(training.run).value_or(at::kFloat)) << ", "
            << backend_name(training.backend) << " backend" << (device.is_cuda() ? graph : "")
            << (processes > 1 ? c10::str(", ", processes, " processes") : "") << ": "
            << training.sizes << '\n';
  if (why_no_graph) {
    std::cout << "There is no graph: " << *why_no_graph << '\n';
  }
}

void run_training(Trainer& trainer, const Training& training, const char* advice) {
  const TrainOptions& options = training.recipe.train;
  print_notes(trainer, options);
  if (!train_with_progress(trainer, options, training.tokens_per_sequence)) {
    const std::string message =
        c10::str("Stopped and saved at step ", trainer.steps_done(), ". ", advice, '\n');
    if (!(std::cout << message << std::flush)) {
      std::cerr << message;
    }
    throw CLI::RuntimeError(128 + train::stop_signal());
  }
}

}  // namespace headwise::program
