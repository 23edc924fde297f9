#include "program/table.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "headwise/text/tokenizer.h"
#include "text/decoder.h"

namespace headwise::program {
namespace {

std::size_t characters_in(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string fixed(double value, int decimals) {
  return c10::str(std::fixed, std::setprecision(decimals), value);
}

std::string rounded(double value) {
  const double digits = std::isnormal(value) ? std::floor(std::log10(std::abs(value))) + 1 : 3;
  return fixed(value, static_cast<int>(std::clamp(3 - digits, 0.0, 9.0)));
}

std::string scientific(double value) {
  return c10::str(std::scientific, std::setprecision(1), value);
}

std::string printable(std::string_view bytes) {
  Utf8Stream stream;
  std::string valid = stream.add(bytes);
  valid += stream.finish();
  std::u32string characters = text::from_utf8(valid, "a label");
  for (char32_t& c : characters) {
    if (c < ' ' || (c >= 0x7f && c <= 0x9f)) {
      c = c == '\n' ? U'↵' : U'\uFFFD';
    }
  }
  return text::to_utf8(characters);
}

std::string list_of(const std::map<std::string, std::int64_t>& counts) {
  constexpr std::size_t kMostListed = 10;
  std::vector<std::string> first;
  for (auto entry = counts.begin(); entry != counts.end() && first.size() < kMostListed; ++entry) {
    first.push_back('"' + printable(entry->first) + '"');
  }
  const std::size_t rest = counts.size() - first.size();
  return c10::Join(", ", first) + (rest > 0 ? c10::str(" and ", rest, " more") : "");
}

void print_table(std::ostream& stream, const std::vector<std::vector<std::string>>& rows,
                 std::size_t text_columns) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], characters_in(row[i]));
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - characters_in(row[i]), ' ');
      line += (i < text_columns ? row[i] + padding : padding + row[i]) + "  ";
    }
    stream << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

}  // namespace headwise::program
