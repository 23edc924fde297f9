// The model that a run writes for its users, who may go on to edit it.
#pragma once

#include <filesystem>

#include "headwise/train/trainer.h"

namespace headwise::train {

/// The default export: parameters, buffers and head gates, under their own names.
void export_tensors(const torch::nn::Module& model, const std::filesystem::path& directory);

/// Throws unless the model in `run` is what the objective, just restored, would export; or is the
/// one before it, which a kill can leave.
void check_not_edited(const std::filesystem::path& run, const Objective& objective);

}  // namespace headwise::train
