#include "text/unicode.h"

#include <c10/util/Exception.h>
#include <unicode/normalizer2.h>

#include <algorithm>
#include <array>

#include "headwise/text/tokenizer.h"
#include "text/pattern.h"

namespace headwise {
namespace text {
namespace {

std::string normalized(std::string_view text, UNormalization2Mode mode, const char* name = "nfc") {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* form = icu::Normalizer2::getInstance(nullptr, name, mode, status);
  TORCH_CHECK(U_SUCCESS(status), "ICU cannot normalize text: ", u_errorName(status));
  std::string result;
  return form->normalize(icu::UnicodeString::fromUTF8(text), status).toUTF8String(result);
}

}  // namespace

std::u32string from_utf8(std::string_view text, const std::string& source) {
  std::u32string characters;
  for (std::size_t next = 0; next < text.size();) {
    const std::size_t start = next;
    UChar32 character = 0;
    U8_NEXT(text, next, text.size(), character);  // NOLINT(bugprone-inc-dec-in-conditions)
    TORCH_CHECK(character >= 0, source, " is not valid UTF-8 at byte ", start);
    characters += static_cast<char32_t>(character);
  }
  return characters;
}

std::string to_utf8(std::u32string_view characters) {
  std::string text;
  return icu::UnicodeString::fromUTF32(reinterpret_cast<const UChar32*>(characters.data()),
                                       characters.size())
      .toUTF8String(text);
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  return icu::UnicodeString::fromUTF8(bytes).toUTF8String(text);
}

std::string composed(std::string_view text) {
  TORCH_CHECK(text.size() < INT32_MAX, "this tokenizer takes a text of under 2 GiB");
  return normalized(text, UNORM2_COMPOSE);
}

std::string folded(std::string_view text) {
  std::string plain = normalized(text, UNORM2_COMPOSE, "nfkc_cf");
  plain.erase(plain.find_last_not_of(" \t\n") + 1);
  return plain.erase(0, plain.find_first_not_of(" \t\n"));
}

std::string respelled(std::string_view text,
                      const std::function<bool(std::string_view)>& is_known) {
  static const Pattern kPieces(R"(\r\n|\s)");
  std::string result;
  kPieces.split(text, [&](std::string_view piece) {
    const std::array forms{std::string(piece),
                           piece[0] == '\r' ? "\n" : normalized(piece, UNORM2_COMPOSE),
                           normalized(piece, UNORM2_DECOMPOSE)};
    const auto* known = std::ranges::find_if(forms, is_known);
    result += known == forms.end() ? forms[0] : *known;
  });
  return result;
}

}  // namespace text

std::string Utf8Stream::add(std::string_view bytes) {
  pending_ += bytes;
  auto whole = static_cast<std::int32_t>(pending_.size());
  U8_TRUNCATE_IF_INCOMPLETE(pending_, 0, whole);
  std::string text = text::valid_utf8(pending_.substr(0, whole));
  pending_.erase(0, whole);
  return text;
}

std::string Utf8Stream::finish() { return text::valid_utf8(std::exchange(pending_, "")); }

}  // namespace headwise
