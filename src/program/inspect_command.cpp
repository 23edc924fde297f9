#include <iostream>

#include "charts/chart.h"
#include "experiments/prompts.h"
#include "io/files.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/matrices.h"
#include "program/printing.h"
#include "program/progress.h"
#include "text/unicode.h"

namespace headwise::program {
namespace {

class InspectCommand {
 public:
  void declare(CLI::App& parser) {
    model_.declare(parser);
    parser.add_option("--prompt", prompt_,
                      "The text; by default an example, or random tokens twice");
    parser.add_option("--out", file_, "Writes a page of all heads, or a picture of one")
        ->type_name("FILE.html|FILE.svg");
    add_count(parser, "--layer", layer_, "The layer to draw, from 0", 0);
    add_count(parser, "--head", head_, "The head to draw; by default the most important", 0);
    parser.add_flag("--json", json_, "Prints the tokens, and each head's figures and weights")
        ->excludes("--out", "--layer", "--head");
  }

  void run() {
    const bool is_picture =
        text::folded(std::filesystem::path(file_).extension().string()) == ".svg";
    check_output(file_, is_picture ? "svg" : "html");
    TORCH_CHECK(file_.empty() || is_picture || std::max(layer_, head_) < 0,
                "a page has every head, so it excludes --layer and --head; an .svg has one");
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
    } else if (file_.empty()) {
      std::cout << "The loss with every head on is " << fixed(parts[0].loss, 4) << ".\n";
      std::ranges::for_each(parts, [&](const page::Heads& heads) { draw(heads); });
    } else if (is_picture) {
      write_picture(parts[0]);
    } else {
      const std::string name = std::filesystem::canonical(model_.directory).filename().string();
      io::write_atomically(file_, page::to_page(parts, "Attention in " + name));
      std::cout << "Wrote " << printable(file_) << ": " << parts[0].queries.size() << " tokens, "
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
        const auto own = [&](const at::Tensor& all) {
          return all.defined() ? io::Json(all[layer][head].item<double>()) : io::Json();
        };
        figures.push_back({{"layer", layer},
                           {"head", head},
                           {"entropy", own(entropies)},
                           {"mean_distance", own(distances)},
                           {"induction", own(heads.induction)},
                           {"previous_token", own(heads.previous_token)},
                           {"loss_change", own(heads.loss_changes)}});
      }
    }
    return figures;
  }

  /// A head at a time, since all the weights as JSON could fill the memory.
  static void print_json(const std::vector<page::Heads>& parts) {
    const auto text_of = [](const io::Json& json) { return io::printable_json(json); };
    std::cout << R"({"loss":)" << text_of(parts[0].loss);
    if (const at::Tensor& probe = parts[0].probe; probe.defined()) {
      io::Json rows;
      for (const at::Tensor& row : probe.contiguous().unbind()) {
        rows.push_back(std::vector(row.const_data_ptr<std::int64_t>(),
                                   row.const_data_ptr<std::int64_t>() + row.numel()));
      }
      std::cout << R"(,"probe":)" << text_of(rows);
    }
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

  struct OneHead {
    std::string name;
    at::Tensor weights;
    std::vector<std::string> queries;
    std::vector<std::string> keys;
  };

  /// The most important head that the flags allow.
  OneHead chosen_in(const page::Heads& heads) const {
    io::Json chosen;
    for (const io::Json& each : figures_of(heads)) {
      const bool wanted =
          (layer_ < 0 || each["layer"] == layer_) && (head_ < 0 || each["head"] == head_);
      if (wanted && (chosen.is_null() || each["loss_change"] > chosen["loss_change"])) {
        chosen = each;
      }
    }
    const page::Heads shown = heads.in_whole_characters();
    return {c10::str("Layer ", chosen["layer"], ", head ", chosen["head"]),
            shown.weights[chosen["layer"].get<int>()][chosen["head"].get<int>()].contiguous(),
            shown.queries, shown.keys.empty() ? shown.queries : shown.keys};
  }

  void draw(const page::Heads& heads) const {
    const bool has_scores = heads.induction.defined();
    std::vector<std::vector<std::string>> rows{
        {"layer", "head", "entropy", "mean distance", has_scores ? "induction" : "",
         has_scores ? "previous token" : "", "loss change when off"}};
    for (const io::Json& each : figures_of(heads)) {
      const auto cell = [&](const char* key, int decimals) {
        return each[key].is_null() ? "" : fixed(each[key], decimals);
      };
      rows.push_back({cell("layer", 0), cell("head", 0), cell("entropy", 2),
                      cell("mean_distance", 1), cell("induction", 2), cell("previous_token", 2),
                      cell("loss_change", 4)});
    }
    std::cout << '\n' << (heads.part.empty() ? "" : "The " + heads.part + " attention:\n");
    print_table(std::cout, rows, 0);
    const OneHead one = chosen_in(heads);
    std::cout << '\n' << one.name << ":\n";
    print_heat_map(one.weights, one.queries, one.keys);
  }

  void write_picture(const page::Heads& heads) const {
    const OneHead one = chosen_in(heads);
    const auto labels = [](std::vector<std::string> tokens) {
      for (std::string& token : tokens) {
        token = text::to_utf8(label_of(token));
      }
      return tokens;
    };
    const auto* weights = one.weights.const_data_ptr<float>();
    const charts::HeatMap map{one.name,
                              labels(one.queries),
                              labels(one.keys),
                              {weights, weights + one.weights.numel()},
                              heads.part.empty() ? "" : "The " + heads.part + " attention"};
    io::write_atomically(file_, charts::to_svg(map));
    std::cout << "Wrote " << printable(file_) << ": " << one.name << '\n';
  }

  ModelFlags model_;
  std::string prompt_;
  std::string file_;
  bool json_ = false;
  std::int64_t layer_ = -1;
  std::int64_t head_ = -1;
};

}  // namespace

const Command kInspectCommand{
    declare_and_run<InspectCommand>, "inspect", "Shows what each head of a model attends to",
    "  headwise inspect runs/reverse --layer 1 --head 0 --out head.svg\n"
    "  headwise inspect distilgpt2 --prompt \"The cat sat on the\" --out heads.html"};

}  // namespace headwise::program
