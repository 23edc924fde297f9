#include <cstdio>
#include <iostream>

#include "program/commands.h"
#include "program/run_training.h"
#include "program/table.h"
#include "train/ranks/launch.h"
#include "train/stop_signals.h"

namespace headwise::program {
namespace {

class TrainCommand {
 public:
  void declare(CLI::App& parser) { flags_.declare(parser, "The run's directory"); }

  void run() {
    const std::int64_t rank = train::Launch::from_environment().rank;
    if (rank > 0) {
      leave_printing_to_rank_0();
    }
    const Training training = prepared(flags_);
    train::catch_stop_signals();
    Trainer trainer(training.objective, training.recipe.train, training.run);
    print_start(trainer, training);
    if (!flags_.base_directory().empty()) {
      std::cout << "The architecture, tokenizer and first weights are those of "
                << printable(flags_.base_directory()) << '\n';
    }
    run_training(trainer, training, "Add --resume to continue.");
    if (rank == 0 && !trainer.history().empty()) {
      training.print_summary(trainer.history().back());
    }
    std::cout << "\nThe model, metrics.jsonl and loss.svg are in " << printable(flags_.directory())
              << '\n';
  }

 private:
  /// Only an error is still shown, since it may be this rank's alone.
  static void leave_printing_to_rank_0() {
    static struct : c10::WarningHandler {
      void process(const c10::Warning& /*warning*/) override {}
    } silence;
    c10::WarningUtils::set_warning_handler(&silence);
    TORCH_CHECK(std::freopen("/dev/null", "w", stdout) != nullptr, "cannot open /dev/null");
  }

  /// The flags are a copy, so that what they load, such as a base model, is freed on return.
  static Training prepared(TrainingFlags flags) {
    flags.begin();
    return flags.prepare(flags.recipe());
  }

  TrainingFlags flags_;
};

}  // namespace

void add_train_command(CLI::App& app) {
  add_command<TrainCommand>(
      app, "train", "Trains a small transformer from a recipe",
      "  headwise train reverse --out runs/reverse\n"
      "  headwise train pairs --data dates.csv --out runs/dates\n"
      "  headwise train char-fast --text book.txt --out runs/book --set layers=3");
}

}  // namespace headwise::program
