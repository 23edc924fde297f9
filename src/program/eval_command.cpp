#include <cmath>
#include <iostream>

#include "experiments/prompts.h"
#include "io/json.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"
#include "program/progress.h"
#include "text/pieces.h"

namespace headwise::program {
namespace {

class EvalCommand {
 public:
  void declare(CLI::App& parser) {
    model_.declare(parser);
    add_data_flags(parser, files_);
    add_count(parser, "--length", length_,
              "Tokens in a window, or a task's length; by default, as in training");
    parser
        .add_option("--ablate", ablated_,
                    "Switches these heads off, each as its layer and head from 0")
        ->type_name("L.H,...")
        ->delimiter(',')
        ->allow_extra_args(false);
    parser.add_flag("--json", json_, "Prints JSON");
  }

  void run() {
    const experiments::DataSource source(files_, model_.directory,
                                         say_on(json_ ? std::cerr : std::cout));
    LanguageModel model = model_.open();
    for (const std::string& name : ablated_) {
      const std::size_t dot = name.find('.');
      TORCH_CHECK(dot != std::string::npos,
                  "--ablate takes heads such as 0.1, which is head 1 of layer 0, but got '", name,
                  "'");
      experiments::switch_off(model.transformer,
                              count_in("a layer in --ablate", name.substr(0, dot), 0),
                              count_in("a head in --ablate", name.substr(dot + 1), 0));
    }
    const auto [all, held_out, unseen] = source.to_score(model, length_);
    const ScoringOptions options{.on_progress = occasional_progress("scored")};
    unseen_ = unseen;
    held_out_ = held_out ? std::optional(score(model, *held_out, options)) : std::nullopt;
    const Evaluation result = score(model, *all, options);
    TORCH_CHECK(std::isfinite(result.loss), "the model in ", model_.directory,
                " gives a loss that is not finite");
    json_ ? print_json(result) : print_lines(result);
  }

 private:
  std::int64_t unseen_count() const {
    std::int64_t count = 0;
    for (const auto& entry : unseen_) {
      count += entry.second;
    }
    return count;
  }

  void print_json(const Evaluation& result) const {
    io::Json json{{"loss", result.loss}, {"perplexity", std::exp(result.loss)}};
    if (result.accuracy) {
      json["accuracy"] = *result.accuracy;
    }
    if (held_out_) {
      json["held_out_loss"] = held_out_->loss;
      if (held_out_->accuracy) {
        json["held_out_accuracy"] = *held_out_->accuracy;
      }
    }
    json["unseen_tokens"] = unseen_count();
    json["unseen"] = unseen_;
    std::cout << io::printable_json(json, 2) << '\n';
  }

  void print_lines(const Evaluation& result) const {
    std::cout << "Loss: " << fixed(result.loss, 4)
              << "\nPerplexity: " << rounded(std::exp(result.loss)) << '\n';
    if (result.accuracy) {
      std::cout << "Accuracy: " << fixed(100 * *result.accuracy, 2) << "%\n";
    }
    if (held_out_) {
      std::cout << "The model was trained on this. On the part that was held out, its loss is "
                << fixed(held_out_->loss, 4)
                << (held_out_->accuracy
                        ? " and its accuracy " + fixed(100 * *held_out_->accuracy, 2) + "%\n"
                        : "\n");
    }
    if (!unseen_.empty()) {
      std::cout << "Left out, since the model never saw them: " << unseen_count() << " ("
                << printable(text::list_of(unseen_)) << ")\n";
    }
  }

  ModelFlags model_;
  experiments::DataFiles files_;
  std::int64_t length_ = 0;
  std::vector<std::string> ablated_;
  bool json_ = false;
  Unseen unseen_;
  std::optional<Evaluation> held_out_;  // if the data is that of training
};

}  // namespace

const Command kEvalCommand{declare_and_run<EvalCommand>, "eval",
                           "Scores a model on its held-out data, or on a whole text or table",
                           "  headwise eval runs/book --length 512 --ablate 0.1,1.3\n"
                           "  headwise eval runs/book --text other-book.txt --json"};

}  // namespace headwise::program
