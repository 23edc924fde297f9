// Finds the numbers in a table, among titles, headings and row labels. What could be a number, or a
// missing one, is never left out for a guess: it is refused with its line and column.
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <span>
#include <utility>

#include "program/arrays/read_array.h"
#include "program/tables/records.h"
#include "text/pattern.h"

namespace headwise::arrays {
namespace {

using Cells = std::span<const std::string>;
using tables::Record;
using text::Pattern;

/// A missing value, or digits with a sign or a unit. "1st" and R's "[1,]" are words.
const Pattern kAlmostNumber(R"((?i)n\.?/?a\.?|<na>|null|none|nil|missing|#+|#(?:n/a|\S+[!?])|)"
                            R"((?!\d+(?:st|nd|rd|th)$|\[\d*,\d*\]$))"
                            R"([^\p{L}\p{N}]*+[\p{N}∞]\P{L}*+(?:\p{L}\P{L}*+){0,3})");
const Pattern kLetter(R"(\P{L}*+\p{L}|\[\d*,\d*\])");
const Pattern kComment(R"( *#(?: +[^ ,;|\t].*|\p{L}\p{Ll}[^\d,;|\t]*|$)|\[ \w+Type\{.*|```\w*)");
const Pattern kMarkdownRule(R"((?=.*\|)[\s|:]*+-[-\s|:]*+)");
const Pattern kRowName(R"((?i)|#|id|index|row|pos(?:ition)?|tokens?|words?|no\.?|Unnamed: 0)");

std::optional<double> value_of(std::string cell) {  // with either decimal mark
  std::replace(cell.begin(), cell.end() - (cell.empty() ? 0 : 1), ',', '.');
  return parse_number(std::move(cell));
}

bool is_number(const std::string& cell) { return value_of(cell).has_value(); }
bool could_be_number(const std::string& cell) {
  return is_number(cell) || (!cell.empty() && cell != "#" && kAlmostNumber.matches(cell));
}
bool is_word(const std::string& cell) {
  return !could_be_number(cell) && !kLetter.prefix_of(cell).empty();
}
bool is_filled(const std::string& cell) { return !cell.empty(); }
bool is_text(Cells cells) {
  return std::ranges::none_of(cells, could_be_number) && std::ranges::any_of(cells, is_word);
}

bool is_text_column(Cells cells) {  // "2 metres" can be a title, but not a label
  static const Pattern kAmount(R"([^\p{L}\d]?[\d.,]*\d\s.*)");
  return is_text(cells) && std::ranges::none_of(cells, [](auto& x) { return kAmount.matches(x); });
}

/// Whether the cells are 0, 1, 2, ... or 1, 2, 3, ...
bool counts_up(Cells cells) {
  std::size_t next = !cells.empty() && cells[0] == "1" ? 1 : 0;
  return std::ranges::all_of(cells, [&](const auto& x) { return x == std::to_string(next++); });
}

char separator_of(std::string_view text) {
  constexpr std::size_t kSampleBytes = 1 << 16;
  std::pair<char, std::int64_t> best{',', 0};
  for (const char separator : {'\t', ';', '|', ',', ' '}) {
    std::int64_t merit = 0;
    for (const Record& row : tables::sample_rows(text.substr(0, kSampleBytes), separator)) {
      const std::int64_t numbers = std::ranges::count_if(row.cells, is_number);
      const std::int64_t others = std::ranges::count_if(row.cells, is_filled) - numbers;
      merit += row.width > 1 && numbers > 0 ? std::max<std::int64_t>(2 * numbers - others, 1) : 0;
    }
    best = merit > best.second ? std::pair(separator, merit) : best;
  }
  return text.starts_with("sep=") && text.find('\n') == 5 ? text[4] : best.first;
}

class Table {
 public:
  Table(std::string_view text, const std::string& source, const TableOptions& options)
      : source_(source),
        lines_(c10::split(text, '\n')),
        separator_(options.separator != 0 ? options.separator : separator_of(text)),
        rows_(tables::csv_rows(text, separator_, source)) {
    leave_out_lines(options.skip);
    leave_out_columns(options.labels);
  }

  Array read() {
    static const Pattern kGrouped(R"([-+]?[1-9]\d{0,2},\d{3})");
    std::vector<double> values;
    std::pair<const Record*, std::size_t> comma;  // the first in a number
    bool has_point = false;
    bool has_decimal_comma = false;
    for (const Record& row : rows_) {
      require(row.cells.size() <= width_, row, width_, "the table is ragged: line ", rows_[0].line,
              " has ", width_, " cells");
      for (std::size_t column = first_; column < end_; ++column) {
        const std::string& text = cell(row, column);
        require(column < row.width, row, column, "the table is ragged: this line ends too early");
        const std::optional<double> value = value_of(text);
        require(value.has_value(), row, column, value ? "" : io::brief(text), " is not a number",
                &row == rows_.data() || column == first_ ? kAdvice : "");
        require(separator_ != ',' || column == first_ || text[0] != '0' || text.size() == 1 ||
                    text.find_first_not_of("0123456789") != std::string::npos,
                row, column, text,
                " looks like the end of a number with a comma in it; separate the columns with "
                "semicolons");
        values.push_back(value.value_or(0));
        has_point = has_point || text.find('.') != std::string::npos;
        if (text.find(',') != std::string::npos) {
          comma = comma.first == nullptr ? std::pair(&row, column) : comma;
          has_decimal_comma = has_decimal_comma || !kGrouped.matches(text);
        }
      }
    }
    if (const auto [row, column] = comma; row != nullptr) {
      require(!has_point, *row, column, "this has a comma, but other numbers have a decimal point");
      require(has_decimal_comma, *row, column, "the comma could mark decimals or thousands");
      array_.notes.emplace_back("read its commas as decimal marks");
    }
    array_.values = at::tensor(values).view({std::ssize(rows_), -1});
    return std::move(array_);
  }

 private:
  static constexpr const char* kAdvice =
      "; --skip says how many lines are above the numbers, and --labels how many columns before";

  template <class... Parts>
  void require(bool holds, const Record& row, std::size_t column, const Parts&... fault) const {
    TORCH_CHECK(holds, source_, ", line ", row.line, ", column ", column + 1, ": ", fault...);
  }

  static const std::string& cell(const Record& row, std::size_t column) {
    static const std::string kEmpty;
    return column < row.cells.size() ? row.cells[column] : kEmpty;
  }

  std::vector<std::string> column(std::size_t place) const {
    std::vector<std::string> cells(rows_.size());
    std::ranges::transform(rows_, cells.begin(), [&](auto& row) { return cell(row, place); });
    return cells;
  }

  std::string_view line_of(const Record& row) const { return lines_[row.line - 1]; }

  /// As pandas and R write a line of headings that has none for the row numbers.
  bool lacks_a_corner(const Record& row) const {
    return separator_ == '\t' || line_of(row).find_first_of(" \"") == 0;
  }

  /// `last` is the last row of numbers, which shows what a row is like.
  bool is_title_or_headings(const Record& row, const Record& last) const {
    const std::size_t size = last.cells.size();
    const std::size_t corner = std::ranges::find_if(last.cells, is_filled) - last.cells.begin();
    const Cells rest = Cells(row.cells).subspan(std::min(corner + 1, row.cells.size()));
    const bool has_words = std::ranges::any_of(rest, is_word);
    const bool has_label = !could_be_number(last.cells[corner]);
    if (is_text(row.cells)) {  // unless it is a label whose numbers are all missing
      const Record& next = *std::next(&row);
      const bool is_among_rows = (separator_ != ' ' && headings_.width == size) ||
                                 (row.width >= size && next.line == row.line + 1);
      return has_words || !has_label || !is_among_rows || is_text(next.cells);
    }
    if (cell(row, corner).empty() || (row.width + 1 == size && lacks_a_corner(row))) {
      const auto below = &last - &row;
      return (has_label || last.cells[corner] == std::to_string(below) ||
              last.cells[corner] == std::to_string(below - 1)) &&
             (has_words || counts_up(cell(row, corner).empty() ? rest : row.cells));
    }
    require(!kRowName.matches(cell(row, corner)) || !counts_up(rest), row, corner,
            "this line could be numbers or headings", kAdvice);
    return is_word(cell(row, corner)) && row.cells.size() != size &&
           (has_words || (!has_label && row.cells.size() != size + 1));
  }

  void leave_out_lines(std::int64_t skip) {
    const auto leave_out = [&](const Record& row) {
      array_.notes.push_back(c10::str("left out line ", row.line, ": ", io::brief(line_of(row))));
      return true;
    };
    std::erase_if(rows_, [&, bottom = rows_.empty() ? Record() : rows_.back()](const Record& row) {
      const bool is_token = separator_ == ' ' && row.width == bottom.width && row.width > 1 &&
                            is_number(row.cells[1]) && !is_number(cell(bottom, 0));
      return !is_token && kComment.matches(line_of(row)) && leave_out(row);
    });
    auto end = rows_.end();
    while (end != rows_.begin() && is_text(end[-1].cells)) {
      --end;
    }
    TORCH_CHECK(end != rows_.begin() && end[-1].line > skip, source_, " holds no numbers");
    const auto filled = std::ranges::count_if(end[-1].cells, is_filled);
    auto top = rows_.begin();
    for (; top + 1 != end; ++top) {
      const bool is_ruled = top + 2 != end && kMarkdownRule.matches(line_of(top[1]));
      if (skip >= 0 ? top->line > skip : !is_ruled && !is_title_or_headings(*top, end[-1])) {
        break;
      }
      require(skip >= 0 || !is_ruled || std::ranges::count_if(top->cells, is_number) < filled, *top,
              0, "these headings are numbers; remove the rule below them, or give --skip");
      leave_out(*top);
      headings_ = top->width > 1 ? *top : headings_;
      top += is_ruled ? 1 : 0;
    }
    if (end != rows_.end() && end->line > end[-1].line + 1) {  // notes, below an empty line
      std::for_each(end, rows_.end(), leave_out);
      rows_.erase(end, rows_.end());
    }
    rows_.erase(rows_.begin(), top);
  }

  bool holds_labels(std::size_t place) const {
    const std::vector<std::string> cells = column(place);
    const Record& top = rows_[0];
    if (place == 0 && headings_.width + 1 == top.width && rows_.size() > 1 && counts_up(cells)) {
      require(lacks_a_corner(headings_), top, 0, "this column could count the rows", kAdvice);
      return true;
    }
    const std::string& heading = cell(headings_, place);
    const bool has_headings = headings_.cells.size() >= end_;
    if (has_headings && kRowName.matches(heading) && array_.labels.empty()) {
      require(heading.empty() || counts_up(cells) || !std::ranges::all_of(cells, is_number), top,
              place, "this column could hold labels or numbers", kAdvice);
      return true;
    }
    return is_text_column(cells) ||
           (std::ranges::none_of(cells, is_filled) && (!has_headings || heading.empty()));
  }

  void leave_out_columns(std::int64_t labels) {
    static const Pattern kTotal("(?i)(?:grand )?totals?:?|sum:?");
    const auto leave_out = [&](std::size_t place) {
      if (const auto cells = column(place); std::ranges::any_of(cells, is_filled)) {
        array_.labels = counts_up(array_.labels) || first_ == 0 ? cells : array_.labels;
        array_.notes.push_back(c10::str("left out column ", place + 1, ": ", io::brief(cells)));
      }
    };
    const std::size_t headed =
        headings_.cells.size() <= rows_[0].width ? headings_.cells.size() : 0;
    end_ = width_ = std::max(rows_[0].cells.size(), headed);
    while (labels >= 0 ? std::cmp_less(first_, labels)
                       : first_ + 1 < end_ && holds_labels(first_)) {
      TORCH_CHECK(first_ + 1 < end_, source_, " has no columns left after --labels");
      const std::string& last = cell(rows_.back(), first_);
      require(labels >= 0 || rows_.size() < 3 || last.empty() || !kTotal.matches(last),
              rows_.back(), first_,
              "this could be a row of totals; remove it, or keep it with --labels");
      leave_out(first_++);
    }
    while (first_ + 1 < end_ && (rows_.size() > 1 || headed > 0) &&
           is_text_column(column(end_ - 1))) {
      leave_out(--end_);
    }
  }

  const std::string& source_;
  std::vector<std::string_view> lines_;
  char separator_;
  std::vector<Record> rows_;
  Record headings_;
  std::size_t first_ = 0;  // the columns of numbers are [first_, end_)
  std::size_t end_ = 0;
  std::size_t width_ = 0;
  Array array_{.is_table = true};
};

}  // namespace

Array parse_table(std::string text, const std::string& source, const TableOptions& options) {
  for (std::size_t at = 0; (at = text.find("\u00a0", at)) != std::string::npos;) {
    text.replace(at, 2, "  ");
  }
  return Table(text + '\n', source, options).read();
}

}  // namespace headwise::arrays
