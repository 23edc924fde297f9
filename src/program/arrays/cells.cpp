#include "program/arrays/cells.h"

#include <algorithm>
#include <array>

#include "program/arrays/number.h"

namespace headwise::arrays {
namespace {

/// The length of the blank that `text` starts with: a space, a tab or a no-break space.
std::size_t blank_length(std::string_view text) {
  if (text.starts_with("\u00a0")) {
    return 2;
  }
  return text.starts_with(' ') || text.starts_with('\t') ? 1 : 0;
}

class CellCutter {
 public:
  CellCutter(std::string_view text, char delimiter) : rest_(text), delimiter_(delimiter) {}

  std::vector<Line> lines() {
    std::vector<Line> lines;
    while (!rest_.empty()) {
      Line line{line_number_};
      skip_blanks();
      if (is_comment()) {
        rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      }
      do {
        line.cells.push_back(next_cell());
      } while (take_delimiter());
      while (!line.cells.empty() && line.cells.back().empty()) {
        line.cells.pop_back();
      }
      if (!line.cells.empty()) {
        lines.push_back(std::move(line));
      }
      take();  // the line's end
    }
    return lines;
  }

 private:
  /// A lone '#' before a delimiter heads a column of row numbers, and "#N/A" is a bad cell.
  bool is_comment() const {
    const bool is_heading = rest_.size() > 1 && delimiter_ != ' ' && rest_[1] == delimiter_;
    const bool is_spreadsheet_error = std::any_of(
        kErrors.begin(), kErrors.end(), [&](auto error) { return rest_.starts_with(error); });
    return rest_.starts_with('#') && !is_heading && !is_spreadsheet_error;
  }

  char take() {
    const char next = rest_.empty() ? '\n' : rest_[0];
    rest_.remove_prefix(rest_.empty() ? 0 : 1);
    line_number_ += next == '\n' ? 1 : 0;
    return next;
  }

  bool at_line_end() const { return rest_.empty() || rest_[0] == '\n'; }
  bool at_delimiter() const {
    return delimiter_ == ' ' ? blank_length(rest_) > 0 : rest_.starts_with(delimiter_);
  }

  bool take_delimiter() {
    const bool found = at_delimiter();
    rest_.remove_prefix(found && delimiter_ != ' ' ? 1 : 0);
    return found;
  }

  void skip_blanks() {
    while (blank_length(rest_) > 0 && (delimiter_ == ' ' || !at_delimiter())) {
      rest_.remove_prefix(blank_length(rest_));
    }
  }

  std::string next_cell() {
    skip_blanks();
    std::string cell;
    std::size_t without_last_blanks = 0;
    bool quoted = rest_.starts_with('"');
    rest_.remove_prefix(quoted ? 1 : 0);
    while (quoted ? !rest_.empty() : !at_line_end() && !at_delimiter()) {
      if (const std::size_t blank = blank_length(rest_); blank > 0) {
        cell += cell.empty() ? "" : " ";
        rest_.remove_prefix(blank);
      } else if (quoted && rest_.starts_with('"') && !rest_.starts_with("\"\"")) {
        quoted = false;
        take();
      } else {
        rest_.remove_prefix(quoted && rest_.starts_with('"') ? 1 : 0);
        cell += take();
        without_last_blanks = cell.size();
      }
    }
    // A quote that never closes stays, so that the cell is refused rather than misread.
    return (quoted ? "\"" : "") + cell.substr(0, without_last_blanks);
  }

  static constexpr std::array<std::string_view, 7> kErrors{"#N/A",  "#DIV/0", "#VALUE", "#REF",
                                                           "#NAME", "#NUM",   "#NULL"};
  std::string_view rest_;
  char delimiter_;
  std::int64_t line_number_ = 1;
};

/// How well the cells of `line` pass for numbers, beside what may be labels.
std::int64_t merit_of(const Line& line) {
  std::int64_t merit = 0;
  for (std::string cell : line.cells) {
    std::ranges::replace(cell, ',', '.');
    const bool is_label = line.cells.size() > 1 && cell.find_first_of("0123456789-") != 0;
    if (parse_number(cell)) {
      ++merit;
    } else if (!is_label && !cell.empty()) {
      merit -= 1000;
    }
  }
  return merit;
}

}  // namespace

std::vector<Line> split_into_cells(std::string_view text, char delimiter) {
  return CellCutter(text, delimiter).lines();
}

char delimiter_of(std::string_view text) {
  if (text.starts_with("sep=") && text.size() > 5 && text[5] == '\n') {
    return text[4];
  }
  // A tab, semicolon or bar is never part of a number, so one between cells settles it.
  for (const char delimiter : {';', '\t', '|'}) {
    const std::vector<Line> lines = split_into_cells(text, delimiter);
    if (!lines.empty() && lines.back().cells.size() > 1 && !lines.back().cells[0].ends_with(',')) {
      return delimiter;
    }
  }
  const std::vector<Line> by_commas = split_into_cells(text, ',');
  const std::vector<Line> by_blanks = split_into_cells(text, ' ');
  return by_commas.empty() || by_blanks.empty() ||
                 merit_of(by_commas.back()) >= merit_of(by_blanks.back())
             ? ','
             : ' ';
}

}  // namespace headwise::arrays
