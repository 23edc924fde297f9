#include <iostream>
#include <random>

#include "headwise/train/language_model.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/table.h"
#include "tasks/hugging_face/folder.h"
#include "tasks/rows/row_model.h"
#include "tasks/task_batch.h"
#include "tasks/unseen.h"
#include "text/unicode.h"

namespace headwise::program {
namespace {

class GenerateCommand {
 public:
  void declare(CLI::App& parser) {
    parser_ = &parser;
    parser.add_option("model_dir", directory_, "A directory from train, or from Hugging Face")
        ->required();
    parser.add_option("--prompt", prompt_, "The text to continue, or the input to answer");
    add_count(parser, "--tokens", tokens_, "The most tokens to add", 0);
    parser.add_option("--stop", stop_, "Ends just before the model writes this text")
        ->check([](const std::string& text) { return text.empty() ? "it must not be empty" : ""; });
    add_amount(parser, "--temperature", sampling_.temperature, "0 takes the likeliest token");
    add_count(parser, "--top-k", sampling_.top_k, "Draws from the N likeliest; 0 for all", 0);
    add_amount(parser, "--top-p", sampling_.top_p, "Draws from the likeliest that add up to X");
    add_count(parser, "--seed", seed_, "Repeats a sample; by default each differs", 0, INT64_MAX);
    machine_.declare(parser);
    add_backend(parser, backend_);
  }

  void run() {
    sampling_.seed = seed_ >= 0 ? seed_ : std::random_device()();
    sampling_.check();
    const at::Device device = machine_.apply();
    tasks::holds_row_model(directory_) ? answer(device) : continue_text(device);
  }

 private:
  bool any_given(std::initializer_list<const char*> flags) const {
    return std::ranges::any_of(flags, [&](const char* flag) { return parser_->count(flag) > 0; });
  }

  /// A model that answers is greedy unless a flag says otherwise.
  bool samples() const { return any_given({"--temperature", "--top-k", "--top-p", "--seed"}); }

  void answer(at::Device device) {
    const tasks::RowModel model = tasks::load_row_model(directory_);
    model.network->to(device);
    model.network->set_backend(backend_);
    const bool is_label = model.recipe.data.task == Task::Labels;
    TORCH_CHECK(!is_label || !(samples() || any_given({"--tokens", "--stop"})), "the model in ",
                directory_, " gives one label, so it takes no flag for sampling or stopping");
    sampling_.temperature = samples() ? sampling_.temperature : 0;
    const tasks::Answer found =
        tasks::answer_to(model, prompt_, any_given({"--tokens"}) ? tokens_ : INT64_MAX, sampling_);
    say_unseen(found.unseen);
    const std::size_t end = stop_.empty() ? std::string::npos : found.text.find(stop_);
    std::cout << for_terminal(found.text.substr(0, end))
              << (is_label ? "\t" + fixed(found.probability, 4) : "") << '\n';
  }

  void continue_text(at::Device device) {
    LanguageModel model = load_language_model(directory_);
    TORCH_CHECK(model.recipe.model.causal, "the model in ", directory_,
                " is bidirectional, so it cannot continue a text");
    model.transformer->to(device);
    use_backend(model.transformer, backend_);
    tasks::check_generation_config(model);
    Unseen unseen;
    prompt_ = tasks::seen_part_of(prompt_, *model.tokenizer, unseen);
    say_unseen(unseen);
    if (model.recipe.data.task != Task::Text) {
      ask_only_for_the_answer(model);
    }
    std::cout << for_terminal(prompt_in_context(model)) << std::flush;
    std::string waiting;  // not yet printed, since it may be the start of the stop text
    model.continue_text(prompt_, tokens_, sampling_, [&](const std::string& text) {
      waiting += text;
      const std::size_t stop = stop_.empty() ? std::string::npos : waiting.find(stop_);
      const bool stops = stop != std::string::npos;
      const std::size_t ready = stops ? stop : start_of_partial_stop(waiting);
      std::cout << for_terminal(waiting.substr(0, ready)) << std::flush;
      waiting.erase(0, stops ? std::string::npos : ready);
      return !stops && std::cout;
    });
    std::cout << for_terminal(waiting) << '\n';
  }

  /// A task's sequence is a question, '>', and an answer of the same length.
  void ask_only_for_the_answer(const LanguageModel& model) {
    const std::int64_t trained = tasks::prompt_length(model.recipe.data);
    if (prompt_.empty()) {
      const Batch example = generated_dataset(model.recipe.data, model.recipe.model, at::kCPU)
                                ->held_out(at::zeros({1}, at::kLong));
      for (const at::Tensor& token : example.inputs[0].slice(0, 0, trained).unbind()) {
        prompt_ += model.tokenizer->decode(token.item<std::int64_t>());
      }
    }
    prompt_ += prompt_.find('>') == std::string::npos ? ">" : "";
    const auto asked = static_cast<std::int64_t>(prompt_.find('>'));
    if (asked != trained) {
      std::cerr << "The model learned only questions of " << trained << " characters, and this has "
                << asked << '\n';
    }
    const std::int64_t left = std::max<std::int64_t>(2 * asked + 1 - std::ssize(prompt_), 0);
    tokens_ = any_given({"--tokens"}) ? std::min(tokens_, left) : left;
    sampling_.temperature = samples() ? sampling_.temperature : 0;
  }

  /// The end of the prompt that the model sees. It says so if that is not all.
  std::string prompt_in_context(const LanguageModel& model) const {
    const std::vector<std::int64_t> tokens = model.encode_prompt(prompt_);
    const std::int64_t context = model.recipe.model.context;
    if (std::ssize(tokens) <= context) {
      return prompt_;
    }
    std::cerr << "The prompt has " << tokens.size() << " tokens, but the model's context is "
              << context << ", so it saw only the last " << context << ", which are shown\n";
    std::string seen;
    for (const std::int64_t token : std::span(tokens).last(context)) {
      seen += model.tokenizer->decode(token);
    }
    return text::valid_utf8(seen);
  }

  std::size_t start_of_partial_stop(std::string_view text) const {
    std::size_t start = 0;
    while (!stop_.starts_with(text.substr(start))) {
      ++start;
    }
    return start;
  }

  const CLI::App* parser_ = nullptr;
  std::string directory_;
  std::string prompt_;
  std::string stop_;
  std::int64_t tokens_ = 200;
  std::int64_t seed_ = -1;
  SamplingOptions sampling_;
  MachineFlags machine_;
  Backend backend_ = Backend::Auto;
};

}  // namespace

void add_generate_command(CLI::App& app) {
  add_command<GenerateCommand>(
      app, "generate", "Continues a text, or answers an input",
      "  headwise generate runs/book --prompt \"ROMEO:\" --tokens 300 --temperature 0.8");
}

}  // namespace headwise::program
