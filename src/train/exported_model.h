// The models that a run writes for its users, who may go on to edit them.
#pragma once

#include <cmath>

#include "headwise/train/trainer.h"

namespace headwise::train {

/// The default export: parameters, buffers and head gates, under their own names.
void export_tensors(const torch::nn::Module& model, const std::filesystem::path& directory);

/// Throws unless the model in `run` is what the objective, just restored, would export; or is the
/// one before it, which a kill can leave.
void check_not_edited(const std::filesystem::path& run, const Objective& objective);

/// Throws if the run's folder of snapshots has anything that could be from after `step`. A
/// checkpoint comes before each snapshot, so the run did not write that.
void check_no_later_snapshots(const std::filesystem::path& run, std::int64_t step);
/// Exports the model as the snapshot of that step, whole or not at all, unless that is there.
void keep_snapshot(const std::filesystem::path& run, const Objective& objective, std::int64_t step);

/// The folder `best` of a run: the model with the best held-out figure so far, and `best.json` with
/// its step and that figure.
class BestModel {
 public:
  /// Throws if the run's directory has a `best` that this run did not write, or that was edited.
  BestModel(const RunOptions& run, bool resumes);

  void consider(const Objective& objective, std::int64_t step, double figure);

  /// Copies its weights into `model`. False if there are none, or they are in the user's own form.
  bool load_into(torch::nn::Module& model) const;
  /// Replaces its figure.
  void set_figure(double figure);

 private:
  std::filesystem::path folder_;
  std::string key_;
  bool higher_is_better_;
  std::int64_t step_ = 0;
  double figure_ = NAN;
};

}  // namespace headwise::train
