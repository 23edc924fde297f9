#include <algorithm>
#include <charconv>

#include "program/arrays/read_array.h"

namespace headwise::arrays {

std::optional<double> parse_number(std::string text) {
  std::ranges::transform(text, text.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  if (text == "true" || text == "false") {
    return text == "true" ? 1 : 0;
  }
  for (const std::string_view dash : {"\u2212", "\u2010", "\u2011", "\u2012", "\u2013", "\u2014"}) {
    for (std::size_t at = 0; (at = text.find(dash, at)) < 400;) {  // no number is longer
      text.replace(at, dash.size(), "-");
    }
  }
  const char* const start = text.data() + (text.starts_with('+') && text[1] != '-' ? 1 : 0);
  double value = 0;
  const auto read = std::from_chars(start, text.data() + text.size(), value);
  const bool whole = read.ec == std::errc() && read.ptr == text.data() + text.size();
  return whole ? std::optional(value) : std::nullopt;
}

}  // namespace headwise::arrays
