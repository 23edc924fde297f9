#include <cmath>
#include <iostream>

#include "io/json.h"
#include "nn/evaluation_mode.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/outputs.h"
#include "program/progress.h"
#include "program/table.h"
#include "program/table_flags.h"
#include "program/text_flags.h"
#include "tasks/evaluation.h"
#include "tasks/rows/row_model.h"
#include "tasks/unseen.h"
#include "train/checkpoint.h"

namespace headwise::program {
namespace {

class EvalCommand {
 public:
  void declare(CLI::App& parser) {
    parser.add_option("model_dir", directory_, "A directory from train, or from Hugging Face")
        ->required();
    parser.add_option("--text", texts_, "Text to score: files, folders, or - for standard input")
        ->type_name("PATH");
    parser.add_option("--encoding", encoding_, "The encoding of files with no byte order mark");
    table_flags_.declare(parser);
    add_count(parser, "--length", length_, "Tokens in a window; by default, as in training")
        ->needs("--text");
    parser.add_flag("--json", json_, "Prints JSON");
    machine_.declare(parser);
    add_backend(parser, backend_);
  }

  void run() {
    TORCH_CHECK(encoding_.empty() || !texts_.empty() || table_flags_.is_given(),
                "--encoding requires --text or --data");
    const at::Device device = machine_.apply();
    const Evaluation result =
        tasks::holds_row_model(directory_) ? score_rows(device) : score_sequences(device);
    TORCH_CHECK(std::isfinite(result.loss), "the model in ", directory_,
                " gives a loss that is not finite");
    json_ ? print_json(result) : print_lines(result);
  }

 private:
  Evaluation score_rows(at::Device device) {
    const tasks::RowModel model = tasks::load_row_model(directory_);
    TORCH_CHECK(table_flags_.is_given(), "give the table to score with --data");
    model.network->to(device);
    model.network->set_backend(backend_);
    const tables::ReadTable read = table_flags_.read_to_score(encoding_, model);
    report() << read.report;
    const tasks::EncodedRows rows = model.encoded(read.table);
    unseen_ = rows.unseen();
    tasks::check_some_is_seen(!rows.has_no_inputs(), unseen_);
    const nn::EvaluationMode evaluating(*model.network);
    const auto score = [&](const tasks::EncodedRows& some) {
      return tasks::score(model, some, INT64_MAX, {occasional_progress("scored")});
    };
    if (const auto stored =
            identity_of_run().empty() ? std::nullopt : tasks::StoredTable::of(run_of(directory_))) {
      if (const std::optional<tasks::Table> part = stored->held_out_part_of(read.table)) {
        held_out_ = score(model.encoded(*part));
      }
    }
    return score(rows);
  }

  Evaluation score_sequences(at::Device device) {
    LanguageModel model = load_language_model(directory_);
    model.transformer->to(device);
    use_backend(model.transformer, backend_);
    const Recipe& recipe = model.recipe;
    TORCH_CHECK(!table_flags_.is_given(),
                "--data is for a model of pairs or labels, which the one in ", directory_,
                " is not");
    if (recipe.data.task == Task::Text) {
      return score_text(model, device);
    }
    TORCH_CHECK(texts_.empty(), "the model in ", directory_,
                " is scored on its own task's held-out sequences, so it takes no --text");
    return score(model, *generated_dataset(recipe.data, recipe.model, device));
  }

  Evaluation score_text(const LanguageModel& model, at::Device device) {
    TORCH_CHECK(!texts_.empty(), "give the text to score with --text");
    const std::int64_t context = model.recipe.model.context;
    TORCH_CHECK(length_ <= context, "--length is ", length_, ", but the model's context is ",
                context);
    DataOptions data = model.recipe.data;
    data.length = length_ > 0 ? length_ : data.length;
    const Corpus corpus =
        retokenize(read_texts(texts_, encoding_, directory_, report()), model.tokenizer, &unseen_);
    tasks::check_some_is_seen(corpus.tokens.numel() > 0, unseen_);
    if (Identity run = identity_of_run(); run[tasks::kTextKey] == corpus.fingerprint) {
      const auto parts =
          tasks::as_in_run(text_dataset(corpus, data, model.recipe.model, device), run);
      if (tasks::files_fingerprint(*parts) == run[tasks::kFilesKey]) {
        held_out_ = score(model, *parts);
      }
    }
    return score(model,
                 *tasks::held_out_text(corpus, data.length > 0 ? data.length : context, device));
  }

  static Evaluation score(const LanguageModel& model, const Dataset& data) {
    constexpr std::int64_t kMostLogits = std::int64_t{1} << 26;  // in one batch
    const std::int64_t fit = kMostLogits / data.sequence_length() / model.recipe.model.vocab_size;
    const nn::EvaluationMode evaluating(*model.transformer.ptr());
    return tasks::score(model.transformer, data, INT64_MAX,
                        std::max<std::int64_t>(std::min(fit, model.recipe.train.batch), 1),
                        {occasional_progress("scored")});
  }

  /// A model can be scored whatever has become of its run's checkpoint.
  Identity identity_of_run() const try {
    return train::facts_of_run(run_of(directory_)).identity;
  } catch (const c10::Error&) {
    return {};
  }

  std::ostream& report() const { return json_ ? std::cerr : std::cout; }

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
                << list_of(unseen_) << ")\n";
    }
  }

  std::string directory_;
  std::vector<std::string> texts_;
  TableFlags table_flags_;
  std::string encoding_;
  std::int64_t length_ = 0;
  bool json_ = false;
  MachineFlags machine_;
  Backend backend_ = Backend::Auto;
  Unseen unseen_;
  std::optional<Evaluation> held_out_;  // if the data is that of training
};

}  // namespace

void add_eval_command(CLI::App& app) {
  add_command<EvalCommand>(app, "eval", "Scores a model on a whole text or table",
                           "  headwise eval runs/book --text other-book.txt --json");
}

}  // namespace headwise::program
