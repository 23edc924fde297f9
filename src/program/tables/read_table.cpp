#include "program/tables/read_table.h"

#include <fcntl.h>

#include <algorithm>
#include <bitset>
#include <charconv>
#include <span>

#include "io/files.h"
#include "io/json.h"
#include "program/tables/records.h"
#include "text/decoder.h"

namespace headwise::tables {
namespace {

/// How far down the headings may be.
constexpr std::size_t kMostTitleRows = 10;

using Rows = std::span<const Record>;

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string cell_at(const Record& row, std::size_t column) {
  return column < row.cells.size() ? row.cells[column] : "";
}

std::optional<std::size_t> number_in(const std::string& column) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(column.data(), column.data() + column.size(), number);
  return error == std::errc() && *end == '\0' ? std::optional(number) : std::nullopt;
}

std::optional<std::size_t> place_of(const std::string& heading, const Record& row) {
  auto found = std::ranges::find(row.cells, heading);
  if (found == row.cells.end()) {
    found = std::ranges::find(row.cells, in_lower_case(heading), in_lower_case);
  }
  return found == row.cells.end() ? std::nullopt : std::optional(found - row.cells.begin());
}

/// The first of the top rows that has each of those columns which are not numbers.
std::optional<std::size_t> row_that_names(const Columns& columns, Rows rows) {
  for (std::size_t i = 0; i < std::min(rows.size(), kMostTitleRows); ++i) {
    const auto has = [&](const std::string& each) {
      return number_in(each) || place_of(each, rows[i]);
    };
    if (std::ranges::all_of(columns, has)) {
      return i;
    }
  }
  return std::nullopt;
}

bool is_usual_heading(const std::string& cell) {
  constexpr std::array kWords{"answer", "category", "class",    "input",    "label",
                              "output", "prompt",   "question", "sentence", "source",
                              "src",    "target",   "text",     "tgt",      "word"};
  return std::ranges::count(kWords, in_lower_case(cell)) > 0;
}

/// Whether a cell stands out from those below it: it has a character that none of them has, or no
/// digit where all have one, or it is the only one not to recur.
bool stands_out(const std::string& cell, std::size_t column, Rows below) {
  const auto has_digit = [](const std::string& text) {
    return text.find_first_of("0123456789") != std::string::npos;
  };
  std::bitset<256> bytes;
  std::map<std::string, std::size_t> counts;
  bool all_have_digits = true;
  for (const Record& row : below) {
    const std::string other = cell_at(row, column);
    std::ranges::for_each(other, [&](unsigned char c) { bytes.set(c); });
    all_have_digits = all_have_digits && has_digit(other);
    ++counts[other];
  }
  constexpr std::size_t kEnoughRows = 20;
  const bool all_recur =
      std::ranges::all_of(counts, [](const auto& entry) { return entry.second > 1; });
  const bool is_odd = std::ranges::any_of(cell, [&](unsigned char c) { return !bytes[c]; }) ||
                      (all_have_digits && !has_digit(cell)) || all_recur;
  return !counts.contains(cell) &&
         (is_usual_heading(cell) || (below.size() >= kEnoughRows && is_odd));
}

/// The place of the first row below any titles, and whether it holds headings.
std::pair<std::size_t, bool> find_top(const Records& records, const TableOptions& options,
                                      const Columns& columns, const std::string& source) {
  const Rows rows = records.rows;
  if (!std::ranges::all_of(columns,
                           [](const std::string& each) { return number_in(each).has_value(); })) {
    const std::optional<std::size_t> named = row_that_names(columns, rows);
    TORCH_CHECK(named && options.has_headings != false, source, " has no headings ",
                io::brief(columns), "; it starts with ", io::brief(rows[0].cells));
    return {*named, true};
  }
  const auto is_title = [](const Record& row) {
    return std::ssize(row.cells) - std::ranges::count(row.cells, "") < 2;
  };
  std::size_t top = 0;
  while (top + 1 < std::min(rows.size(), kMostTitleRows) && is_title(rows[top])) {
    ++top;
  }
  if (records.first_row_is_keys || options.has_headings) {
    return {records.first_row_is_keys ? 0 : top,
            records.first_row_is_keys || options.has_headings == true};
  }
  for (std::size_t i = top; i < std::min(rows.size(), kMostTitleRows);
       ++i) {  // below a title with a comma
    if (std::ranges::count_if(rows[i].cells, is_usual_heading) >= 2) {
      return {i, true};
    }
  }
  const std::vector<std::string>& cells = rows[top].cells;
  for (std::size_t column = 0; column < std::min(cells.size(), kMostTitleRows); ++column) {
    if (stands_out(cells[column], column, rows.subspan(top + 1))) {
      return {top, true};
    }
  }
  return {top, false};
}

Columns columns_to_use(const TableOptions& options, Rows rows) {
  if (!options.columns.empty()) {
    return options.columns;
  }
  const auto found = std::ranges::find_if(options.preferred, [&](const Columns& columns) {
    return columns.size() == 2 && row_that_names(columns, rows).has_value();
  });
  return found == options.preferred.end() ? Columns() : *found;
}

/// With none chosen, the first two after any that are empty or have an empty heading, as the row
/// numbers of pandas and R do.
std::array<std::size_t, 2> places_of(const Columns& columns, const Record& top,
                                     const std::string& source) {
  const auto first = static_cast<std::size_t>(
      std::ranges::find_if(top.cells, [](const std::string& cell) { return !cell.empty(); }) -
      top.cells.begin());
  std::array<std::size_t, 2> places{first, first + 1};
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const std::optional<std::size_t> number = number_in(columns[i]);
    TORCH_CHECK(!number || (*number >= 1 && *number <= top.cells.size()), source,
                " has columns 1 to ", top.cells.size(), ", and so no column ", columns[i]);
    places.at(i) = number ? *number - 1 : place_of(columns[i], top).value_or(0);
  }
  TORCH_CHECK(places[0] != places[1], "the two columns must differ");
  return places;
}

}  // namespace

ReadTable read_table(const std::filesystem::path& path, const TableOptions& options) {
  const std::string source = path == "-" ? "standard input" : path.string();
  const std::string bytes =
      (path == "-" ? io::File::standard_input() : io::File(path, O_RDONLY)).read_all(kLargestTable);
  TORCH_CHECK(!bytes.starts_with("PK\3\4"), source,
              " is a zip archive, such as .xlsx; save it as CSV");
  const Records records = split_into_records(text::decode_file(bytes, source, options.encoding),
                                             options.separator, source);
  TORCH_CHECK(!records.rows.empty(), source, " has no rows");
  const Columns columns = columns_to_use(options, records.rows);
  const auto [top, has_headings] = find_top(records, options, columns, source);
  const Record& first = records.rows[top];
  const std::array<std::size_t, 2> places = places_of(columns, first, source);

  ReadTable read{{source}};
  for (const std::size_t place : places) {
    const std::string heading = has_headings ? cell_at(first, place) : "";
    read.columns.push_back(heading.empty() || number_in(heading) ? std::to_string(place + 1)
                                                                 : heading);
  }
  for (const Record& row : Rows(records.rows).subspan(top + (has_headings ? 1 : 0))) {
    TORCH_CHECK(row.cells.size() <= std::max(first.cells.size(), places[1] + 1), source, ", line ",
                row.line, ": it has ", row.cells.size(), " cells, but line ", first.line, " has ",
                first.cells.size(), "; a cell that holds the separator needs quotes");
    for (std::size_t i = 0; i < places.size(); ++i) {
      TORCH_CHECK(!cell_at(row, places.at(i)).empty(), source, ", line ", row.line, ": the column ",
                  io::brief(read.columns[i]), " is empty");
    }
    read.table.rows.push_back({row.cells[places[0]], row.cells[places[1]], row.line});
  }
  TORCH_CHECK(!read.table.rows.empty(), source, " has headings, but no rows");

  read.report =
      c10::str("Read ", read.table.rows.size(), " rows from ", source, " (", records.form, ", ",
               has_headings ? "with" : "without", " headings): column ", io::brief(read.columns[0]),
               " to column ", io::brief(read.columns[1]), "\n");
  for (const Record& title : Rows(records.rows).first(top)) {
    read.report +=
        c10::str("Left out line ", title.line, " as a title: ", io::brief(title.cells), "\n");
  }
  return read;
}

std::string report_on_alike_labels(const tasks::Table& table) {
  std::map<std::string, const tasks::Row*> first_like;
  for (const tasks::Row& row : table.rows) {
    const std::string plain = row.answer.substr(0, row.answer.find_last_not_of(". ") + 1);
    const tasks::Row& first = *first_like.emplace(in_lower_case(plain), &row).first->second;
    if (first.answer != row.answer) {
      return c10::str(io::brief(first.answer), " on line ", first.line, " and ",
                      io::brief(row.answer), " on line ", row.line,
                      " are learned as two labels; if they are one, spell them alike\n");
    }
  }
  return "";
}

}  // namespace headwise::tables
