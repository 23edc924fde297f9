// From a data set to a model, its loss and its scores. docs/tables.md has an example.
#pragma once

#include "headwise/data/dataset.h"
#include "headwise/formats/model_folder.h"
#include "headwise/train/process_group.h"
#include "headwise/train/trainer.h"

namespace headwise {

/// Gets the share of some work that is done.
using OnProgress = std::function<void(double)>;

/// `recipe` with the sizes and the head that `data` gives its model. Throws c10::Error if it is
/// invalid, or if its training cannot fit in memory.
Recipe recipe_for(Recipe recipe, const Dataset& data, at::Device device);

/// A new model for `data`, with weights drawn from the recipe's seed. Throws as `recipe_for` does.
LanguageModel new_language_model(const Recipe& recipe, const Dataset& data, at::Device device);

/// A copy of `base` to train by `recipe`, of whose model only `dropout` and `attention` count. A
/// token that `data` adds starts as the mean of the others. Throws as `recipe_for` does.
LanguageModel model_to_fine_tune(LanguageModel base, const Recipe& recipe, const Dataset& data,
                                 at::Device device);

/// Cross-entropy on `data`, for a `Trainer`. Its checkpoints open with `load_language_model`.
/// Throws c10::Error if the data and the model have different tokens.
Objective language_objective(const LanguageModel& model, const std::shared_ptr<Dataset>& data,
                             const OnProgress& on_scoring = {});

struct ScoringOptions {
  std::int64_t sequences = INT64_MAX;  ///< They are spread evenly over all that are held out.
  OnProgress on_progress;
  std::optional<ProcessGroup> group;  ///< The processes that share the work, if any do.
};

/// The loss for each held-out target, and the share of answers that are exactly right.
Evaluation score(const LanguageModel& model, const Dataset& data,
                 const ScoringOptions& options = {});

}  // namespace headwise
