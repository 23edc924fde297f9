// The characters of a text that a model of characters has no token for. Other models have none.
#pragma once

#include "headwise/train/language_model.h"
#include "tasks/unseen.h"

namespace headwise::tasks {

Unseen unseen_characters(const Corpus& corpus, const Tokenizer& tokenizer);

Corpus without(Corpus corpus, const Unseen& unseen);

/// `model` with a token for each of them. Their weights start as the mean of the other tokens'.
LanguageModel with_tokens_for(LanguageModel model, const Unseen& unseen);

}  // namespace headwise::tasks
