#include <iostream>
#include <random>

#include "experiments/prompts.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"

namespace headwise::program {
namespace {

class GenerateCommand {
 public:
  void declare(CLI::App& parser) {
    SamplingOptions& sampling = request_.sampling;
    model_.declare(parser);
    parser.add_option("--prompt", request_.prompt, "The text to continue, or the input to answer");
    add_count(parser, "--tokens", tokens_, "The most tokens to add; by default 200, or an answer",
              0);
    parser.add_option("--stop", request_.stop, "Ends just before the model writes this text")
        ->check([](const std::string& text) { return text.empty() ? "it must not be empty" : ""; });
    sampling_flags_ = {
        add_amount(parser, "--temperature", sampling.temperature, "0 takes the likeliest token"),
        add_count(parser, "--top-k", sampling.top_k, "Draws from the N likeliest; 0 for all", 0),
        add_amount(parser, "--top-p", sampling.top_p, "Draws from the likeliest that add up to X"),
        add_count(parser, "--seed", seed_, "Repeats a sample; by default each differs", 0,
                  INT64_MAX)};
    CLI::Option* beams = add_count(parser, "--beams", request_.beams,
                                   "Searches for the likeliest text with N beams", 1, 1024);
    std::ranges::for_each(sampling_flags_, [&](CLI::Option* flag) { beams->excludes(flag); });
  }

  void run() {
    request_.sampling.seed = seed_ >= 0 ? seed_ : std::random_device()();
    request_.sampling.check();
    request_.tokens = tokens_ >= 0 ? std::optional(tokens_) : std::nullopt;
    request_.asks_to_sample = std::ranges::any_of(sampling_flags_, &CLI::Option::count);
    experiments::write_sample(model_.open(), request_, [](const std::string& text) {
      return static_cast<bool>(std::cout << for_terminal(text) << std::flush);
    });
    std::cout << '\n';
  }

 private:
  ModelFlags model_;
  experiments::SampleRequest request_;
  std::int64_t tokens_ = -1;
  std::int64_t seed_ = -1;
  std::vector<CLI::Option*> sampling_flags_;
};

}  // namespace

const Command kGenerateCommand{
    declare_and_run<GenerateCommand>, "generate", "Continues a text, or answers an input",
    "  headwise generate runs/book --prompt \"ROMEO:\" --tokens 300 --temperature 0.8"};

}  // namespace headwise::program
