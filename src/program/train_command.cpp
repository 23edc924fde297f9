#include <iostream>

#include "program/commands.h"
#include "program/run_summary.h"
#include "program/run_training.h"
#include "program/table.h"

namespace headwise::program {
namespace {

class TrainCommand {
 public:
  void declare(CLI::App& parser) { flags_.declare(parser, "The run's directory"); }

  void run() {
    const Training training = prepared(flags_);
    const LanguageModel& model = training.model;
    const std::vector<at::Tensor> initial_matrices = attention_matrices(model.transformer);

    catch_stop_signals();
    Trainer trainer(language_objective(model, training.data), model.recipe.train, training.run);
    print_start(training);
    run_training(trainer, training, "Add --resume to continue.");
    if (!trainer.history().empty()) {
      use_backend(model.transformer, Backend::Auto);  // the samples are drawn in float32
      print_run_summary(model, *training.data, trainer.history().back(), initial_matrices);
    }
    std::cout << "\nThe model, metrics.jsonl and loss.svg are in " << flags_.directory() << '\n';
  }

 private:
  /// The flags are a copy, so that what they load, such as a base model, is freed on return.
  static Training prepared(TrainingFlags flags) {
    flags.begin();
    return flags.prepare(flags.recipe());
  }

  void print_start(const Training& training) const {
    const LanguageModel& model = training.model;
    std::cout << "Training on " << describe(model.transformer->parameters().front().device())
              << ", " << (training.run.bfloat16 ? "bfloat16" : "float32") << ", "
              << backend_name(training.backend) << " backend"
              << (training.run.cuda_graph ? ", CUDA graph" : "") << ": "
              << fixed(model.recipe.model.parameter_count(), 0) << " parameters, "
              << model.tokenizer->size() << " tokens in the vocabulary\n";
    if (!flags_.base_directory().empty()) {
      std::cout << "The architecture, tokenizer and first weights are those of "
                << flags_.base_directory() << '\n';
    }
  }

  TrainingFlags flags_;
};

}  // namespace

void add_train_command(CLI::App& app) {
  add_command<TrainCommand>(
      app, "train", "Trains a small transformer from a recipe",
      "  headwise train reverse --out runs/reverse\n"
      "  headwise train char-fast --text book.txt --out runs/book --set layers=3");
}

}  // namespace headwise::program
