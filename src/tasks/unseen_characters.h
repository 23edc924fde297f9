// The characters of a text that a model of characters has no token for. Other models have none.
#pragma once

#include <map>

#include "headwise/train/language_model.h"

namespace headwise::tasks {

/// Each such character, and how often it occurs.
using Unseen = std::map<std::string, std::int64_t>;
Unseen unseen_characters(const Corpus& corpus, const Tokenizer& tokenizer);

/// The first few, such as `"é", "ß" and 3 more`.
std::string list_of(const Unseen& unseen);

Corpus without(Corpus corpus, const Unseen& unseen);

/// `model` with a token for each of them. Their weights start as the mean of the other tokens'.
LanguageModel with_tokens_for(LanguageModel model, const Unseen& unseen);

}  // namespace headwise::tasks
