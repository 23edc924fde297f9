// A transformer with its recipe and vocabulary: how it is trained, saved and loaded.
#pragma once

#include <filesystem>
#include <memory>

#include "headwise/model/transformer.h"
#include "headwise/text/vocabulary.h"
#include "headwise/train/dataset.h"
#include "headwise/train/recipe.h"
#include "headwise/train/trainer.h"

namespace headwise {

struct LanguageModel {
  Recipe recipe;
  Vocabulary vocabulary;
  Transformer transformer{nullptr};
};

/// A new model on `device`, with weights drawn from the recipe's seed. Throws c10::Error, before
/// allocating anything, if the recipe is invalid or its training cannot fit in memory.
LanguageModel new_language_model(Recipe recipe, const Vocabulary& vocabulary, at::Device device);

/// Cross-entropy on `data`, for a `Trainer`. Its checkpoints open with `load_language_model`.
Objective language_objective(const LanguageModel& model,
                             const std::shared_ptr<const Dataset>& data);

/// Writes `model.json` and `model.safetensors` into an existing directory.
void save_language_model(const LanguageModel& model, const std::filesystem::path& directory);

/// Loads a model on the CPU, in evaluation mode. Throws c10::Error if the files are missing,
/// damaged, or from a newer format.
LanguageModel load_language_model(const std::filesystem::path& directory);

}  // namespace headwise
