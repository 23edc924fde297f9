#include "program/arrays/number.h"

#include <algorithm>
#include <charconv>

namespace headwise::arrays {

std::optional<double> parse_number(std::string text) {
  constexpr std::string_view kMinusSign = "\u2212";
  std::ranges::transform(text, text.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  if (text == "true" || text == "false") {
    return text == "true" ? 1 : 0;
  }
  if (text.starts_with(kMinusSign)) {
    text.replace(0, kMinusSign.size(), "-");
  } else if (text.starts_with('+') && !text.starts_with("+-")) {
    text.erase(0, 1);
  }
  double value = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = read.ec == std::errc() && read.ptr == text.data() + text.size();
  return whole ? std::optional(value) : std::nullopt;
}

}  // namespace headwise::arrays
