#include "program/printing.h"

#include <c10/util/StringUtil.h>
#include <sys/ioctl.h>
#include <unicode/uchar.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "text/unicode.h"

namespace headwise::program {
namespace {

/// Control codes, but for those `kept`, become their pictures.
std::string with_pictures(std::string_view bytes, std::u32string_view kept) {
  std::u32string characters = text::from_utf8(text::valid_utf8(bytes), "the text");
  for (char32_t& c : characters) {
    if (u_charType(static_cast<UChar32>(c)) == U_CONTROL_CHAR &&
        kept.find(c) == std::u32string_view::npos) {
      const char32_t picture = c < ' ' ? U'␀' + c : U'\uFFFD';
      c = c == '\n' ? U'↵' : picture;
    }
  }
  return text::to_utf8(characters);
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

std::string printable(std::string_view bytes) { return with_pictures(bytes, U""); }

std::string printable_lines(std::string_view text) { return with_pictures(text, U"\n\t"); }

std::string for_terminal(std::string_view text) {
  return isatty(STDOUT_FILENO) != 0 ? printable_lines(text) : std::string(text);
}

std::size_t display_width(std::string_view cell) {
  std::size_t width = 0;
  for (const UChar32 c : text::from_utf8(text::valid_utf8(cell), "a cell")) {
    const std::int32_t kind = u_getIntPropertyValue(c, UCHAR_EAST_ASIAN_WIDTH);
    if ((U_GET_GC_MASK(c) & (U_GC_MN_MASK | U_GC_ME_MASK | U_GC_CF_MASK)) == 0) {
      width += kind == U_EA_WIDE || kind == U_EA_FULLWIDTH ? 2 : 1;
    }
  }
  return width;
}

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

int terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
}

void print_table(std::ostream& stream, const std::vector<std::vector<std::string>>& rows,
                 std::size_t text_columns) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], display_width(row[i]));
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - display_width(row[i]), ' ');
      line += (i < text_columns ? row[i] + padding : padding + row[i]) + "  ";
    }
    stream << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

}  // namespace headwise::program
