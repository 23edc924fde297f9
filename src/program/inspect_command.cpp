#include <iostream>

#include "inspect/inspection.h"
#include "io/files.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/heat_map.h"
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
    const inspect::Inspection inspection = inspect::inspect_prompt(model, prompt_);
    if (page_.empty()) {
      draw(inspection);
      return;
    }
    const std::string title = std::filesystem::canonical(directory_).filename().string();
    io::write_atomically(page_, inspect::to_page(inspection, title));
    std::cout << "Wrote " << page_ << ": " << inspection.tokens.size() << " tokens, "
              << inspection.heads.size() << " heads\n";
  }

 private:
  void draw(const inspect::Inspection& inspection) const {
    std::vector<std::vector<std::string>> rows{
        {"layer", "head", "entropy", "mean distance", "loss change when off"}};
    const inspect::HeadSummary* drawn = nullptr;
    for (const inspect::HeadSummary& each : inspection.heads) {
      rows.push_back({std::to_string(each.layer), std::to_string(each.head), fixed(each.entropy, 2),
                      fixed(each.mean_distance, 1), fixed(each.loss_change, 4)});
      const bool wanted = (layer_ < 0 || each.layer == layer_) && (head_ < 0 || each.head == head_);
      if (wanted && (drawn == nullptr || each.loss_change > drawn->loss_change)) {
        drawn = &each;
      }
    }
    std::cout << "The loss with every head on is " << fixed(inspection.loss, 4) << ".\n\n";
    print_table(std::cout, rows, 0);
    std::cout << "\nLayer " << drawn->layer << ", head " << drawn->head << ":\n";
    print_heat_map(inspection.weights[drawn - inspection.heads.data()], inspection.tokens);
  }

  std::string directory_;
  std::string prompt_;
  std::string page_;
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
