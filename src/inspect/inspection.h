// What each head of a model does with one prompt.
#pragma once

#include <string>

#include "headwise/train/language_model.h"
#include "page/heads.h"

namespace headwise::inspect {

/// The loss is that of the prompt's own tokens, or of its answer in a generated task. There, an
/// empty prompt is a held-out example, and the model answers one that ends in '>'. Throws if the
/// prompt has nothing to predict, or is over a limit.
page::Heads inspect_prompt(const LanguageModel& model, const std::string& prompt);

}  // namespace headwise::inspect
