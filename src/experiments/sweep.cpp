#include "experiments/sweep.h"

#include <fstream>

#include "recipe/fields.h"
#include "train/checkpoint.h"
#include "train/metrics.h"
#include "train/ranks/launch.h"
#include "train/step.h"

namespace headwise::experiments {
namespace {

std::vector<Combination> combinations_of(const Settings& varied, const Settings& fixed,
                                         std::int64_t seeds) {
  std::set<std::string> taken;
  for (const auto& setting : fixed) {
    taken.insert(recipe::field_name(setting.first));
  }
  std::vector<Combination> all(1);
  for (const auto& [key, list] : varied) {
    const std::string name = recipe::field_name(key);
    TORCH_CHECK(name != "seed", "the seed is varied with --seeds");
    TORCH_CHECK(taken.insert(name).second, name,
                " is varied, so it cannot also be set or varied again");
    const std::vector<std::string_view> values = c10::split(list, ',');
    TORCH_CHECK(!values.empty(), "--vary ", key, " has no values");
    TORCH_CHECK(std::ssize(all) * std::ssize(values) * seeds <= kMostRuns,
                "a sweep can have up to ", kMostRuns, " runs");
    for (const Combination& shorter : std::exchange(all, {})) {
      for (const std::string_view value : values) {
        all.emplace_back(shorter).settings.emplace_back(name, value);
      }
    }
  }
  return all;
}

/// Throws if the run in `directory` is damaged, or was trained by another plan.
void check_comparable(const std::filesystem::path& directory, const Recipe& recipe,
                      const RunOptions& options) {
  const train::RunFacts run = train::facts_of_run(directory);
  if (run.identity.empty()) {
    return;
  }
  Identity before = run.identity;
  before.insert({{"train.steps", c10::str(run.progress.planned_steps)}});
  before.insert(run.notes.begin(), run.notes.end());
  Identity now = recipe::fields_of(recipe, "train.");
  now["type"] = train::type_name(train::type_of(options));
  for (const auto& [key, value] : now) {
    TORCH_CHECK(!before.contains(key) || before[key] == value,
                "only equal runs can share a sweep, but in ", directory.string(), " ", key, " was ",
                before[key], " and is now ", value, "; choose another directory");
  }
  TORCH_CHECK(!run.progress.was_replanned,
              "only equal runs can share a sweep, but the length or the learning rate of ",
              directory.string(), " was changed on the way; move it away, and it is trained again");
  const std::vector<StepReport> history = train::read_metrics(directory / train::kMetricsFile);
  TORCH_CHECK(std::ssize(history) >= run.progress.step, "the run in ", directory.string(),
              " is damaged: its ", train::kMetricsFile, " has ", history.size(), " of ",
              run.progress.step, " steps; move the run away, and it is trained again");
}

/// sweep.json is written first, so a chart without it is not a sweep's. Nor may it lose a run.
void check_own_summary(const std::filesystem::path& directory,
                       const std::set<std::string>& folders) {
  const io::Json json = io::Json::parse(std::ifstream(directory / "sweep.json"), nullptr,
                                        /*allow_exceptions=*/false);
  for (const char* name : {"sweep.json", "sweep.svg"}) {
    TORCH_CHECK(json.contains("combinations") || !std::filesystem::exists(directory / name),
                directory.string(), " already has a ", name,
                " that no sweep wrote; move it, or choose another directory");
  }
  for (const io::Json& combination : io::field(json, "combinations")) {
    for (const io::Json& run : io::field(combination, "runs")) {
      const io::Json& folder = io::field(run, "directory");
      TORCH_CHECK(folder.is_string() && folders.contains(folder.get<std::string>()),
                  directory.string(), " holds another sweep, whose sweep.json has the run ",
                  io::brief(folder),
                  "; keep all its values and seeds, or choose another directory");
    }
  }
}

}  // namespace

Sweep::Sweep(TrainingPlan plan, const Settings& varied, std::int64_t seeds)
    : plan_(std::move(plan)),
      combinations_(combinations_of(varied, plan_.request().settings, seeds)) {
  TORCH_CHECK(train::Launch::from_environment().count == 1,
              "sweep runs in one process; under torchrun, use train");
  const std::int64_t first = plan_.recipe().train.seed;
  TORCH_CHECK(first <= INT64_MAX - seeds, "train.seed is too large");
  for (Combination& combination : combinations_) {
    for (std::int64_t seed = first; seed < first + seeds; ++seed) {
      combination.runs.push_back({seed, c10::str(combination.name(), "/seed=", seed)});
    }
  }
  check_before_training();
}

Recipe Sweep::recipe_of(const Combination& combination, const Combination::Run& run) const {
  Recipe recipe = plan_.recipe(combination.settings);
  recipe.train.seed = run.seed;
  return recipe;
}

/// A mistake in the last combination should not come to light after an hour. The data is checked
/// in a pass of its own, since whatever is kept between its large tensors would pin their memory.
void Sweep::check_before_training() {
  const auto for_each = [&](const auto& check) {
    for (const Combination& combination : combinations_) {
      try {
        check(combination, plan_.recipe(combination.settings));
      } catch (const c10::Error& error) {
        TORCH_CHECK(false, "cannot train ", combination.name(), ": ", error.msg());
      }
    }
  };
  std::set<io::Json> recipes;
  std::set<std::string> folders;
  for_each([&](const Combination& combination, const Recipe& recipe) {
    TORCH_CHECK(recipes.insert(recipe::to_json(recipe)).second, "it repeats an earlier one");
    for (const Combination::Run& run : combination.runs) {
      const std::filesystem::path folder = directory_ / *folders.insert(run.directory).first;
      check_comparable(folder, recipe_of(combination, run), plan_.request().run);
      if (std::filesystem::exists(folder / train::kCheckpointFile)) {
        plan_.read_data_as(folder);
      }
    }
  });
  check_own_summary(directory_, folders);
  for_each([&](const Combination& /*combination*/, const Recipe& recipe) { plan_.check(recipe); });
}

void Sweep::run(const std::function<void(Trainer&, const Training&)>& train) {
  const Say& say = plan_.request().say;
  nlohmann::ordered_json all;
  for (Combination& combination : combinations_) {
    for (Combination::Run& run : combination.runs) {
      say("");
      say(run.directory);
      const Training training = plan_.prepare(recipe_of(combination, run), run.directory);
      Trainer trainer(training.objective, training.model.recipe.train, training.run);
      try {
        train(trainer, training);
        run.history = trainer.history();
      } catch (const train::Divergence& divergence) {  // which is a result, too
        say("It diverged: " + divergence.msg());
      }
    }
    all["combinations"].push_back(combination.summary());
  }
  io::write_atomically(directory_ / "sweep.json", all.dump(2) + '\n');
  io::write_atomically(directory_ / "sweep.svg", sweep_chart(combinations_));
}

}  // namespace headwise::experiments
