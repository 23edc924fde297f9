// Scoring a language model on data that it was not trained on.
#pragma once

#include <functional>

#include "headwise/train/language_model.h"
#include "tasks/batches.h"

namespace headwise::tasks {

/// Scores `wanted` held-out sequences, spread evenly over all of them.
Evaluation score(Transformer transformer, const Dataset& data, std::int64_t wanted,
                 std::int64_t batch_size, const Scoring& scoring);

/// `score` as an `Objective` takes it, shared among the ranks.
std::function<Evaluation(bool whole)> evaluator(
    const LanguageModel& model, const std::shared_ptr<const Dataset>& data,
    const std::function<void(double)>& on_progress = {});

/// A text that is held out as a whole, in back-to-back windows of up to `length` tokens.
std::shared_ptr<Dataset> held_out_text(Corpus corpus, std::int64_t length, at::Device device);

}  // namespace headwise::tasks
