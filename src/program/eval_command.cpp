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
#include "tasks/evaluation.h"
#include "tasks/rows/row_model.h"
#include "tasks/unseen_characters.h"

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
    const tables::ReadTable read =
        table_flags_.read(encoding_, {{"input", "answer"}, model.columns});
    (json_ ? std::cerr : std::cout) << read.report;
    const tasks::EncodedRows rows = model.encoded(read.table);
    unseen_ = rows.unseen();
    const nn::EvaluationMode evaluating(*model.network);
    return tasks::score(model, rows, INT64_MAX, {occasional_progress("scored")});
  }

  Evaluation score_sequences(at::Device device) {
    LanguageModel model = load_language_model(directory_);
    model.transformer->to(device);
    use_backend(model.transformer, backend_);
    const std::shared_ptr<const Dataset> data = load_data(model, device);

    constexpr std::int64_t kMostLogits = std::int64_t{1} << 26;  // in one batch
    const Recipe& recipe = model.recipe;
    const std::int64_t fit = kMostLogits / data->sequence_length() / recipe.model.vocab_size;
    const nn::EvaluationMode evaluating(*model.transformer);
    return tasks::score(model.transformer, *data, INT64_MAX,
                        std::max<std::int64_t>(std::min(fit, recipe.train.batch), 1),
                        {occasional_progress("scored")});
  }

  std::shared_ptr<const Dataset> load_data(const LanguageModel& model, at::Device device) {
    const Recipe& recipe = model.recipe;
    TORCH_CHECK(!table_flags_.is_given(),
                "--data is for a model of pairs or labels, which the one in ", directory_,
                " is not");
    if (recipe.data.task != Task::Text) {
      TORCH_CHECK(texts_.empty(), "the model in ", directory_,
                  " is scored on its own task's held-out sequences, so it takes no --text");
      return generated_dataset(recipe.data, recipe.model, device);
    }
    TORCH_CHECK(!texts_.empty(), "give the text to score with --text");
    const std::int64_t context = recipe.model.context;
    TORCH_CHECK(length_ <= context, "--length is ", length_, ", but the model's context is ",
                context);
    const std::int64_t trained = recipe.data.length > 0 ? recipe.data.length : context;
    const Corpus corpus =
        read_corpus({texts_.begin(), texts_.end()}, encoding_,
                    [&](const auto& path) { return belongs_to_a_run(path, directory_); });
    unseen_ = tasks::unseen_characters(corpus, *model.tokenizer);
    return tasks::held_out_text(retokenize(tasks::without(corpus, unseen_), model.tokenizer),
                                length_ > 0 ? length_ : trained, device);
  }

  std::int64_t unseen_count() const {
    std::int64_t count = 0;
    for (const auto& entry : unseen_) {
      count += entry.second;
    }
    return count;
  }

  void print_json(const Evaluation& result) const {
    nlohmann::ordered_json json{{"loss", result.loss}, {"perplexity", std::exp(result.loss)}};
    if (result.accuracy) {
      json["accuracy"] = *result.accuracy;
    }
    json["unseen_tokens"] = unseen_count();
    json["unseen"] = unseen_;
    std::cout << json.dump(2) << '\n';
  }

  void print_lines(const Evaluation& result) const {
    std::cout << "Loss: " << fixed(result.loss, 4)
              << "\nPerplexity: " << rounded(std::exp(result.loss)) << '\n';
    if (result.accuracy) {
      std::cout << "Accuracy: " << fixed(100 * *result.accuracy, 2) << "%\n";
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
  tasks::Unseen unseen_;
};

}  // namespace

void add_eval_command(CLI::App& app) {
  add_command<EvalCommand>(app, "eval", "Scores a model on a whole text or table",
                           "  headwise eval runs/book --text other-book.txt --json");
}

}  // namespace headwise::program
