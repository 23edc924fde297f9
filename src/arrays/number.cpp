#include <algorithm>
#include <charconv>

#include "arrays/read_array.h"
#include "text/unicode.h"

namespace headwise::arrays {

std::optional<double> parse_number(std::string text) {
  std::ranges::transform(text, text.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  if (text == "true" || text == "false") {
    return text == "true" ? 1 : 0;
  }
  const char* const start = text.data() + (text.starts_with('+') && text[1] != '-' ? 1 : 0);
  double value = 0;
  const auto read = std::from_chars(start, text.data() + text.size(), value);
  const bool whole = read.ec == std::errc() && read.ptr == text.data() + text.size();
  return whole ? std::optional(value) : std::nullopt;
}

std::vector<std::int64_t> sizes_in(const std::string& shape) {
  std::vector<std::int64_t> sizes;
  for (std::size_t at = 0; (at = shape.find_first_not_of(", L", at)) != std::string::npos;) {
    at = std::from_chars(&shape[at], &shape[shape.size()], sizes.emplace_back()).ptr - shape.data();
  }
  return sizes;
}

std::string with_plain_numbers(std::string_view text) {
  std::u32string all = text::from_utf8(text, "the matrix");
  const auto is_in = [](char32_t c, std::u32string_view set) { return set.find(c) < set.size(); };
  for (std::size_t i = 0; i < all.size(); ++i) {
    const char32_t c = all[i];
    const bool follows_digit = i > 0 && all[i - 1] >= '0' && all[i - 1] <= '9';
    if (is_in(c, U"，；") ? follows_digit : c >= U'＋' && c <= U'９') {
      all[i] = c - U'０' + '0';
    } else if (is_in(c, U"\u2212\u2010\u2011\u2012\u2013\u2014\u00a0\u3000")) {
      all[i] = is_in(c, U"\u00a0\u3000") ? ' ' : '-';
    }
  }
  return text::to_utf8(all);
}

}  // namespace headwise::arrays
