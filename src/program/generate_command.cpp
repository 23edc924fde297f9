#include <iostream>
#include <random>

#include "headwise/train/language_model.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/table.h"
#include "tasks/rows/row_model.h"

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

  void answer(at::Device device) {
    const tasks::RowModel model = tasks::load_row_model(directory_);
    model.network->to(device);
    model.network->set_backend(backend_);
    const bool is_label = model.recipe.data.task == Task::Labels;
    const bool samples = any_given({"--temperature", "--top-k", "--top-p", "--seed"});
    TORCH_CHECK(!is_label || !(samples || any_given({"--tokens", "--stop"})), "the model in ",
                directory_, " gives one label, so it takes no flag for sampling or stopping");
    sampling_.temperature = samples ? sampling_.temperature : 0;
    const tasks::Answer found =
        tasks::answer_to(model, prompt_, any_given({"--tokens"}) ? tokens_ : INT64_MAX, sampling_);
    if (!found.unseen.empty()) {
      std::cerr << "Left out, since the model never saw them: " << list_of(found.unseen) << '\n';
    }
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
    model.encode_prompt(prompt_);  // so that a refused prompt is not printed first
    std::cout << for_terminal(prompt_) << std::flush;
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
