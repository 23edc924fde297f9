#include <iostream>

#include "io/files.h"
#include "program/commands.h"
#include "program/comparison_report.h"
#include "program/flags.h"
#include "program/outputs.h"
#include "program/progress.h"

namespace headwise::program {
namespace {

class CompareCommand {
 public:
  void declare(CLI::App& parser) {
    add_count(parser, "--batch", problem_.batch, "Sequences");
    length_flag_ = add_count(parser, "--length", problem_.length, "Tokens in each");
    add_count(parser, "--width", problem_.width, "The model's width");
    heads_flag_ = add_count(parser, "--heads", problem_.heads, "Heads, which divide the width");
    parser.add_flag("--causal,!--no-causal", problem_.causal, "Hides later keys; on by default");
    machine_.declare(parser);
    parser.add_option("--dtype", type_, "The type of weights and inputs")
        ->check(CLI::IsMember(type_names()))
        ->capture_default_str();
    parser
        .add_option("--sweep", report_.sweep,
                    "Doubles the heads up to --heads or 32, or the length up to --length or 512")
        ->check(CLI::IsMember({"heads", "length"}));
    add_count(parser, "--train", steps_, "Also trains each contender for N steps")
        ->excludes("--sweep");
    CLI::Option* layer =
        parser.add_flag("--layer", problem_.layer, "Compares whole encoder layers instead")
            ->excludes("--train");
    add_count(parser, "--feedforward", problem_.feedforward, "The width of a layer's MLP")
        ->needs(layer);
    add_amount(parser, "--dropout", problem_.dropout, "A layer's dropout")->needs(layer);
    add_amount(parser, "--tolerance", tolerance_, "The difference allowed; by default, the type's");
    add_amount(parser, "--seconds", seconds_, "How long to time each shape");
    parser.add_flag("--json", json_, "Prints JSON instead of tables");
    parser.add_option("--svg", svg_, "Also draws the times, or the losses")->type_name("FILE");
  }

  void run() {
    check_output(svg_, "svg");
    problem_.device = machine_.apply();
    TORCH_CHECK(problem_.dropout < 1, "--dropout must be below 1, but is ", problem_.dropout);
    problem_.type = parse_type(type_);
    report_.tolerance = tolerance_ >= 0 ? tolerance_ : bench::rounding_tolerance(problem_.type);
    const std::vector<bench::ModuleCase> all = problems();
    const auto progress = occasional_progress("of the shapes timed");
    for (const bench::ModuleCase& problem : all) {
      progress(static_cast<double>(report_.points.size()) / static_cast<double>(all.size()));
      TORCH_CHECK(problem.width % problem.heads == 0, "--heads must divide --width, but they are ",
                  problem.heads, " and ", problem.width);
      report_.points.push_back({problem, bench::compare_modules(problem, seconds_)});
    }
    if (steps_ > 0) {
      report_.losses = bench::compare_learning(problem_, steps_, occasional_progress("trained"));
    }
    if (json_) {
      std::cout << report_.json() << '\n';
    } else {
      report_.print_tables();
    }
    if (!svg_.empty()) {
      io::write_atomically(svg_, report_.svg());
    }
    TORCH_CHECK(report_.disagreeing().empty(), "these disagree with float64 by more than ",
                report_.tolerance, ": ", c10::Join("; ", report_.disagreeing()));
  }

 private:
  std::vector<bench::ModuleCase> problems() const {
    std::vector<bench::ModuleCase> list;
    if (report_.sweep == "heads") {
      const bool given = heads_flag_->count() > 0;
      const std::int64_t most = given ? problem_.heads : 32;
      for (std::int64_t heads = 1; heads <= most && problem_.width % heads == 0; heads *= 2) {
        list.push_back(problem_);
        list.back().heads = heads;
      }
      if (given && list.back().heads != most) {
        list.push_back(problem_);
      }
    } else if (report_.sweep == "length") {
      const std::int64_t most = length_flag_->count() > 0 ? problem_.length : 512;
      for (std::int64_t length = most; length > most / 32; length /= 2) {
        list.insert(list.begin(), problem_)->length = length;
      }
    } else {
      list.push_back(problem_);
    }
    return list;
  }

  bench::ModuleCase problem_;
  const CLI::Option* length_flag_ = nullptr;
  const CLI::Option* heads_flag_ = nullptr;
  MachineFlags machine_;
  std::string type_ = "float32";
  std::int64_t steps_ = 0;
  double tolerance_ = -1;
  double seconds_ = 2;
  bool json_ = false;
  std::string svg_;
  ComparisonReport report_;
};

}  // namespace

void add_compare_command(CLI::App& app) {
  add_command<CompareCommand>(app, "compare",
                              "Compares the fused and per-head modules, and LibTorch's",
                              "  headwise compare --batch 16 --length 256 --width 384 --heads 6\n"
                              "  headwise compare --sweep heads --svg heads.svg");
}

}  // namespace headwise::program
