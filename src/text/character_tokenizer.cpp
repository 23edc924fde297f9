#include <c10/util/Exception.h>

#include <algorithm>
#include <iomanip>

#include "headwise/text/tokenizer.h"
#include "text/unicode.h"

namespace headwise {
namespace {

/// 'é' (U+00E9), or just the number of a control code.
std::string describe_character(char32_t character) {
  const std::string number = c10::str("U+", std::uppercase, std::hex, std::setfill('0'),
                                      std::setw(4), static_cast<std::uint32_t>(character));
  const bool printable = character >= ' ' && (character < 0x7f || character > 0x9f);
  return printable ? "'" + text::to_utf8({&character, 1}) + "' (" + number + ")" : number;
}

}  // namespace

CharacterTokenizer::CharacterTokenizer(std::string_view characters)
    : characters_(text::from_utf8(characters, "the vocabulary")) {
  for (const char32_t character : characters_) {
    TORCH_CHECK(tokens_.emplace(character, tokens_.size()).second, "the vocabulary holds ",
                describe_character(character), " twice");
  }
}

std::string CharacterTokenizer::characters() const { return text::to_utf8(characters_); }

std::vector<std::int64_t> CharacterTokenizer::encode(std::string_view text) const {
  Unseen unseen;
  std::vector<std::int64_t> tokens = encode(text, unseen);
  std::vector<std::string> names;
  for (const auto& entry : unseen) {
    names.push_back(describe_character(text::from_utf8(entry.first, "")[0]));
  }
  TORCH_CHECK(names.empty(), "the model never saw these characters: ", c10::Join(", ", names));
  return tokens;
}

std::vector<std::int64_t> CharacterTokenizer::encode(std::string_view text, Unseen& unseen) const {
  const auto is_known = [&](std::string_view part) {
    return std::ranges::all_of(text::from_utf8(part, "the text"),
                               [&](char32_t character) { return tokens_.contains(character); });
  };
  const std::string spelled = is_known(text) ? std::string(text) : text::respelled(text, is_known);
  std::vector<std::int64_t> tokens;
  for (const char32_t character : text::from_utf8(spelled, "the text")) {
    if (const auto found = tokens_.find(character); found != tokens_.end()) {
      tokens.push_back(found->second);
    } else {
      ++unseen[text::to_utf8({&character, 1})];
    }
  }
  return tokens;
}

std::string CharacterTokenizer::decode(std::int64_t token) const {
  return token >= 0 && token < size() ? text::to_utf8({&characters_[token], 1}) : "";
}

}  // namespace headwise
