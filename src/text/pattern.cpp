#include "text/pattern.h"

#include <c10/util/Exception.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

namespace headwise::text {
namespace {

PCRE2_SPTR as_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_reason(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Pattern::Pattern(const std::string& expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(as_units(expression), expression.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  TORCH_CHECK(code != nullptr,
              "the tokenizer's regular expression is not supported: ", pcre2_reason(error),
              " at offset ", offset);
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

std::vector<std::string_view> Pattern::split(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* edges = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> pieces;
  for (std::size_t done = 0; done < text.size();) {
    const int found =
        pcre2_match(static_cast<pcre2_code*>(code_.get()), as_units(text), text.size(), done,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) {
      pieces.push_back(text.substr(done));
      break;
    }
    TORCH_CHECK(found >= 0, "the tokenizer's regular expression failed: ", pcre2_reason(found));
    if (edges[0] > done) {
      pieces.push_back(text.substr(done, edges[0] - done));
    }
    pieces.push_back(text.substr(edges[0], edges[1] - edges[0]));
    done = edges[1];
  }
  return pieces;
}

}  // namespace headwise::text
