// What a model never saw is left out of an input, and named. If that is all of it, it is refused.
#pragma once

#include "headwise/train/language_model.h"

namespace headwise::tasks {

/// Throws, naming them, if there are `unseen` pieces and no others.
void check_some_is_seen(bool has_tokens, const Unseen& unseen);

/// `prompt` as the model can take it. Only a model of characters leaves any out.
std::string seen_part_of(const std::string& prompt, const Tokenizer& tokenizer, Unseen& unseen);

Unseen unseen_characters(const Corpus& corpus, const Tokenizer& tokenizer);

/// `model` with a token for each of them. Their weights start as the mean of the other tokens'.
LanguageModel with_tokens_for(LanguageModel model, const Unseen& unseen);

}  // namespace headwise::tasks
