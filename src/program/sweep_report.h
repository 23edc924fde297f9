// The results of `headwise sweep`, as a table, JSON and a chart.
#pragma once

#include "program/training_flags.h"

namespace headwise::program {

struct SweepReport {
  struct Run {
    std::int64_t seed;
    std::string directory;            // within the sweep's
    std::vector<StepReport> history;  // empty if it diverged
  };
  struct Combination {
    Settings settings;
    std::vector<Run> runs;
  };

  std::vector<Combination> combinations;

  void print_table() const;
  std::string json() const;
  std::string svg() const;
};

/// Such as "heads=2,scaled=on".
std::string name_of(const Settings& settings);

}  // namespace headwise::program
