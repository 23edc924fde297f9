#include <iostream>

#include "experiments/prompts.h"
#include "io/files.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/matrices.h"
#include "program/printing.h"
#include "program/progress.h"

namespace headwise::program {
namespace {

class InspectCommand {
 public:
  void declare(CLI::App& parser) {
    model_.declare(parser);
    parser.add_option("--prompt", prompt_,
                      "The text; for a task or a table, an example by default");
    parser.add_option("--out", page_, "Writes a page instead of drawing in the terminal")
        ->type_name("FILE.html");
    add_count(parser, "--layer", layer_, "The layer to draw, from 0", 0)->excludes("--out");
    add_count(parser, "--head", head_, "The head to draw; by default the most important", 0)
        ->excludes("--out");
    parser.add_flag("--json", json_, "Prints the tokens, and each head's figures and weights")
        ->excludes("--out", "--layer", "--head");
  }

  void run() {
    check_output(page_, "html");
    const LanguageModel model = model_.open();
    const TransformerOptions& options = model.recipe.model;
    TORCH_CHECK(layer_ < options.layers && head_ < options.heads, "the model has layers 0 to ",
                options.layers - 1, " and heads 0 to ", options.heads - 1);
    const Batch example = experiments::example_for(model, prompt_, model_.directory,
                                                   say_on(json_ ? std::cerr : std::cout));
    const auto parts =
        experiments::inspect(model, example, occasional_progress("of the heads measured"));
    if (json_) {
      print_json(parts);
    } else if (page_.empty()) {
      std::cout << "The loss with every head on is " << fixed(parts[0].loss, 4) << ".\n";
      std::ranges::for_each(parts, [&](const page::Heads& heads) { draw(heads); });
    } else {
      const std::string name = std::filesystem::canonical(model_.directory).filename().string();
      io::write_atomically(page_, page::to_page(parts, "Attention in " + name));
      std::cout << "Wrote " << printable(page_) << ": " << parts[0].queries.size() << " tokens, "
                << std::ssize(parts) * parts[0].loss_changes.numel() << " heads\n";
    }
  }

 private:
  static std::vector<io::Json> figures_of(const page::Heads& heads) {
    const at::Tensor entropies = heads.entropies();
    const at::Tensor distances = heads.mean_distances();
    std::vector<io::Json> figures;
    for (std::int64_t layer = 0; layer < heads.weights.size(0); ++layer) {
      for (std::int64_t head = 0; head < heads.weights.size(1); ++head) {
        figures.push_back(
            {{"layer", layer},
             {"head", head},
             {"entropy", entropies[layer][head].item<double>()},
             {"mean_distance",
              distances.defined() ? io::Json(distances[layer][head].item<double>()) : io::Json()},
             {"loss_change", heads.loss_changes[layer][head].item<double>()}});
      }
    }
    return figures;
  }

  /// A head at a time, since all the weights as JSON could fill the memory.
  static void print_json(const std::vector<page::Heads>& parts) {
    const auto text_of = [](const io::Json& json) { return io::printable_json(json); };
    std::cout << R"({"loss":)" << text_of(parts[0].loss);
    for (const page::Heads& heads : parts) {
      std::cout << ',' << (heads.part.empty() ? "" : text_of(heads.part) + ":{") << R"("tokens":)"
                << text_of(heads.queries)
                << (heads.keys.empty() ? "" : R"(,"key_tokens":)" + text_of(heads.keys))
                << R"(,"heads":[)";
      const char* separator = "";
      for (io::Json each : figures_of(heads)) {
        each["weights"] =
            nested_lists(heads.weights[each["layer"].get<int>()][each["head"].get<int>()]);
        std::cout << std::exchange(separator, ",") << text_of(each);
      }
      std::cout << (heads.part.empty() ? "]" : "]}");
    }
    std::cout << "}\n";
  }

  void draw(const page::Heads& heads) const {
    std::vector<std::vector<std::string>> rows{
        {"layer", "head", "entropy", "mean distance", "loss change when off"}};
    io::Json drawn;
    for (const io::Json& each : figures_of(heads)) {
      rows.push_back({each["layer"].dump(), each["head"].dump(), fixed(each["entropy"], 2),
                      each["mean_distance"].is_null() ? "" : fixed(each["mean_distance"], 1),
                      fixed(each["loss_change"], 4)});
      const bool wanted =
          (layer_ < 0 || each["layer"] == layer_) && (head_ < 0 || each["head"] == head_);
      if (wanted && (drawn.is_null() || each["loss_change"] > drawn["loss_change"])) {
        drawn = each;
      }
    }
    std::cout << '\n' << (heads.part.empty() ? "" : "The " + heads.part + " attention:\n");
    print_table(std::cout, rows, 0);
    std::cout << "\nLayer " << drawn["layer"] << ", head " << drawn["head"] << ":\n";
    const page::Heads shown = heads.in_whole_characters();
    print_heat_map(shown.weights[drawn["layer"].get<int>()][drawn["head"].get<int>()],
                   shown.queries, shown.keys.empty() ? shown.queries : shown.keys);
  }

  ModelFlags model_;
  std::string prompt_;
  std::string page_;
  bool json_ = false;
  std::int64_t layer_ = -1;
  std::int64_t head_ = -1;
};

}  // namespace

const Command kInspectCommand{
    declare_and_run<InspectCommand>, "inspect", "Shows what each head of a model attends to",
    "  headwise inspect runs/reverse\n"
    "  headwise inspect distilgpt2 --prompt \"The cat sat on the\" --out heads.html"};

}  // namespace headwise::program
