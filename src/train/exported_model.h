// The models that a run writes for its users, who may go on to edit them.
#pragma once

#include "headwise/train/trainer.h"

namespace headwise::train {

/// The default export: parameters, buffers and head gates, under their own names.
void export_tensors(const torch::nn::Module& model, const std::filesystem::path& directory);

/// Throws unless the model in `run` is what the objective, just restored, would export; or is the
/// one before it, which a kill can leave.
void check_not_edited(const std::filesystem::path& run, const Objective& objective);

/// The folder `best` of a run: the model with the lowest held-out loss so far, and `best.json` with
/// its step and that loss.
class BestModel {
 public:
  /// Throws if the run's directory has a `best` that this run did not write, or that was edited.
  BestModel(const std::filesystem::path& run_directory, bool resumes);

  void consider(const Objective& objective, std::int64_t step, double loss);

  /// Copies its weights into `model`. False if there are none, or they are in the user's own form.
  bool load_into(torch::nn::Module& model) const;
  /// Replaces its loss.
  void set_loss(double loss);

 private:
  std::filesystem::path folder_;
  std::int64_t step_ = 0;
  double lowest_ = std::numeric_limits<double>::infinity();
};

}  // namespace headwise::train
