#include <fstream>
#include <iostream>
#include <set>

#include "io/files.h"
#include "program/commands.h"
#include "program/run_training.h"
#include "program/sweep_report.h"
#include "program/table.h"
#include "tasks/recipe.h"
#include "train/divergence.h"
#include "train/ranks/launch.h"
#include "train/stop_signals.h"

namespace headwise::program {
namespace {

constexpr std::int64_t kMostRuns = 10'000;

class SweepCommand {
 public:
  void declare(CLI::App& parser) {
    flags_.declare(parser, "The sweep's directory; given again, the sweep continues");
    parser.add_option("--vary", varied_, "A field of the recipe, and the values to try")
        ->type_name("KEY=A,B,...")
        ->required();
    add_count(parser, "--seeds", seeds_, "Runs of each combination, from the recipe's seed up", 1,
              kMostRuns);
  }

  void run() {
    TORCH_CHECK(train::Launch::from_environment().count == 1,
                "sweep runs in one process; under torchrun, use train");
    flags_.begin();
    SweepReport report;
    const std::vector<Settings> all = combinations();
    check_before_training(all);
    std::cout << "Training " << all.size() << " combinations with " << seeds_
              << (seeds_ == 1 ? " seed" : " seeds") << " each, on " << describe(flags_.device())
              << '\n';
    train::catch_stop_signals();
    for (const Settings& settings : all) {
      report.combinations.push_back({settings});
      for (std::int64_t i = 0; i < seeds_; ++i) {
        report.combinations.back().runs.push_back(run_one(settings, i));
      }
    }
    io::write_atomically(directory() / "sweep.json", report.json());
    io::write_atomically(directory() / "sweep.svg", report.svg());
    std::cout << '\n';
    report.print_table();
    std::cout << "\nThe runs, sweep.json and sweep.svg are in " << printable(flags_.directory())
              << '\n';
  }

 private:
  /// The last `--vary` changes the fastest.
  std::vector<Settings> combinations() const {
    std::set<std::string> taken;
    for (const auto& setting : flags_.settings()) {
      taken.insert(tasks::field_name(setting.first));
    }
    std::vector<Settings> all(1);
    for (const std::string& varied : varied_) {
      const auto [key, list] = key_and_value(varied, "--vary");
      const std::string name = tasks::field_name(key);
      TORCH_CHECK(name != "seed", "the seed is varied with --seeds");
      TORCH_CHECK(taken.insert(name).second, name,
                  " is varied, so it cannot also be set or varied again");
      const std::vector<std::string_view> values = c10::split(list, ',');
      TORCH_CHECK(!values.empty(), "--vary ", key, " has no values");
      TORCH_CHECK(std::ssize(all) * std::ssize(values) * seeds_ <= kMostRuns,
                  "a sweep can have up to ", kMostRuns, " runs");
      std::vector<Settings> longer;
      for (const Settings& settings : all) {
        for (const std::string_view value : values) {
          longer.emplace_back(settings).emplace_back(name, value);
        }
      }
      all = std::move(longer);
    }
    return all;
  }

  Recipe recipe_of(const Settings& settings, std::int64_t seed_number) const {
    Recipe recipe = flags_.recipe(settings);
    TORCH_CHECK(recipe.train.seed <= INT64_MAX - seeds_, "train.seed is too large");
    recipe.train.seed += seed_number;
    return recipe;
  }

  static std::string folder_of(const Settings& settings, const Recipe& recipe) {
    return c10::str(name_of(settings), "/seed=", recipe.train.seed);
  }

  /// A mistake in the last combination should not come to light after an hour. The data is checked
  /// in a pass of its own, since whatever is kept between its large tensors would pin their memory.
  void check_before_training(const std::vector<Settings>& all) {
    const auto for_each = [&](const auto& check) {
      for (const Settings& settings : all) {
        try {
          check(settings);
        } catch (const c10::Error& error) {
          TORCH_CHECK(false, "cannot train ", name_of(settings), ": ", error.msg());
        }
      }
    };
    std::set<io::Json> recipes;
    std::set<std::string> folders;
    for_each([&](const Settings& settings) {
      TORCH_CHECK(recipes.insert(tasks::to_json(flags_.recipe(settings))).second,
                  "it repeats an earlier one");
      for (std::int64_t i = 0; i < seeds_; ++i) {
        const Recipe recipe = recipe_of(settings, i);
        flags_.check_comparable(recipe, *folders.insert(folder_of(settings, recipe)).first);
      }
    });
    check_own_summary(folders);
    for (const std::string& folder : folders) {
      if (const auto run = directory() / folder;
          std::filesystem::exists(run / train::kCheckpointFile)) {
        flags_.read_data_as(run);
      }
    }
    for_each([&](const Settings& settings) { flags_.check(flags_.recipe(settings)); });
  }

  /// sweep.json is written first, so a chart without it is not a sweep's. Nor may it lose a run.
  void check_own_summary(const std::set<std::string>& folders) const {
    const io::Json json = io::Json::parse(std::ifstream(directory() / "sweep.json"), nullptr,
                                          /*allow_exceptions=*/false);
    for (const char* name : {"sweep.json", "sweep.svg"}) {
      TORCH_CHECK(json.contains("combinations") || !std::filesystem::exists(directory() / name),
                  flags_.directory(), " already has a ", name,
                  " that no sweep wrote; move it, or choose another directory");
    }
    for (const io::Json& combination : io::field(json, "combinations")) {
      for (const io::Json& run : io::field(combination, "runs")) {
        const io::Json& folder = io::field(run, "directory");
        TORCH_CHECK(folder.is_string() && folders.contains(folder.get<std::string>()),
                    flags_.directory(), " holds another sweep, whose sweep.json has the run ",
                    io::brief(folder),
                    "; keep all its values and seeds, or choose another directory");
      }
    }
  }

  std::filesystem::path directory() const { return flags_.directory(); }

  SweepReport::Run run_one(const Settings& settings, std::int64_t seed_number) {
    const Recipe recipe = recipe_of(settings, seed_number);
    SweepReport::Run run{recipe.train.seed, folder_of(settings, recipe)};
    std::cout << '\n' << printable(run.directory) << '\n';

    const Training training = flags_.prepare(recipe, run.directory);
    Trainer trainer(training.objective, recipe.train, training.run);
    print_start(trainer, training);
    try {
      run_training(trainer, training, "Run the same command to continue.");
      run.history = trainer.history();
    } catch (const train::Divergence& divergence) {  // which is a result, too
      std::cout << "It diverged: " << divergence.msg() << '\n';
    }
    return run;
  }

  TrainingFlags flags_;
  std::vector<std::string> varied_;
  std::int64_t seeds_ = 1;
};

}  // namespace

void add_sweep_command(CLI::App& app) {
  add_command<SweepCommand>(app, "sweep",
                            "Trains every combination of some settings, and compares them",
                            "  headwise sweep reverse --vary heads=1,2,4 --vary scaled=on,off "
                            "--seeds 3 --out runs/heads");
}

}  // namespace headwise::program
