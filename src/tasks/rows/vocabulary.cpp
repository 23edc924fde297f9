#include "tasks/rows/vocabulary.h"

#include <algorithm>

#include "io/json.h"
#include "text/unicode.h"

namespace headwise::tasks {

std::vector<std::string_view> pieces_of(std::string_view text, Cut cut) {
  if (cut == Cut::Whole) {
    return {text};
  }
  std::vector<std::string_view> pieces;
  pieces.reserve(text.size());
  bool in_word = false;
  for (const char& byte : text) {
    const auto c = static_cast<unsigned char>(byte);
    const bool is_blank = cut != Cut::Characters && c < 0x80 && std::isspace(c) != 0;
    const bool stands_alone = cut == Cut::Characters ||
                              (cut == Cut::WordsAndPunctuation && c < 0x80 && std::ispunct(c) != 0);
    const bool continues_a_character = (c & 0xc0) == 0x80;
    if (continues_a_character || (in_word && !stands_alone && !is_blank)) {
      pieces.back() = {pieces.back().data(), pieces.back().size() + 1};
    } else if (!is_blank) {
      pieces.emplace_back(&byte, 1);
    }
    in_word = !stands_alone && !is_blank;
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
  const auto tokens_in = [&](std::string_view part, Unseen& lacking) {
    std::vector<std::int64_t> tokens;
    tokens.reserve(part.size());
    for (const std::string_view piece : pieces_of(part, cut_)) {
      if (const auto found = tokens_.find(piece); found != tokens_.end()) {
        tokens.push_back(found->second);
      } else {
        ++lacking[std::string(piece)];
      }
    }
    return tokens;
  };
  const auto is_known = [&](std::string_view part) {
    Unseen lacking;
    tokens_in(part, lacking);
    return lacking.empty();
  };
  Unseen lacking;
  std::vector<std::int64_t> tokens = tokens_in(text, lacking);
  return lacking.empty() ? tokens : tokens_in(text::respelled(text, is_known), unseen);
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
