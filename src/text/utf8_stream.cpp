#include "headwise/text/tokenizer.h"

namespace headwise {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

/// The length of the character that `lead` starts, or 0 if it starts none.
std::size_t sequence_length(unsigned char lead) {
  if (lead < 0x80) {
    return 1;
  }
  if (lead < 0xc2 || lead > 0xf4) {
    return 0;
  }
  return 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
}

/// Some second bytes are ruled out: overlong forms, surrogates, and what is past U+10FFFF.
bool continues(std::string_view start, unsigned char next) {
  const unsigned char lead = start.size() == 1 ? start[0] : 0;
  return next >= 0x80 && next <= 0xbf && (lead != 0xe0 || next >= 0xa0) &&
         (lead != 0xed || next <= 0x9f) && (lead != 0xf0 || next >= 0x90) &&
         (lead != 0xf4 || next <= 0x8f);
}

}  // namespace

std::string Utf8Stream::add(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    if (!pending_.empty() && !continues(pending_, byte)) {
      text += finish();
    }
    pending_ += byte;
    const std::size_t length = sequence_length(pending_[0]);
    if (pending_.size() >= length) {
      text += length == 0 ? kReplacement : pending_;
      pending_.clear();
    }
  }
  return text;
}

std::string Utf8Stream::finish() {
  const bool cut_short = !pending_.empty();
  pending_.clear();
  return std::string(cut_short ? kReplacement : "");
}

}  // namespace headwise
