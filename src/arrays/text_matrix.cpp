// Finds the numbers in a table, among titles, headings and row labels. What could be a number, or a
// missing one, is never left out for a guess: it is refused with its line and column.
#include <ATen/ops/tensor.h>

#include "arrays/read_array.h"
#include "data/table/records.h"
#include "text/pattern.h"

namespace headwise::arrays {
namespace {

using Cells = std::vector<std::string>;
using data::Record;
using text::Pattern;

constexpr const char* kAdvice =
    "; --skip says how many lines are above the numbers, and --labels how many columns before";

/// A missing value, or digits with a sign or a unit. "1st" and R's "[1,]" are words.
const Pattern kAlmostNumber(R"((?i)n\.?/?a\.?|<na>|null|none|nil|missing|##+|#(?:n/a|\S+[!?])|)"
                            R"((?!\d+(?:st|nd|rd|th)$|\[\d*,\d*\]$))"
                            R"([^\p{L}\p{N}]*+[\p{N}∞]\P{L}*+(?:(?:\p{L}\P{L}*+){0,3}|(?<= )\w+))");
const Pattern kLetter(R"(\P{L}*+\p{L}|\[\d*,\d*\])");
const Pattern kComment(R"( *#(?: .*|\p{L}\p{Ll}\D*)?|```\w*)");
const Pattern kMarkdownRule(R"((?=.*\|)[\s|:]*+-[-\s|:]*+)");
const Pattern kLabels("(?i)pos(?:ition)?|tokens?|words?");
const Pattern kTotal("(?i)(?:grand )?totals?:?|sum:?");
const Pattern kPair(R"([-+]?\d+,\d+)");
const Pattern kLongFraction(R"([-+]?\d,\d+[1-9])");
const Pattern kLeadingZero(R"(\P{L}*(?:\d,0\d+(?:,.*)?|-0,\d+))");
const Pattern kThousands(R"([-+]?[1-9]\d{0,2},\d{3})");

std::optional<double> value_of(std::string cell) {  // with either decimal mark
  std::replace(cell.begin(), cell.end() - (cell.empty() ? 0 : 1), ',', '.');
  return parse_number(std::move(cell));
}

bool is_number(const std::string& cell) { return value_of(cell).has_value(); }
bool could_be_number(const std::string& x) { return is_number(x) || kAlmostNumber.matches(x); }
bool is_word(const std::string& x) { return !could_be_number(x) && !kLetter.prefix_of(x).empty(); }
std::int64_t words_in(const Cells& cells) { return std::ranges::count_if(cells, is_word); }
bool is_text(const Cells& x) { return std::ranges::none_of(x, could_be_number) && words_in(x) > 0; }
bool names_rows(const std::string& x) { return data::is_index_heading(x) || kLabels.matches(x); }

/// Whether the cells, after any that are empty, are 0, 1, 2, ... or 1, 2, 3, ...
bool counts_up(const Cells& cells) {
  const auto first = std::ranges::find_if_not(cells, &std::string::empty);
  std::size_t next = first != cells.end() && *first == "1" ? 1 : 0;
  return std::all_of(first, cells.end(), [&](auto& x) { return x == std::to_string(next++); });
}

std::int64_t merit_as_numbers(data::Records rows) {
  std::int64_t merit = 0;
  for (const Record& row : rows) {
    const std::int64_t numbers = std::ranges::count_if(row.cells, is_number);
    const std::int64_t others = std::ssize(row.cells) - std::ranges::count(row.cells, "") - numbers;
    merit += row.width > 1 && numbers > 0 ? std::max<std::int64_t>(2 * numbers - others, 1) : 0;
  }
  return merit;
}

struct TextMatrix {
  template <class... Parts>
  void require(bool holds, const Record& row, std::size_t column, const Parts&... fault) const {
    TORCH_CHECK(holds, source, ", line ", row.line, ", column ", column + 1, ": ", fault...);
  }

  /// Whether a row at the top is a title or the headings. The last row shows what a row is like.
  bool is_above_the_numbers(const Record& row, const Record& next) const {
    const Record& last = rows.back();
    const std::int64_t words = words_in(row.cells);
    if (is_text(row.cells)) {  // unless it is a label whose numbers are all missing
      return words > 1 || words_in(last.cells) == 0 || row.width != last.width ||
             is_text(next.cells);
    }
    const auto corner =
        std::ranges::find_if_not(last.cells, &std::string::empty) - last.cells.begin();
    const bool has_index = !could_be_number(last.cells[corner]) || counts_up({next.cell(corner)});
    if (row.cell(corner).empty() && has_index && (words > 0 || counts_up(row.cells))) {
      return true;
    }
    const Cells numbers(row.cells.begin() + (is_word(row.cells[0]) ? 1 : 0), row.cells.end());
    const bool may_be_pandas =
        std::ranges::count(numbers, "0") > 0 || (words > 0 && names_rows(row.cells[0]));
    require(headings.width == row.width || !counts_up(numbers) || !may_be_pandas, row, corner,
            io::brief(row.text), " could be numbers or headings", kAdvice);
    return row.cells.size() != last.cells.size() &&
           words > std::max<std::int64_t>(words_in(last.cells), 1);
  }

  void leave_out_lines(std::int64_t skip) {
    const auto leave_out = [&](const Record& row) {
      array.notes.push_back(c10::str("left out line ", row.line, ": ", io::brief(row.text)));
      return true;
    };
    std::erase_if(rows, [&](const Record& row) {
      return kComment.matches(row.text) && !is_number(row.cell(1)) && leave_out(row);
    });
    TORCH_CHECK(!rows.empty() && rows.back().line > skip, source, " holds no numbers");
    auto top = rows.begin();
    for (; top + 1 != rows.end(); ++top) {
      Record row = *top;
      if (row.width + 1 == rows.back().width && row.text.find_first_of(" \"") == 0) {
        row.cells.emplace(row.cells.begin());  // pandas and R leave out the corner
      }
      if (!kMarkdownRule.matches(row.text) || top == rows.begin()) {
        if (skip >= 0 ? row.line > skip : !is_above_the_numbers(row, top[1])) {
          break;
        }
        leave_out(headings = row);
      }
    }
    rows.erase(rows.begin(), top);
  }

  /// Leaves the column out if it is among the user's `labels`; or else if it is text or an index.
  bool leave_out_column(std::size_t place, std::int64_t labels = -1) {
    const bool is_told = labels >= 0;
    Cells cells(rows.size());
    std::ranges::transform(rows, cells.begin(), [&](auto& row) { return row.cell(place); });
    const std::string& heading = headings.cell(place);
    const bool is_empty = heading.empty() && std::ranges::all_of(cells, &std::string::empty);
    const bool may_be_index =
        !is_empty && place == first && array.labels.empty() && headings.cells.size() >= end;
    const bool is_index = may_be_index && names_rows(heading);
    const bool counts_rows = may_be_index && (is_index || rows.size() > 1) && counts_up(cells);
    const bool is_corner = heading.empty() && headings.cells.size() <= headings.width;
    require(
        is_told || is_index == counts_rows || is_corner || !std::ranges::all_of(cells, is_number),
        rows[0], place, "this column could hold labels or numbers", kAdvice);
    const bool is_labels = is_told ? std::cmp_less(place, labels) : is_index || is_text(cells);
    if (!is_labels || is_empty) {
      return is_told ? is_labels : is_empty;
    }
    require(is_told || rows.size() < 3 || !kTotal.matches(cells.back()), rows.back(), place,
            "this could be a row of totals; remove it, or keep it with --labels");
    array.labels = counts_up(array.labels) ? cells : array.labels;
    array.notes.push_back(c10::str("left out column ", place + 1, ": ", io::brief(cells)));
    return true;
  }

  /// Whole numbers are not written as 1,05 or -0,5, and seldom as 2,25 or under a single heading.
  void refuse_commas_that_could_be_decimal() const {
    const bool are_pairs = std::ranges::all_of(rows, [](auto& x) { return kPair.matches(x.text); });
    const bool is_one_column =
        source.ends_with(".tsv") || (headings.width == 1 && headings.line + 1 == rows[0].line);
    for (const Record& row : rows) {
      const bool is_decimal = are_pairs && (is_one_column || kLongFraction.matches(row.text));
      require(!is_decimal && !kLeadingZero.matches(row.text), row, 1, "a comma in ",
              io::brief(row.text),
              " could separate columns or mark decimals; say which with --separator comma or "
              "semicolon");
    }
  }

  void read_numbers(std::size_t width) {
    const auto any_cell = [&](const auto& test) {
      return std::ranges::any_of(rows, [&](auto& row) {
        return std::ranges::any_of(row.cells, [&](auto& x) { return test(x) && is_number(x); });
      });
    };
    const bool has_point = any_cell([](auto& x) { return x.find('.') != x.npos; });
    const bool has_comma =
        any_cell([](auto& x) { return x.find(',') != x.npos && !kThousands.matches(x); });
    std::vector<double> values;
    for (const Record& row : rows) {
      require(row.cells.size() <= width && row.width >= end, row, std::min(row.width, width),
              "the table is ragged: line ", rows[0].line, " has ", width, " cells");
      for (std::size_t i = first; i < end; ++i) {
        const std::optional<double> value = value_of(row.cell(i));
        require(value.has_value(), row, i, value ? "" : io::brief(row.cell(i)), " is not a number",
                kAdvice);
        require(row.cell(i).find(',') == std::string::npos || (has_comma && !has_point), row, i,
                has_point ? "this has a comma, but others have a decimal point"
                          : "the comma could mark decimals or thousands");
        values.push_back(value.value_or(0));
      }
    }
    array.values = at::tensor(values).view({std::ssize(rows), -1});
  }

  const std::string& source;
  std::vector<Record> rows;
  Record headings;        // the last line that was left out at the top
  std::size_t first = 0;  // the columns of numbers are [first, end)
  std::size_t end = 0;
  Array array{.is_table = true};
};

}  // namespace

Array parse_table(std::string_view text, const std::string& source, const TableOptions& options) {
  data::Dialect dialect =
      data::dialect_of(text, source, options.separator, ",;\t| ", merit_as_numbers);
  dialect.keeps_blanks = false;
  TextMatrix table{source};
  data::split(text, dialect, source, [&](Record& row) { table.rows.push_back(std::move(row)); });
  table.leave_out_lines(options.skip);
  const Record& top = table.rows[0];
  const std::size_t width = table.end =
      std::max(top.cells.size(), std::min(table.headings.cells.size(), top.width));
  TORCH_CHECK(std::cmp_less(options.labels, width), source, " has no columns left after --labels");
  while (table.first + 1 < table.end && table.leave_out_column(table.first, options.labels)) {
    ++table.first;
  }
  while (table.first + 1 < table.end && table.rows.size() > 1 &&
         table.leave_out_column(table.end - 1)) {
    --table.end;
  }
  if (options.separator == 0 && dialect.separator == ',') {
    table.refuse_commas_that_could_be_decimal();
  }
  table.read_numbers(width);
  return std::move(table.array);
}

}  // namespace headwise::arrays
