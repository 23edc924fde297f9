#include "text/pieces.h"

#include <set>

#include "io/json.h"
#include "text/unicode.h"

namespace headwise {
namespace {

std::vector<std::string> characters_of(std::string_view text) {
  text::from_utf8(text, "the vocabulary");  // which throws if it is not
  const std::vector<std::string_view> pieces = text::pieces_of(text, Cut::Characters);
  return {pieces.begin(), pieces.end()};
}

}  // namespace

std::vector<std::string_view> text::pieces_of(std::string_view text, Cut cut) {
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

std::string text::list_of(const Unseen& pieces) {
  constexpr std::size_t kMostListed = 10;
  std::vector<std::string> first;
  for (auto entry = pieces.begin(); entry != pieces.end() && first.size() < kMostListed; ++entry) {
    first.push_back(io::brief(entry->first));
  }
  const std::size_t rest = pieces.size() - first.size();
  return c10::Join(", ", first) + (rest > 0 ? c10::str(" and ", rest, " more") : "");
}

void text::check_some_is_seen(bool has_tokens, const Unseen& unseen) {
  TORCH_CHECK(has_tokens || unseen.empty(),
              "the model never saw any of this input: ", list_of(unseen));
}

std::string Tokenizer::spelled(std::span<const std::int64_t> tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) {
    if (const std::string piece = decode(token); !piece.empty()) {
      text.append(text.empty() ? "" : separator()).append(piece);
    }
  }
  return text;
}

PieceTokenizer::PieceTokenizer(Cut cut, std::vector<std::string> pieces)
    : cut_(cut), pieces_(std::move(pieces)) {
  for (const std::string& piece : pieces_) {
    TORCH_CHECK(tokens_.emplace(piece, tokens_.size()).second, "the vocabulary holds ",
                io::brief(piece), " twice");
  }
}

PieceTokenizer::PieceTokenizer(std::string_view characters)
    : PieceTokenizer(Cut::Characters, characters_of(characters)) {}

std::vector<std::int64_t> PieceTokenizer::encode(std::string_view text, Unseen* unseen) const {
  text::from_utf8(text, "the text");  // which throws if it is not
  const auto tokens_in = [&](std::string_view part, Unseen& lacking) {
    std::vector<std::int64_t> tokens;
    tokens.reserve(part.size());
    for (const std::string_view piece : text::pieces_of(part, cut_)) {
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
  if (!std::exchange(lacking, {}).empty()) {
    tokens = tokens_in(text::respelled(text, is_known), unseen ? *unseen : lacking);
  }
  TORCH_CHECK(lacking.empty(), "the model never saw ", text::list_of(lacking));
  return tokens;
}

std::string PieceTokenizer::decode(std::int64_t token) const {
  return token >= 0 && token < size() ? pieces_[token] : "";
}

std::shared_ptr<const Tokenizer> extended(const std::shared_ptr<const Tokenizer>& base,
                                          const Tokenizer& other) {
  const PieceTokenizer* known = text::as_pieces(*base);
  if (known == nullptr) {
    return base;
  }
  std::vector<std::string> pieces = known->pieces();
  const std::set<std::string> old(pieces.begin(), pieces.end());
  for (std::int64_t token = 0; token < other.size(); ++token) {
    if (!old.contains(other.decode(token))) {
      pieces.push_back(other.decode(token));
    }
  }
  return std::make_shared<PieceTokenizer>(known->cut(), std::move(pieces));
}

}  // namespace headwise
