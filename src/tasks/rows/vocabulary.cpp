#include "tasks/rows/vocabulary.h"

#include <algorithm>

#include "io/json.h"
#include "text/unicode.h"

namespace headwise::tasks {

std::vector<std::string> pieces_of(std::string_view text, Cut cut) {
  if (cut == Cut::Whole) {
    return {std::string(text)};
  }
  std::vector<std::string> pieces;
  bool in_word = false;
  for (const char32_t c : text::from_utf8(text, "the text")) {
    const bool is_ascii = c < 0x80;
    if (cut != Cut::Characters && is_ascii && std::isspace(static_cast<int>(c)) != 0) {
      in_word = false;
      continue;
    }
    const bool stands_alone =
        cut == Cut::Characters ||
        (cut == Cut::WordsAndPunctuation && is_ascii && std::ispunct(static_cast<int>(c)) != 0);
    if (stands_alone || !in_word) {
      pieces.emplace_back();
    }
    pieces.back() += text::to_utf8({&c, 1});
    in_word = !stands_alone;
  }
  return pieces;
}

Vocabulary::Vocabulary(Cut cut, std::vector<std::string> pieces)
    : cut_(cut), pieces_(std::move(pieces)) {
  for (const std::string& piece : pieces_) {
    TORCH_CHECK(tokens_.emplace(piece, first_token() + std::ssize(tokens_)).second,
                "the vocabulary holds ", io::brief(piece), " twice");
  }
}

std::vector<std::int64_t> Vocabulary::encode(std::string_view text, Unseen& unseen) const {
  const auto are_known = [&](const std::vector<std::string>& pieces) {
    return std::ranges::all_of(pieces,
                               [&](const std::string& piece) { return tokens_.contains(piece); });
  };
  std::vector<std::string> pieces = pieces_of(text, cut_);
  if (!are_known(pieces)) {
    const auto is_known = [&](std::string_view part) { return are_known(pieces_of(part, cut_)); };
    pieces = pieces_of(text::respelled(text, is_known), cut_);
  }
  std::vector<std::int64_t> tokens;
  for (const std::string& piece : pieces) {
    if (const auto found = tokens_.find(piece); found != tokens_.end()) {
      tokens.push_back(found->second);
    } else {
      ++unseen[piece];
    }
  }
  return tokens;
}

std::string Vocabulary::piece(std::int64_t token) const {
  return token < first_token() ? "" : pieces_.at(token - first_token());
}

std::string Vocabulary::decode(std::span<const std::int64_t> tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) {
    text += (cut_ == Cut::Characters || text.empty() ? "" : " ") + piece(token);
  }
  return text;
}

}  // namespace headwise::tasks
