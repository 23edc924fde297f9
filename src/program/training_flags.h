// What `train`, `resume` and `sweep` share of their flags.
#pragma once

#include "experiments/training.h"
#include "program/flags.h"

namespace headwise::program {

class TrainingFlags {
 public:
  void declare(CLI::App& parser, const std::string& help_for_out);
  /// With a run's directory in place of the recipe and `--out`.
  void declare_to_resume(CLI::App& parser);
  /// Takes each flag that was not given from the run in that directory.
  void recall();

  experiments::TrainingRequest request() const;
  const std::string& directory() const { return directory_; }

 private:
  void declare_shared(CLI::App& parser);

  CLI::App* parser_ = nullptr;
  experiments::TrainingRequest request_;
  std::string directory_;
  std::string type_ = "auto";
  MachineFlags machine_;
};

/// A flag that takes "KEY=VALUE", any number of times.
CLI::Option* add_settings(CLI::App& parser, const std::string& name,
                          experiments::Settings& settings, const std::string& help);

}  // namespace headwise::program
