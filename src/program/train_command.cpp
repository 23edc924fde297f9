#include <cstdio>
#include <iostream>

#include "experiments/prompts.h"
#include "os/process.h"
#include "program/commands.h"
#include "program/printing.h"
#include "program/progress.h"
#include "program/training_flags.h"
#include "train/ranks/launch.h"

namespace headwise::program {
namespace {

/// Its scores, how far the four matrices moved, and something of what it has learned.
void print_summary(const experiments::Training& training, const StepReport& last,
                   const std::vector<at::Tensor>& before) {
  std::cout << "\nTrained " << last.step << " steps in " << fixed(last.seconds, 1) << " s.\n";
  if (const auto& evaluation = last.evaluation) {
    std::cout << "Held-out loss: " << fixed(evaluation->loss, 4) << '\n';
    if (evaluation->accuracy) {
      std::cout << "Held-out accuracy: " << fixed(100 * *evaluation->accuracy, 2) << "% of "
                << training.data->held_out_sequences << " answers exactly right\n";
    }
  }
  const auto after = experiments::attention_matrices(training.model.transformer);
  std::vector<std::vector<std::string>> rows{{}, {"", "norm at start", "norm now", "moved by"}};
  const auto norm = [](const at::Tensor& x) { return fixed(x.norm().item<double>(), 3); };
  for (std::size_t i = 0; i < after.size(); ++i) {
    rows.push_back(
        {c10::str("W_", "QKVO"[i]), norm(before[i]), norm(after[i]), norm(after[i] - before[i])});
  }
  print_table(std::cout, rows);
  experiments::use_backend(training.model, Backend::Auto);  // the examples are in float32
  std::cout << '\n' << printable_lines(experiments::examples_of(training.model, *training.data));
}

class TrainCommand {
 public:
  void declare(CLI::App& parser) { flags_.declare(parser, "The run's directory"); }

  void run() {
    const std::int64_t rank = train::Launch::from_environment().rank;
    if (rank > 0) {
      leave_printing_to_rank_0();
    }
    const experiments::Training training = prepared();
    const auto initial = experiments::attention_matrices(training.model.transformer);
    os::catch_stop_signals();
    Trainer trainer(training.objective, training.model.recipe.train, training.run);
    train_with_progress(trainer, training, "Use headwise resume, or add --resume, to continue.");
    if (rank == 0 && !trainer.history().empty()) {
      print_summary(training, trainer.history().back(), initial);
    }
    std::cout << "\nThe model, metrics.jsonl and loss.svg are in " << printable(flags_.directory())
              << '\n';
  }

 protected:
  TrainingFlags& flags() { return flags_; }

 private:
  /// Only an error is still shown, since it may be this rank's alone.
  static void leave_printing_to_rank_0() {
    static struct : c10::WarningHandler {
      void process(const c10::Warning& /*warning*/) override {}
    } silence;
    c10::WarningUtils::set_warning_handler(&silence);
    TORCH_CHECK(std::freopen("/dev/null", "w", stdout) != nullptr, "cannot open /dev/null");
  }

  /// What the plan loads, such as a base model, is freed on return.
  experiments::Training prepared() const {
    experiments::TrainingPlan plan(flags_.request());
    return plan.prepare(plan.recipe());
  }

  TrainingFlags flags_;
};

class ResumeCommand : TrainCommand {
 public:
  void declare(CLI::App& parser) { flags().declare_to_resume(parser); }

  void run() {
    flags().recall();
    TrainCommand::run();
  }
};

}  // namespace

const Command kTrainCommand{
    declare_and_run<TrainCommand>, "train", "Trains a small transformer from a recipe",
    "  headwise train reverse --out runs/reverse\n"
    "  headwise train pairs --data dates.csv --out runs/dates\n"
    "  headwise train char-fast --text book.txt --out runs/book --set layers=3"};

const Command kResumeCommand{
    declare_and_run<ResumeCommand>, "resume",
    "Continues a run, with the recipe, data and flags that it had",
    "  headwise resume runs/book\n  headwise resume runs/book --steps 1000"};

}  // namespace headwise::program
