#pragma once

#include <set>

#include "headwise/train/trainer.h"
#include "io/files.h"
#include "io/json.h"

namespace headwise::train {

/// What the names of an evaluation's figures start with.
constexpr const char* kHeldOut = "val_";

/// Its part of a line, and back. JSON has null for what is not finite, and that is read as NaN.
nlohmann::ordered_json as_json(const Evaluation& evaluation);
Evaluation evaluation_in(const io::Json& json);

/// The whole lines of a `metrics.jsonl`, if there is one. Throws if it is another tool's.
std::vector<StepReport> read_metrics(const std::filesystem::path& path);

/// What the report's line has under that key.
std::optional<double> figure_of(const StepReport& report, const std::string& key);
/// The keys of the last line, and of those with an evaluation.
std::set<std::string> names_of_figures(const std::vector<StepReport>& history);

/// `metrics.jsonl`: one line for each step, once and in order.
class Metrics {
 public:
  /// Keeps the whole lines up to `last_step`, and drops what a killed run wrote after them.
  Metrics(const std::filesystem::path& path, std::int64_t last_step);
  /// A copy of another's `lines`, with no file.
  explicit Metrics(const std::string& lines);

  /// Replaces the last line if it is of the same step.
  void add(const StepReport& report);
  /// Puts the lines on the disk, so that no checkpoint is ever ahead of them.
  void sync() { file_->sync(); }

  const std::vector<StepReport>& history() const { return history_; }
  std::string lines() const;

 private:
  void rewrite();

  std::filesystem::path path_;
  std::vector<StepReport> history_;
  std::unique_ptr<io::File> file_;
};

}  // namespace headwise::train
