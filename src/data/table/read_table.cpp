#include <fcntl.h>

#include <set>

#include "data/table/records.h"
#include "data/table/rows.h"
#include "io/files.h"
#include "io/json.h"
#include "text/encoding.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace headwise::data {
namespace {

constexpr std::uint64_t kLargestTable = 256 << 20;
constexpr std::size_t kFirstRows = 10;  // among which the headings are

/// In the order in which two columns are taken.
enum class Role : std::uint8_t { Input, Unknown, Answer, Index };

Role role_of(const std::string& heading) {
  static const text::Pattern kInput(
      "(input|text|sentence|source|src|question|prompt|instruction|word|review|tweet)(s|.?text)?");
  static const text::Pattern kAnswer(
      "(answer|output|target|tgt|completion|response|translation|label|class|category|sentiment)(s|"
      ".?text)?");
  const Role otherwise = is_index_heading(heading) ? Role::Index : Role::Unknown;
  const std::string plain = text::folded(heading);
  const Role unless_input = kAnswer.matches(plain) ? Role::Answer : otherwise;
  return kInput.matches(plain) ? Role::Input : unless_input;
}

/// One usual word could be data, but two of different kinds are headings.
bool are_usual(const Record& row) {
  std::set<Role> roles{Role::Unknown};
  for (const std::string& cell : row.cells) {
    roles.insert(cell.empty() ? Role::Unknown : role_of(cell));
  }
  return roles.size() > 2;
}

bool is_column_number(const std::string& column) {
  static const text::Pattern kNumber("[0-9]{1,9}");
  return kNumber.matches(column);
}

/// Nothing unless just one heading is `name`, or else just one is in another letter case.
std::optional<std::size_t> place_of(const std::string& name,
                                    const std::vector<std::string>& headings) {
  if (is_column_number(name)) {
    return std::stoul(name) - 1;
  }
  const auto count = std::ranges::count(headings, name);
  const auto is_it = [&](auto& x) {
    return count > 0 ? x == name : text::folded(x) == text::folded(name);
  };
  const std::size_t first = std::ranges::find_if(headings, is_it) - headings.begin();
  return std::ranges::count_if(headings, is_it) == 1 ? std::optional(first) : std::nullopt;
}

bool is_one_cell(const Record& row) {
  return row.cells.size() - std::ranges::count(row.cells, "") < 2;
}

/// A title has another width than the headings, or a comma as prose has one.
bool is_title(const Record& row, const Record& headings) {
  static const text::Pattern kProse(R"([^"]*, [^"]*)");
  return is_one_cell(row) || row.cells.size() != headings.cells.size() ||
         (kProse.matches(row.text.substr(0, 200)) && !kProse.matches(headings.text));
}

/// Usual headings outweigh the number of rows that have the commonest width.
std::int64_t merit_as_rows(Records rows) {
  std::map<std::size_t, std::int64_t> counts;
  std::int64_t most = 0;
  for (const Record& row : rows) {
    most = std::max(most, row.cells.size() > 1 ? ++counts[row.width] : 0);
  }
  return most +
         (std::ranges::any_of(rows | std::views::take(kFirstRows), are_usual) ? INT32_MAX : 0);
}

/// Null if there are none. Throws if the first row could be headings or not.
const Record* find_headings(Records rows, const TableOptions& options, const std::string& source) {
  TORCH_CHECK(rows[0].line > 0 || options.has_headings != false, source,
              " has keys, which are headings");
  if (rows[0].line == 0 || options.has_headings == false) {
    return rows[0].line == 0 ? rows.data() : nullptr;
  }
  const bool by_name = !std::ranges::all_of(options.columns, is_column_number);
  for (const Record& row : rows) {
    const auto has = [&](const std::string& name) { return place_of(name, row.cells).has_value(); };
    if ((by_name ? std::ranges::all_of(options.columns, has) : are_usual(row)) &&
        std::all_of(rows.data(), &row, [&](const Record& above) { return is_title(above, row); })) {
      return &row;
    }
  }
  const auto top = std::ranges::find_if_not(rows, is_one_cell);
  TORCH_CHECK(top != rows.end(), source, " needs two columns, but starts ",
              io::brief(rows[0].cells));
  TORCH_CHECK(options.has_headings || by_name || rows.size() == 1, source, ", line ", top->line,
              ": ", io::brief(top->cells),
              " could be the headings or a row; say which with --headings or --no-headings, and "
              "leave out any title with --skip");
  return options.has_headings || by_name ? &*top : nullptr;
}

/// `top` is the headings or else the first row. Throws unless they or `wanted` settle it.
std::vector<std::size_t> find_columns(const Record& top, bool is_headings,
                                      const std::vector<std::string>& wanted,
                                      const std::string& source) {
  std::multimap<Role, std::size_t> columns;
  for (const std::string& column : wanted) {
    const auto place = place_of(column, is_headings ? top.cells : std::vector<std::string>());
    TORCH_CHECK(place && *place < top.width, source, " has no one column ", io::brief(column),
                ", but starts ", io::brief(top.cells),
                "; choose two with --columns A,B, and leave out any title with --skip");
    columns.emplace(columns.empty() ? Role::Input : Role::Answer, *place);
  }
  for (std::size_t i = 0; wanted.empty() && i < top.cells.size(); ++i) {
    columns.emplace(is_headings || top.cells[i].empty() ? role_of(top.cells[i]) : Role::Unknown, i);
  }
  columns.erase(Role::Index);
  if (columns.count(Role::Input) == 1 && columns.count(Role::Answer) == 1) {
    columns.erase(Role::Unknown);
  }
  const bool are_sorted_keys = top.line == 0 && std::ranges::is_sorted(top.cells);
  TORCH_CHECK(
      columns.size() == 2 && (!are_sorted_keys || columns.count(columns.begin()->first) == 1),
      source, " has the columns ", io::brief(top.cells),
      "; choose the input's and the answer's with --columns A,B, by heading or from 1");
  TORCH_CHECK(columns.begin()->second != columns.rbegin()->second, "the two columns must differ");
  return {columns.begin()->second, columns.rbegin()->second};
}

std::vector<Record> first_rows(std::string_view text, const Dialect& dialect,
                               const std::string& source, std::int64_t skip, std::size_t count) {
  std::vector<Record> rows;
  split(text, dialect, source, [&](Record& row) {
    if (rows.size() < count && (row.line == 0 || row.line > skip)) {
      rows.push_back(std::move(row));
    }
  });
  TORCH_CHECK(!rows.empty(), source, " has no rows");
  return rows;
}

/// A run of format 2 took the last rows, with no blanks around a cell and nested JSON as text.
bool read_as_stored(std::string_view text, const Dialect& dialect, const StoredTable& stored,
                    Table& table) try {
  const std::vector<Record> rows = first_rows(text, dialect, "", 0, SIZE_MAX);
  const std::size_t first = rows.size() - std::min<std::size_t>(stored.rows(), rows.size());
  const Record& top = rows[first > 0 ? first - 1 : 0];
  const std::vector<std::size_t> places = find_columns(top, true, stored.columns, "");
  for (const Record& row : Records(rows).subspan(first)) {
    const auto cell = [&](std::size_t i) {
      return row.cell(i) == kNested ? nlohmann::ordered_json::parse(row.text)[top.cell(i)].dump()
                                    : row.cell(i);
    };
    table.add({cell(places[0]), cell(places[1]), row.line});
  }
  return stored.held_out_part_of(table).has_value();
} catch (const std::exception&) {
  return false;  // it was not this dialect
}

Table read_rows(std::string_view text, const Dialect& dialect, Table table,
                const TableOptions& options) {
  const std::string source = table.origin.source;
  const std::vector<Record> first = first_rows(text, dialect, source, options.skip, kFirstRows);
  const Record* headings = find_headings(first, options, source);
  const Record& top = headings ? *headings : first[0];
  const std::vector<std::size_t> places =
      find_columns(top, headings != nullptr, options.columns, source);
  std::vector<std::string>& columns = table.origin.columns;
  for (const std::size_t place : places) {
    const std::string& name = top.cell(place);
    const bool names_it = &top == headings && !name.empty() && place_of(name, top.cells) == place;
    columns.push_back(names_it ? name : std::to_string(place + 1));
  }
  const std::size_t width =
      headings ? std::max(top.cells.size(), std::ranges::max(places) + 1) : top.width;
  split(text, dialect, source, [&](const Record& row) {
    if (row.line < top.line + (headings ? 1 : 0) || row.line <= options.skip) {
      return;
    }
    TORCH_CHECK(row.cells.size() <= width, table.place_of(row.line), ": it has ", row.cells.size(),
                " cells, but the first has ", width,
                "; a cell that holds the separator needs quotes");
    TORCH_CHECK(!headings || options.has_headings || row.cells != top.cells,
                table.place_of(row.line),
                ": it repeats the headings; remove it, or keep it with --headings");
    for (const std::size_t i : {0, 1}) {
      const std::string& cell = row.cell(places[i]);
      TORCH_CHECK(!cell.empty() && cell != kNested, table.place_of(row.line), ": the column ",
                  io::brief(columns[i]),
                  cell.empty() ? " is empty" : " is a list or object; see --columns");
    }
    table.add({row.cell(places[0]), row.cell(places[1]), row.line});
  });
  TORCH_CHECK(table.size() > 0, source, " has headings, but no rows");
  std::vector<std::string>& report = table.origin.report;
  report = {c10::str("Read ", table.size(), " rows from ", source,
                     headings ? ", with" : ", without", " headings: column ", io::brief(columns[0]),
                     " to column ", io::brief(columns[1]))};
  for (const Record& title : Records(first.data(), &top)) {
    report.push_back(
        c10::str("Left out line ", title.line, " as a title: ", io::brief(title.cells)));
  }
  return table;
}

}  // namespace

Table read_table(const std::filesystem::path& path, Task task, const TableOptions& options,
                 const std::optional<StoredTable>& stored) {
  TORCH_CHECK(!options.alike_labels || task == Task::Labels,
              "--alike-labels is for labels, not pairs");
  const auto settled = [&](Table table, AlikeLabels by_default) {
    const AlikeLabels alike =
        task == Task::Labels ? options.alike_labels.value_or(by_default) : AlikeLabels::Kept;
    return with_labels_settled(std::move(table), alike, options.known_labels);
  };
  io::File file = path == "-" ? io::File::standard_input() : io::File(path, O_RDONLY);
  const std::string source = file.path();
  const std::string text =
      text::decode_file(file.read_all(kLargestTable), source, options.encoding);
  static const text::Pattern kJson(R"(\s*(?:\{\s*"[^"\n]*"\s*:|\[\s*[\[{]?\s*"))");
  const bool is_json =
      options.separator == 0 &&
      (source.ends_with(".jsonl") || source.ends_with(".json") || !kJson.prefix_of(text).empty());
  const Table empty(
      {source, is_json && is_json_document(text) ? "row" : "line", !file.is_public()});
  for (const char separator : std::string_view("{,;\t")) {
    for (const Quotes quotes : {Quotes::Standard, Quotes::Stray, Quotes::AreText}) {
      if (Table table = empty;
          stored && read_as_stored(text, {separator, quotes}, *stored, table)) {
        table.origin.columns = stored->columns;
        table.origin.report = {"The run keeps its rows"};
        return settled(std::move(table), AlikeLabels::Kept);
      }
    }
  }
  const Dialect dialect = is_json
                              ? Dialect{Dialect::kJson}
                              : dialect_of(text, source, options.separator, ",;\t", merit_as_rows);
  return settled(read_rows(text, dialect, empty, options), AlikeLabels::Refused);
}

}  // namespace headwise::data

headwise::Table headwise::read_table(const std::filesystem::path& path, Task task,
                                     const TableOptions& options) {
  return data::read_table(path, task, options, std::nullopt);
}
