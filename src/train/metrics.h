#pragma once

#include <filesystem>
#include <vector>

#include "headwise/train/trainer.h"
#include "io/files.h"

namespace headwise::train {

/// `metrics.jsonl`: one line for each step, once and in order.
class Metrics {
 public:
  /// Keeps the whole lines up to `last_step`, and drops what a killed run wrote after them.
  Metrics(const std::filesystem::path& path, std::int64_t last_step);

  void add(const StepReport& report);
  /// Puts the lines on the disk, so that no checkpoint is ever ahead of them.
  void sync() { file_.sync(); }

  const std::vector<StepReport>& history() const { return history_; }
  /// The loss curves as SVG.
  std::string chart() const;

 private:
  std::vector<StepReport> history_;
  io::File file_;
};

}  // namespace headwise::train
