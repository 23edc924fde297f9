// Finds the numbers in a table, among titles, headings and row labels. It never guesses: what
// could be read in two ways is refused with its line and column.
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <regex>

#include "io/json.h"
#include "program/arrays/cells.h"
#include "program/arrays/number.h"
#include "program/arrays/read_array.h"

namespace headwise::arrays {
namespace {

constexpr std::size_t kLongestNumber = 400;

/// The cell's value, with either decimal mark.
std::optional<double> value_of(std::string cell) {
  std::ranges::replace(cell, ',', '.');
  return cell.size() <= kLongestNumber ? parse_number(cell) : std::nullopt;
}

bool is_number(const std::string& cell) { return value_of(cell).has_value(); }

/// Text that cannot be a mistyped number, as "1.2.3" or "1O" could.
bool is_words(const std::string& cell) {
  const auto is_letter = [](unsigned char c) { return std::isalpha(c) != 0 || c >= 0x80; };
  const bool starts_like_a_number = cell.find_first_of("0123456789+-.#") == 0;
  return !cell.empty() && !is_number(cell) &&
         (!starts_like_a_number || std::ranges::count_if(cell, is_letter) >= 2 || cell == "#");
}

/// Whether the cells are 0, 1, 2, ... or 1, 2, 3, ...
bool counts_up(const std::vector<std::string>& cells) {
  const std::size_t first = !cells.empty() && cells[0] == "1" ? 1 : 0;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(first + i)) {
      return false;
    }
  }
  return true;
}

class Table {
 public:
  Table(std::vector<Line> lines, char delimiter, const std::string& source, const char* line_word)
      : lines_(std::move(lines)), delimiter_(delimiter), source_(source), line_word_(line_word) {
    TORCH_CHECK(!lines_.empty(), source_, " holds no numbers");
  }

  /// Takes away empty first columns, titles, a line of headings, and row labels on either side.
  /// Gives those labels: the ones on the left, or else the ones next to the numbers on the right.
  Labels strip_margins() {
    while (std::ranges::all_of(lines_, [&](const Line& line) {
      return line.cells.size() == 1 ? !is_number(line.cells[0]) && &line != &lines_.back()
                                    : cell(line, 0).empty() && line.cells.size() > first_column_;
    })) {
      ++first_column_;
    }
    std::optional<Line> headings;
    auto line = lines_.begin();
    for (; line + 1 != lines_.end() && is_heading(*line); ++line) {
      headings = *line;
    }
    lines_.erase(lines_.begin(), line);
    Labels left;
    Labels right;
    if (has_labels(headings)) {
      refuse_row_of_totals();
      std::ranges::transform(lines_, std::back_inserter(left),
                             [&](const Line& each) { return cell(each, 0); });
      ++first_column_;
    }
    while (lines_.size() > 1 && std::ranges::all_of(lines_, [&](const Line& each) {
             return each.cells.size() > first_column_ + 1 && is_words(each.cells.back());
           })) {
      right.clear();
      for (Line& each : lines_) {
        right.push_back(each.cells.back());
        each.cells.pop_back();
      }
    }
    return left.empty() ? right : left;
  }

  at::Tensor numbers() const {
    const std::size_t width = std::max(lines_.front().cells.size(), first_column_ + 1);
    std::vector<double> values;
    for (const Line& line : lines_) {
      for (std::size_t column = first_column_; column < std::max(width, line.cells.size());
           ++column) {
        require(column < width && column < line.cells.size(), line, column,
                "the table is ragged: ", line_word_, " ", lines_.front().number, " has ",
                lines_.front().cells.size(), " cells, but this has ", line.cells.size());
        const std::optional<double> value = value_of(line.cells[column]);
        require(value.has_value(), line, column, io::brief(line.cells[column]), " is not a number");
        values.push_back(value.value_or(0));
      }
    }
    check_decimal_marks();
    return at::tensor(values).view({std::ssize(lines_), -1});
  }

 private:
  template <class... Parts>
  void require(bool holds, const Line& line, std::size_t column, const Parts&... fault) const {
    TORCH_CHECK(holds, source_, ", ", line_word_, " ", line.number, ", column ", column + 1, ": ",
                fault...);
  }

  std::string cell(const Line& line, std::size_t column) const {
    return first_column_ + column < line.cells.size() ? line.cells[first_column_ + column] : "";
  }

  bool is_heading(const Line& line) const {
    const std::vector<std::string>& cells = line.cells;
    if (std::ranges::none_of(cells, is_number)) {
      return std::ranges::any_of(cells, is_words);
    }
    const std::vector<std::string> rest(cells.begin() + std::min(first_column_ + 1, cells.size()),
                                        cells.end());
    if (cell(line, 0).empty()) {  // numbered columns, under an empty corner
      return counts_up(rest);
    }
    // A title such as "Run 3 of 5", cut at its blanks or commas, has words where no row could.
    const Line& last = lines_.back();
    const bool could_be_a_labelled_row =
        std::ranges::none_of(rest, is_words) &&
        (is_words(cell(last, 0)) || cells.size() == last.cells.size() + 1);
    return is_words(cell(line, 0)) && cells.size() != last.cells.size() && !could_be_a_labelled_row;
  }

  bool has_labels(const std::optional<Line>& headings) const {
    std::vector<std::string> firsts;
    firsts.reserve(lines_.size());
    for (const Line& line : lines_) {
      firsts.push_back(cell(line, 0));
    }
    const std::size_t columns = lines_.back().cells.size();
    if (columns <= first_column_ + 1 || std::ranges::all_of(firsts, is_words)) {
      return columns > first_column_ + 1;
    }
    if (!headings || headings->cells.size() == 1) {
      return false;
    }
    static const std::regex kRowName("|#|id|index|row|position|pos|token|no\\.?|Unnamed: 0",
                                     std::regex::icase);
    const bool has_corner = headings->cells.size() == columns &&
                            std::regex_match(cell(*headings, 0).substr(0, 20), kRowName);
    // R leaves the heading of the row numbers out; so does a title of one word too few.
    const bool lacks_corner = headings->cells.size() + 1 == columns;
    require(!has_corner || counts_up(firsts) || cell(*headings, 0).empty() || !is_number(firsts[0]),
            lines_.front(), first_column_,
            "this column could hold labels or numbers; empty its heading if they are labels, or "
            "rename it");
    return has_corner || (lacks_corner && counts_up(firsts) && firsts.size() > 2);
  }

  /// A last row labelled "Total" could be a spreadsheet's sums, or the token of that name.
  void refuse_row_of_totals() const {
    static const std::regex kTotal("(grand )?totals?:?|sum:?", std::regex::icase);
    require(lines_.size() < 3 || !std::regex_match(cell(lines_.back(), 0).substr(0, 20), kTotal),
            lines_.back(), first_column_,
            "this could be a row of totals; remove it, or give it another label");
  }

  /// "1,234" is a thousand or a fraction; only another cell can tell.
  void check_decimal_marks() const {
    static const std::regex kGrouped(R"([-+]?[1-9]\d{0,2},\d{3})");
    static const std::regex kFraction(R"(0\d+)");
    using Place = std::pair<const Line*, std::size_t>;
    Place point;
    Place comma;
    bool comma_is_decimal = false;
    for (const Line& line : lines_) {
      for (std::size_t column = first_column_; column < line.cells.size(); ++column) {
        const std::string& text = line.cells[column];
        require(delimiter_ != ',' || column == first_column_ || !std::regex_match(text, kFraction),
                line, column, text,
                " looks like the end of a number with a comma in it; separate the columns with "
                "semicolons");
        point = text.find('.') != std::string::npos ? Place{&line, column} : point;
        if (text.find(',') != std::string::npos) {
          comma = comma.first == nullptr ? Place{&line, column} : comma;
          comma_is_decimal = comma_is_decimal || !std::regex_match(text, kGrouped);
        }
      }
    }
    if (const auto [line, column] = comma; line != nullptr) {
      require(point.first == nullptr, *line, column, line->cells[column],
              " has a comma, but other numbers have a decimal point");
      require(comma_is_decimal, *line, column, "the comma in ", line->cells[column],
              " could mark decimals or thousands; use a decimal point, or no mark");
    }
  }

  std::vector<Line> lines_;
  char delimiter_;
  const std::string& source_;
  const char* line_word_;
  std::size_t first_column_ = 0;
};

}  // namespace

at::Tensor parse_table(std::string_view text, const std::string& source, Labels* labels) {
  const char delimiter = delimiter_of(text);
  Table table(split_into_cells(text, delimiter), delimiter, source, "line");
  const Labels found = table.strip_margins();
  if (labels != nullptr) {
    *labels = found;
  }
  return table.numbers();
}

at::Tensor parse_inline(std::string_view text, const std::string& source) {
  std::string rows(text.starts_with('[') && text.ends_with(']') ? text.substr(1, text.size() - 2)
                                                                : text);
  std::ranges::replace(rows, ';', '\n');
  const char delimiter = rows.find(',') == std::string::npos ? ' ' : ',';
  return Table(split_into_cells(rows, delimiter), delimiter, source, "row").numbers();
}

}  // namespace headwise::arrays
