#include "tasks/unseen.h"

#include <ATen/ATen.h>

#include <ranges>
#include <set>

#include "io/json.h"

namespace headwise::tasks {

void check_some_is_seen(bool has_tokens, const Unseen& unseen) {
  const auto pieces = std::views::keys(unseen);
  TORCH_CHECK(has_tokens || unseen.empty(), "the model never saw any of this input: ",
              io::brief(std::vector<std::string>(pieces.begin(), pieces.end())));
}

std::string seen_part_of(const std::string& prompt, const Tokenizer& tokenizer, Unseen& unseen) {
  const auto* characters = dynamic_cast<const CharacterTokenizer*>(&tokenizer);
  if (characters == nullptr) {
    return prompt;
  }
  std::string seen;
  for (const std::int64_t token : characters->encode(prompt, unseen)) {
    seen += characters->decode(token);
  }
  check_some_is_seen(!seen.empty(), unseen);
  return unseen.empty() ? prompt : seen;
}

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
