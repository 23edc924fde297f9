// An SVG drawing with a title, in pixels from its top left.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>

namespace headwise::charts {

class Canvas {
 public:
  static constexpr double kTop = 62;  // the title and the note are above it

  /// Generous, for text of the usual size.
  static double width_of(const std::string& words) {
    const auto starts_a_character = [](char c) { return (c & 0xc0) != 0x80; };
    const auto characters = static_cast<double>(std::ranges::count_if(words, starts_a_character));
    return 4 * (characters + static_cast<double>(words.size()) + 4);
  }

  /// It grows as wide as its title needs. `left` is negative where labels need more room.
  Canvas(double left, double right, double height, const std::string& title,
         const std::string& note) {
    const double width = std::max({right - left, width_of(title) * 16 / 13, width_of(note)});
    svg_.imbue(std::locale::classic());
    svg_.precision(5);
    svg_ << R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox=")" << left << " 0 " << width << ' '
         << height << R"(" font-family="sans-serif" font-size="13" fill="#222">)" << '\n';
    box(left, 0, width, height, "#fff");
    text(left + width / 2, 24, title, R"(text-anchor="middle" font-size="16")");
    text(left + width / 2, 44, note, R"(text-anchor="middle" fill="#666")");
  }

  void text(double x, double y, const std::string& words, const char* attributes = "") {
    svg_ << R"(<text x=")" << x << R"(" y=")" << y << "\" " << attributes << '>';
    for (const char c : words) {
      c == '<' || c == '>' || c == '&' ? svg_ << "&#" << int{c} << ';' : svg_ << c;
    }
    svg_ << "</text>\n";
  }

  /// It reads upwards, and is anchored at its "middle" or its "end".
  void upright_text(double x, double y, const std::string& words, const std::string& anchor) {
    text(-y, x, words, (R"svg(transform="rotate(-90)" text-anchor=")svg" + anchor + '"').c_str());
  }

  void box(double x, double y, double width, double height, const char* colour,
           double opacity = 1) {
    add("rect", R"(x=")", x, R"(" y=")", y, R"(" width=")", width, R"(" height=")", height,
        R"(" fill=")", colour, R"(" opacity=")", opacity, '"');
  }

  /// An empty element, whose attributes are `pieces`.
  template <class... Pieces>
  void add(const char* element, const Pieces&... pieces) {
    ((svg_ << '<' << element << ' ') << ... << pieces) << "/>\n";
  }

  std::string finish() { return svg_.str() + "</svg>\n"; }

 private:
  std::ostringstream svg_;
};

}  // namespace headwise::charts
