// Every combination of some settings, trained and compared.
#pragma once

#include <nlohmann/json.hpp>

#include "experiments/training.h"

namespace headwise::experiments {

struct Combination {
  struct Run {
    std::int64_t seed;
    std::string directory;            // within the sweep's
    std::vector<StepReport> history;  // empty if it diverged
  };

  Settings settings;
  std::vector<Run> runs;

  /// Such as "heads=2,scaled=on".
  std::string name() const;
  /// The mean and the spread of each measure, and each run's own.
  nlohmann::ordered_json summary() const;
};

/// Each combination's loss, averaged over its seeds.
std::string sweep_chart(const std::vector<Combination>& combinations);

constexpr std::int64_t kMostRuns = 10'000;

class Sweep {
 public:
  /// Each of `varied` has its values between commas, and the last changes the fastest. Throws if
  /// any combination cannot be trained, or does not belong with what its directory holds.
  Sweep(TrainingPlan plan, const Settings& varied, std::int64_t seeds);

  const std::vector<Combination>& combinations() const { return combinations_; }
  /// Has `train` take each run to its end, and then writes sweep.json and sweep.svg.
  void run(const std::function<void(Trainer&, const Training&)>& train);

 private:
  Recipe recipe_of(const Combination& combination, const Combination::Run& run) const;
  void check_before_training();

  TrainingPlan plan_;
  std::filesystem::path directory_ = plan_.request().run.directory;
  std::vector<Combination> combinations_;
};

}  // namespace headwise::experiments
