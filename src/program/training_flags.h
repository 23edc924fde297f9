// What `train` and `sweep` share: their flags, and the way from those to a running trainer.
#pragma once

#include <map>
#include <optional>

#include "headwise/train/language_model.h"
#include "program/flags.h"
#include "program/table_flags.h"
#include "tasks/rows/row_model.h"
#include "train/checkpoint.h"

namespace headwise::program {

/// Fields of a recipe with their values, as the command line gives them.
using Settings = std::vector<std::pair<std::string, std::string>>;

/// "KEY=VALUE" as its two parts. `flag` is for the message.
std::pair<std::string, std::string> key_and_value(const std::string& setting, const char* flag);

/// A new model with its data, ready to train.
struct Training {
  Recipe recipe;
  Objective objective;
  RunOptions run;
  Backend backend;
  std::string sizes;  // of the model and its vocabulary
  std::int64_t tokens_per_sequence;
  /// Its scores, and something of what it has learned.
  std::function<void(const StepReport& last)> print_summary;
};

class TrainingFlags {
 public:
  void declare(CLI::App& parser, const std::string& help_for_out);

  /// Sets the process up for training, and loads any base model. It comes before those below.
  void begin();

  /// What `--set` and its shortcuts give.
  Settings settings() const;
  /// With those and then `more`.
  Recipe recipe(const Settings& more = {}) const;
  /// For a sweep: all its runs read their data as this one did.
  void read_data_as(const std::filesystem::path& run) { continued_ = run; }
  /// Throws if the run in `folder` below `--out` is damaged, or was trained by another plan than
  /// `recipe`, so that it cannot be compared with the others.
  void check_comparable(const Recipe& recipe, const std::string& folder) const;
  /// Throws if the recipe is invalid, or does not suit the data.
  void check(const Recipe& recipe);
  /// The run is in `--out`, or in the `folder` below it, where it always resumes.
  Training prepare(const Recipe& recipe, const std::string& folder = "");

  at::Device device() const { return device_; }
  const std::string& directory() const { return directory_; }
  const std::string& base_directory() const { return base_directory_; }

 private:
  /// A shipped recipe may improve, but a run goes on with the edition that it began with.
  void keep_edition_of_run(const std::filesystem::path& recipe_file);

  train::RunFacts continued_run() const;

  /// Each reads its source only once, since that may be standard input.
  std::shared_ptr<const Dataset> data_for(const Recipe& recipe);
  tasks::RowPlan plan_for(const Recipe& recipe);

  Training prepare_language_model(const Recipe& recipe, const RunOptions& run);
  Training prepare_row_model(const Recipe& recipe, const RunOptions& run);
  /// Gives `model` its backend, and returns it. On a GPU a run has one for all its calls, which the
  /// profile chooses when the run begins.
  Backend settle_backend(const Transformer& model, const RunOptions& run, std::int64_t length,
                         bool padded);

  std::string recipe_;
  std::string base_directory_;
  std::vector<std::string> texts_;
  TableFlags table_flags_;
  std::string encoding_;
  std::string directory_;
  std::vector<std::string> settings_;
  std::map<std::string, std::string> shortcuts_;
  std::string type_ = "auto";
  MachineFlags machine_;
  Backend backend_ = Backend::Auto;
  std::optional<bool> cuda_graph_;
  RunOptions run_;

  at::Device device_ = at::kCPU;
  bool has_tuned_ = false;
  std::filesystem::path continued_;  // a run that may be there to resume
  Recipe written_;
  std::optional<LanguageModel> base_;
  std::string base_identity_ = "none";
  std::optional<Corpus> corpus_;
  std::optional<tables::ReadTable> table_;
};

}  // namespace headwise::program
