#include <iostream>

#include "inspect/inspection.h"
#include "io/files.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/heat_map.h"
#include "program/nested_lists.h"
#include "program/table.h"

namespace headwise::program {
namespace {

class InspectCommand {
 public:
  void declare(CLI::App& parser) {
    parser.add_option("model_dir", directory_, "A directory from train, or from Hugging Face")
        ->required();
    parser.add_option("--prompt", prompt_, "The text; for a generated task, an example by default");
    parser.add_option("--out", page_, "Writes a page instead of drawing in the terminal")
        ->type_name("FILE.html");
    add_count(parser, "--layer", layer_, "The layer to draw, from 0", 0)->excludes("--out");
    add_count(parser, "--head", head_, "The head to draw; by default the most important", 0)
        ->excludes("--out");
    parser.add_flag("--json", json_, "Prints the tokens, and each head's figures and weights")
        ->excludes("--out", "--layer", "--head");
    machine_.declare(parser);
    add_backend(parser, backend_);
  }

  void run() {
    const at::Device device = machine_.apply();
    const LanguageModel model = load_language_model(directory_);
    const TransformerOptions& options = model.recipe.model;
    TORCH_CHECK(layer_ < options.layers && head_ < options.heads, "the model has layers 0 to ",
                options.layers - 1, " and heads 0 to ", options.heads - 1);
    model.transformer.ptr()->to(device);
    use_backend(model.transformer, backend_);
    const page::Heads heads = inspect::inspect_prompt(model, prompt_);
    if (page_.empty()) {
      json_ ? print_json(heads) : draw(heads);
      return;
    }
    const std::string name = std::filesystem::canonical(directory_).filename().string();
    io::write_atomically(page_, page::to_page(heads, "Attention in " + name));
    std::cout << "Wrote " << page_ << ": " << heads.queries.size() << " tokens, "
              << heads.loss_changes.numel() << " heads\n";
  }

 private:
  static std::vector<io::Json> figures_of(const page::Heads& heads) {
    const at::Tensor entropies = heads.entropies();
    const at::Tensor distances = heads.mean_distances();
    std::vector<io::Json> figures;
    for (std::int64_t layer = 0; layer < heads.weights.size(0); ++layer) {
      for (std::int64_t head = 0; head < heads.weights.size(1); ++head) {
        figures.push_back({{"layer", layer},
                           {"head", head},
                           {"entropy", entropies[layer][head].item<double>()},
                           {"mean_distance", distances[layer][head].item<double>()},
                           {"loss_change", heads.loss_changes[layer][head].item<double>()}});
      }
    }
    return figures;
  }

  /// A head at a time, since all the weights as JSON could fill the memory.
  static void print_json(const page::Heads& heads) {
    const auto text_of = [](const io::Json& json) {
      return json.dump(-1, ' ', /*ensure_ascii=*/false, io::Json::error_handler_t::replace);
    };
    std::cout << R"({"loss":)" << text_of(heads.loss) << R"(,"tokens":)" << text_of(heads.queries)
              << R"(,"heads":[)";
    const char* separator = "";
    for (io::Json each : figures_of(heads)) {
      each["weights"] =
          nested_lists(heads.weights[each["layer"].get<int>()][each["head"].get<int>()]);
      std::cout << std::exchange(separator, ",") << text_of(each);
    }
    std::cout << "]}\n";
  }

  void draw(const page::Heads& heads) const {
    std::vector<std::vector<std::string>> rows{
        {"layer", "head", "entropy", "mean distance", "loss change when off"}};
    io::Json drawn;
    for (const io::Json& each : figures_of(heads)) {
      rows.push_back({each["layer"].dump(), each["head"].dump(), fixed(each["entropy"], 2),
                      fixed(each["mean_distance"], 1), fixed(each["loss_change"], 4)});
      const bool wanted =
          (layer_ < 0 || each["layer"] == layer_) && (head_ < 0 || each["head"] == head_);
      if (wanted && (drawn.is_null() || each["loss_change"] > drawn["loss_change"])) {
        drawn = each;
      }
    }
    std::cout << "The loss with every head on is " << fixed(heads.loss, 4) << ".\n\n";
    print_table(std::cout, rows, 0);
    std::cout << "\nLayer " << drawn["layer"] << ", head " << drawn["head"] << ":\n";
    const page::Heads shown = heads.in_whole_characters();
    print_heat_map(shown.weights[drawn["layer"].get<int>()][drawn["head"].get<int>()],
                   shown.queries);
  }

  std::string directory_;
  std::string prompt_;
  std::string page_;
  bool json_ = false;
  std::int64_t layer_ = -1;
  std::int64_t head_ = -1;
  MachineFlags machine_;
  Backend backend_ = Backend::Auto;
};

}  // namespace

void add_inspect_command(CLI::App& app) {
  add_command<InspectCommand>(
      app, "inspect", "Shows what each head of a model attends to",
      "  headwise inspect runs/reverse\n"
      "  headwise inspect distilgpt2 --prompt \"The cat sat on the\" --out heads.html");
}

}  // namespace headwise::program
