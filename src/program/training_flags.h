// What `train` and `sweep` share of their flags.
#pragma once

#include "experiments/training.h"
#include "program/flags.h"

namespace headwise::program {

class TrainingFlags {
 public:
  void declare(CLI::App& parser, const std::string& help_for_out);
  experiments::TrainingRequest request() const;
  const std::string& directory() const { return directory_; }

 private:
  experiments::TrainingRequest request_;
  std::string directory_;
  std::string type_ = "auto";
  MachineFlags machine_;
};

/// A flag that takes "KEY=VALUE", any number of times.
CLI::Option* add_settings(CLI::App& parser, const std::string& name,
                          experiments::Settings& settings, const std::string& help);

}  // namespace headwise::program
