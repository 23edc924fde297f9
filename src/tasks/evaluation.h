// Scoring a language model on data that it was not trained on.
#pragma once

#include <functional>

#include "headwise/train/language_model.h"
#include "tasks/batches.h"

namespace headwise::tasks {

/// Scores `wanted` held-out sequences, spread evenly over all of them.
Evaluation score(Transformer transformer, const Dataset& data, std::int64_t wanted,
                 std::int64_t batch_size, const Scoring& scoring);

/// `language_objective`, whose evaluations call `on_progress` with the share that is done.
Objective language_objective(const LanguageModel& model, const std::shared_ptr<const Dataset>& data,
                             const std::function<void(double)>& on_progress);

/// In a run's identity. Only a run that holds out the ends of several files has the second.
constexpr const char* kTextKey = "the text";
constexpr const char* kFilesKey = "the held-out text";

/// The value for `kFilesKey`, or else nothing.
std::string files_fingerprint(const Dataset& data);
/// `data` with what that `run` held out: one that began with its files joined holds out one end.
std::shared_ptr<const Dataset> as_in_run(const std::shared_ptr<const Dataset>& data,
                                         const Identity& run);

/// A text that is held out as a whole, in back-to-back windows of up to `length` tokens.
std::shared_ptr<Dataset> held_out_text(Corpus corpus, std::int64_t length, at::Device device);

}  // namespace headwise::tasks
