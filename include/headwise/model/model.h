#pragma once

#include <functional>
#include <map>
#include <optional>

#include "headwise/model/sampling.h"
#include "headwise/recipe/recipe.h"
#include "headwise/text/tokenizer.h"

namespace headwise {

/// A transformer with its recipe and tokens. It continues a text, answers an input, or labels it.
struct LanguageModel {
  Recipe recipe;
  std::shared_ptr<const Tokenizer> tokenizer;  ///< For what it reads.
  /// For what it writes, if that has other tokens. Then the token 0 of both is their boundary,
  /// which begins an input and ends an answer; labels have none.
  std::shared_ptr<const Tokenizer> answer_tokenizer;
  Transformer transformer{nullptr};
  /// The tokens that begin and end a document, where a pretrained model has them.
  std::optional<std::int64_t> start_token;
  std::vector<std::int64_t> end_tokens;
  /// Those of a table that it was trained on, by heading or number.
  std::vector<std::string> columns;
  /// A pretrained model's settings and chat templates by file name, which an export carries over.
  std::map<std::string, std::string> base_files;

  const Tokenizer& written() const { return answer_tokenizer ? *answer_tokenizer : *tokenizer; }
  bool ends_with(std::int64_t token) const;

  /// An empty text becomes the start token, or else a line end. Throws as `Tokenizer::encode`, and
  /// for an input to answer that is empty or longer than the context.
  std::vector<std::int64_t> encode_prompt(std::string_view prompt, Unseen* unseen = nullptr) const;

  /// Writes up to `tokens` tokens after `prompt`, or in answer to it, passing valid UTF-8 to
  /// `on_text` as it comes. Stops at an end token, or when `on_text` returns false. Throws as
  /// `encode_prompt` and `generate` do.
  void continue_text(std::string_view prompt, std::int64_t tokens, const SamplingOptions& sampling,
                     const std::function<bool(const std::string&)>& on_text) const;
  /// The same for the text that `beam_search` finds.
  void search_text(std::string_view prompt, std::int64_t tokens, std::int64_t beams,
                   const std::function<bool(const std::string&)>& on_text) const;
  /// All that `continue_text` writes. It is greedy by default.
  std::string answer(std::string_view prompt, std::int64_t tokens = 200,
                     const SamplingOptions& sampling = {.temperature = 0}) const;
};

}  // namespace headwise
