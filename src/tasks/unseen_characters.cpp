#include "tasks/unseen_characters.h"

#include <ATen/ATen.h>

#include <set>

namespace headwise::tasks {

Unseen unseen_characters(const Corpus& corpus, const Tokenizer& tokenizer) {
  Unseen unseen;
  if (dynamic_cast<const CharacterTokenizer*>(&tokenizer) == nullptr) {
    return unseen;
  }
  std::set<std::string> known;
  for (std::int64_t token = 0; token < tokenizer.size(); ++token) {
    known.insert(tokenizer.decode(token));
  }
  const at::Tensor counts = at::bincount(corpus.tokens, {}, corpus.tokenizer->size());
  for (std::int64_t token = 0; token < corpus.tokenizer->size(); ++token) {
    if (const std::string character = corpus.tokenizer->decode(token); !known.contains(character)) {
      unseen[character] = counts[token].item<std::int64_t>();
    }
  }
  return unseen;
}

Corpus without(Corpus corpus, const Unseen& unseen) {
  std::vector<std::int64_t> tokens;
  for (const auto& entry : unseen) {
    tokens.push_back(corpus.tokenizer->encode(entry.first)[0]);
  }
  if (!tokens.empty()) {
    corpus.tokens = corpus.tokens.masked_select(
        at::isin(corpus.tokens, at::tensor(tokens).to(corpus.tokens.scalar_type()),
                 /*assume_unique=*/false, /*invert=*/true));
  }
  return corpus;
}

LanguageModel with_tokens_for(LanguageModel model, const Unseen& unseen) {
  std::string characters = dynamic_cast<const CharacterTokenizer&>(*model.tokenizer).characters();
  const std::int64_t known = model.tokenizer->size();
  for (const auto& entry : unseen) {
    characters += entry.first;
  }
  model.tokenizer = std::make_shared<CharacterTokenizer>(characters);
  model.recipe.model.vocab_size = model.tokenizer->size();
  StateDict state = model.transformer->state_dict();
  for (const char* table : {"token_embedding", "head"}) {
    if (state.contains(table)) {
      const at::Tensor rows = state[table].narrow(0, 0, known);
      state[table] = at::cat({rows, rows.mean(0).expand({std::ssize(unseen), -1})});
    }
  }
  model.transformer = Transformer(model.recipe.model, state);
  return model;
}

}  // namespace headwise::tasks
