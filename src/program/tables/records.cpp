#include "program/tables/records.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <csv.h>

#include <algorithm>
#include <array>

#include "io/json.h"

namespace headwise::tables {
namespace {

/// The rarer a character is in text, the more it says where most rows have it.
constexpr std::array kSeparators{'\t', ';', ','};

constexpr std::size_t kMostColumns = 1000;

const char* plural_of(char separator) {
  return std::array{"tabs", "semicolons", "commas"}.at(std::ranges::find(kSeparators, separator) -
                                                       kSeparators.begin());
}

void add_row(std::vector<Record>& rows, Record row) {
  row.width = row.cells.size();
  while (!row.cells.empty() && row.cells.back().empty()) {
    row.cells.pop_back();
  }
  if (!row.cells.empty()) {
    rows.push_back(std::move(row));
  }
}

enum class Quotes : std::uint8_t { Strict, Lenient, AreText };

/// The rows, and in strict mode the line of the first row whose quotes break the rules, or else 0.
std::pair<std::vector<Record>, std::int64_t> parse_csv(std::string_view text, char separator,
                                                       Quotes quotes) {
  struct State {
    bool keeps_empty_cells;
    std::vector<Record> rows;
    Record row{1};
    std::int64_t line = 1;
  } state{separator != ' '};
  const auto on_cell = [](void* bytes, std::size_t size, void* data) {
    if (State& now = *static_cast<State*>(data); size > 0 || now.keeps_empty_cells) {
      now.row.cells.push_back(size > 0 ? std::string(static_cast<char*>(bytes), size) : "");
    }
  };
  const auto on_row_end = [](int /*character*/, void* data) {
    State& now = *static_cast<State*>(data);
    add_row(now.rows, std::exchange(now.row, {now.line + 1}));
  };
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL | (quotes == Quotes::Strict ? CSV_STRICT | CSV_STRICT_FINI : 0));
  const auto release = c10::make_scope_exit([&] { csv_free(&parser); });
  csv_set_delim(&parser, separator);
  csv_set_quote(&parser, quotes == Quotes::AreText ? 0xff : '"');  // UTF-8 has no such byte
  csv_set_blk_size(&parser, 1 << 20);
  for (; !text.empty(); ++state.line) {  // a line at a time, to count them
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    if (csv_parse(&parser, line.data(), line.size(), on_cell, on_row_end, &state) < line.size()) {
      return {{}, state.row.line};
    }
  }
  const bool is_closed = csv_fini(&parser, on_cell, on_row_end, &state) == 0;
  return {std::move(state.rows), is_closed ? 0 : state.row.line};
}

const Record* first_with_line_end(const std::vector<Record>& rows, std::string_view and_this = "") {
  const auto found = std::ranges::find_if(rows, [&](const Record& row) {
    return std::ranges::any_of(row.cells, [&](const std::string& cell) {
      return cell.find('\n') != std::string::npos && cell.find(and_this) != std::string::npos;
    });
  });
  return found == rows.end() ? nullptr : &*found;
}

char separator_of(std::string_view text, const std::string& source) {
  constexpr std::size_t kSampleBytes = 1 << 18;
  const auto rows_by = [&](char separator) {
    return sample_rows(text.substr(0, kSampleBytes), separator);
  };
  const auto suits_quotes = [&](char separator) {
    return !parse_csv(text.substr(0, kSampleBytes), separator, Quotes::Strict).first.empty();
  };
  const auto is_split = [](const Record& row) { return row.cells.size() > 1; };
  for (const char separator : kSeparators) {
    const std::vector<Record> rows = rows_by(separator);
    const std::int64_t split = std::ranges::count_if(rows, is_split);
    const bool is_inside_quotes = !suits_quotes(separator) && suits_quotes(',');
    if (2 * split < std::ssize(rows) || split == 0 || is_inside_quotes) {
      continue;
    }
    const std::vector<Record> by_commas = rows_by(',');
    const bool commas_split_all_alike = std::ranges::all_of(by_commas, [&](const Record& row) {
      return is_split(row) && row.cells.size() == by_commas[0].cells.size();
    });
    TORCH_CHECK(separator != ';' || split == std::ssize(rows) || !commas_split_all_alike, source,
                " could be separated by semicolons or by commas; say which with --separator");
    return separator;
  }
  TORCH_CHECK(false, source,
              " needs two columns, but most of its lines have no tab, semicolon or comma");
}

std::string cell_of(const nlohmann::ordered_json& value) {
  if (value.is_string()) {
    return value.get<std::string>();
  }
  return value.is_null() ? "" : value.dump();
}

Records json_lines(std::string_view text, const std::string& source) {
  Records records{.form = "JSON Lines"};
  Record keys;
  std::map<std::string, std::size_t> column_of;
  std::int64_t number = 0;
  for (const std::string_view line : c10::split(text, '\n')) {
    Record row{++number};
    if (line.find_first_not_of(" \t") == std::string_view::npos) {
      continue;
    }
    const std::string place = c10::str(source, ", line ", number);
    const io::Json checked = io::parse_json(line, place);
    TORCH_CHECK(checked.is_structured() &&
                    (records.rows.empty() || checked.is_object() == records.first_row_is_keys),
                place, ": every line must be an object, or every line a list");
    records.first_row_is_keys = checked.is_object();
    const auto in_order = nlohmann::ordered_json::parse(line);
    for (const auto& item : in_order.items()) {
      const auto [entry, is_new] = column_of.emplace(item.key(), column_of.size());
      TORCH_CHECK(column_of.size() <= kMostColumns, place, ": there are more than ", kMostColumns,
                  " columns");
      if (is_new) {
        keys.cells.push_back(item.key());
      }
      row.cells.resize(std::max(row.cells.size(), entry->second + 1));
      row.cells[entry->second] = cell_of(item.value());
    }
    add_row(records.rows, std::move(row));
  }
  if (records.first_row_is_keys) {
    records.rows.insert(records.rows.begin(), keys);
  }
  return records;
}

}  // namespace

std::vector<Record> csv_rows(std::string_view text, char separator, const std::string& source) {
  auto [rows, broken_line] = parse_csv(text, separator, Quotes::Strict);
  if (separator == '\t' && (broken_line > 0 || first_with_line_end(rows, "\t") != nullptr)) {
    return parse_csv(text, separator, Quotes::AreText).first;
  }
  if (broken_line > 0) {
    rows = parse_csv(text, separator, Quotes::Lenient).first;
    const Record* joined = first_with_line_end(rows);
    TORCH_CHECK(joined == nullptr, source, ", line ", std::max(joined->line, broken_line),
                ": a quote is not closed, or is not doubled inside a quoted cell");
  }
  return std::move(rows);
}

std::vector<Record> sample_rows(std::string_view text, char separator) {
  return parse_csv(text, separator, Quotes::Lenient).first;
}

Records split_into_records(std::string_view text, char separator, const std::string& source) {
  const std::string_view start =
      text.substr(std::min(text.find_first_not_of(" \t\n"), text.size()));
  const std::string_view first_line = start.substr(0, start.find('\n'));
  const bool looks_like_json =
      (first_line.starts_with('{') || first_line.starts_with('[')) && io::Json::accept(first_line);
  if (separator == 0 && (looks_like_json || source.ends_with(".jsonl"))) {
    return json_lines(text, source);
  }
  TORCH_CHECK(separator != 0 || (first_line != "[" && first_line != "{"), source,
              " is one JSON document; save it as JSON Lines, with a row on each line");
  if (first_line.size() == 5 && first_line.starts_with("sep=") &&
      std::ranges::count(kSeparators, first_line[4]) > 0) {
    separator = first_line[4];  // Excel's own hint
  }
  separator = separator != 0 ? separator : separator_of(text, source);
  return {csv_rows(text, separator, source), c10::str("separated by ", plural_of(separator))};
}

}  // namespace headwise::tables
