#include <iostream>

#include "experiments/sweep.h"
#include "os/process.h"
#include "program/commands.h"
#include "program/printing.h"
#include "program/progress.h"
#include "program/training_flags.h"

namespace headwise::program {
namespace {

std::string cell_of(const nlohmann::ordered_json& measure, double factor, int decimals) {
  if (measure.is_null()) {
    return "";
  }
  const auto part = [&](const char* key) {
    return fixed(factor * measure[key].get<double>(), decimals);
  };
  return part("mean") + (measure["spread"].is_null() ? "" : " ± " + part("spread"));
}

void print_results(const std::vector<experiments::Combination>& combinations) {
  std::vector<std::vector<std::string>> rows(1);
  for (const auto& setting : combinations.front().settings) {
    rows[0].push_back(setting.first);
  }
  const std::size_t keys = rows[0].size();
  rows[0].insert(rows[0].end(), {"held-out loss", "accuracy, %", "seconds", "diverged"});
  for (const experiments::Combination& combination : combinations) {
    const nlohmann::ordered_json summary = combination.summary();
    std::vector<std::string>& row = rows.emplace_back();
    for (const auto& setting : combination.settings) {
      row.push_back(setting.second);
    }
    row.insert(row.end(), {cell_of(summary["loss"], 1, 4), cell_of(summary["accuracy"], 100, 1),
                           cell_of(summary["seconds"], 1, 1),
                           summary["diverged"] == 0
                               ? ""
                               : c10::str(summary["diverged"], " of ", combination.runs.size())});
  }
  for (std::size_t column = rows[0].size(); column-- > keys;) {  // those that no row fills go
    if (std::all_of(rows.begin() + 1, rows.end(),
                    [&](const auto& row) { return row[column].empty(); })) {
      for (std::vector<std::string>& row : rows) {
        row.erase(row.begin() + static_cast<std::ptrdiff_t>(column));
      }
    }
  }
  print_table(std::cout, rows, keys);
}

class SweepCommand {
 public:
  void declare(CLI::App& parser) {
    flags_.declare(parser, "The sweep's directory; given again, the sweep continues");
    add_settings(parser, "--vary", varied_, "A field of the recipe, and the values to try")
        ->type_name("KEY=A,B,...")
        ->required();
    add_count(parser, "--seeds", seeds_, "Runs of each combination, from the recipe's seed up", 1,
              experiments::kMostRuns);
  }

  void run() {
    const experiments::TrainingRequest request = flags_.request();
    experiments::Sweep sweep(experiments::TrainingPlan(request), varied_, seeds_);
    std::cout << "Training " << sweep.combinations().size() << " combinations with " << seeds_
              << (seeds_ == 1 ? " seed" : " seeds") << " each, on " << describe(request.device)
              << '\n';
    os::catch_stop_signals();
    sweep.run([](Trainer& trainer, const experiments::Training& training) {
      train_with_progress(trainer, training, "Run the same command to continue.");
    });
    std::cout << '\n';
    print_results(sweep.combinations());
    std::cout << "\nThe runs, sweep.json and sweep.svg are in " << printable(flags_.directory())
              << '\n';
  }

 private:
  TrainingFlags flags_;
  experiments::Settings varied_;
  std::int64_t seeds_ = 1;
};

}  // namespace

const Command kSweepCommand{declare_and_run<SweepCommand>, "sweep",
                            "Trains every combination of some settings, and compares them",
                            "  headwise sweep reverse --vary heads=1,2,4 --vary scaled=on,off "
                            "--seeds 3 --out runs/heads"};

}  // namespace headwise::program
