#include "headwise/model/model.h"

#include "text/pieces.h"

namespace headwise {
namespace {

using OnToken = std::function<bool(std::int64_t)>;

/// Passes the tokens that `write` gives, up to an end token, on as text.
void spell(const LanguageModel& model, const std::function<bool(const std::string&)>& on_text,
           const std::function<void(const OnToken&)>& write) {
  Utf8Stream stream;
  std::string separator;
  write([&](std::int64_t token) {
    return !model.ends_with(token) &&
           on_text(std::exchange(separator, model.written().separator()) +
                   stream.add(model.written().decode(token)));
  });
  if (const std::string rest = stream.finish(); !rest.empty()) {
    on_text(rest);
  }
}

}  // namespace

bool LanguageModel::ends_with(std::int64_t token) const {
  return recipe.model.head == Head::Decoder ? token == 0
                                            : std::ranges::count(end_tokens, token) > 0;
}

std::vector<std::int64_t> LanguageModel::encode_prompt(std::string_view prompt,
                                                       Unseen* unseen) const {
  std::vector<std::int64_t> tokens = tokenizer->encode(prompt, unseen);
  text::check_some_is_seen(!tokens.empty(), unseen ? *unseen : Unseen());
  if (answer_tokenizer) {
    TORCH_CHECK(!tokens.empty(), "give the input with --prompt");
    TORCH_CHECK(std::ssize(tokens) < recipe.model.context, "the prompt has ", tokens.size(),
                " tokens, but the model has room for ", recipe.model.context - 1);
    tokens.insert(tokens.begin(), 0);
  }
  for (std::int64_t token = 0; tokens.empty() && !start_token && token < tokenizer->size();
       ++token) {
    if (tokenizer->decode(token) == "\n") {
      return {token};
    }
  }
  return tokens.empty() ? std::vector{start_token.value_or(0)} : tokens;
}

void LanguageModel::continue_text(std::string_view prompt, std::int64_t tokens,
                                  const SamplingOptions& sampling,
                                  const std::function<bool(const std::string&)>& on_text) const {
  spell(*this, on_text, [&](const OnToken& on_token) {
    generate(transformer, encode_prompt(prompt), tokens, sampling, on_token);
  });
}

void LanguageModel::search_text(std::string_view prompt, std::int64_t tokens, std::int64_t beams,
                                const std::function<bool(const std::string&)>& on_text) const {
  const bool answers = recipe.model.head == Head::Decoder;
  const BeamOptions options{beams, tokens, answers ? std::vector<std::int64_t>{0} : end_tokens};
  const auto best = beam_search(transformer, {encode_prompt(prompt)}, options);
  spell(*this, on_text, [&](const OnToken& on_token) {
    for (const std::int64_t token : best[0]) {
      if (!on_token(token)) {
        break;
      }
    }
  });
}

std::string LanguageModel::answer(std::string_view prompt, std::int64_t tokens,
                                  const SamplingOptions& sampling) const {
  std::string all;
  continue_text(prompt, tokens, sampling, [&](const std::string& text) {
    all += text;
    return true;
  });
  return all;
}

}  // namespace headwise
