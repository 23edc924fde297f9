#include "data/table/records.h"

#include <csv.h>

#include "io/json.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace headwise::data {
namespace {

constexpr std::size_t kMostColumns = 1 << 16;
constexpr std::size_t kMostKeys = 1000;
const text::Pattern kHint("sep=[,;\t|]");  // Excel's

bool are_blank(const std::vector<std::string>& cells) {
  return std::ranges::all_of(cells, [](auto& x) { return x.find_first_not_of(" \t") == x.npos; });
}

/// Returns the line of the first row whose quotes break the dialect's rule, or else 0.
std::int64_t parse_csv(std::string_view text, const Dialect& dialect, const OnRecord& on_record) {
  struct State {
    bool keeps_empty_cells;
    Record row;
    bool has_ended = true;
  } state{dialect.separator != ' '};
  const auto on_cell = [](void* bytes, std::size_t size, void* data) {
    auto& [keeps_empty_cells, row, has_ended] = *static_cast<State*>(data);
    row.width += size > 0 || keeps_empty_cells ? 1 : 0;
    if (size > 0) {
      row.cells.resize(std::min(row.width, kMostColumns + 1));
      row.cells.back().assign(static_cast<char*>(bytes), size);
    }
  };
  const auto on_end = [](int /*end*/, void* data) { static_cast<State*>(data)->has_ended = true; };
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL | (dialect.quotes == Quotes::Standard ? CSV_STRICT : 0));
  const std::shared_ptr<csv_parser> release(&parser, csv_free);
  csv_set_delim(&parser, dialect.separator);
  csv_set_quote(&parser, dialect.quotes == Quotes::AreText ? kNested[0] : '"');
  csv_set_blk_size(&parser, 1 << 20);
  csv_set_space_func(&parser, dialect.keeps_blanks ? +[](unsigned char) { return 0; } : nullptr);
  const auto feed = [&](std::string_view bytes) {
    return csv_parse(&parser, bytes.data(), bytes.size(), on_cell, on_end, &state) == bytes.size();
  };
  for (std::int64_t number = 1; !text.empty(); ++number) {  // a line at a time, to count them
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (std::exchange(state.has_ended, false)) {
      state.row = {number, line};
    }
    const bool may_go_on = dialect.quotes == Quotes::Standard && !text.empty();
    if (!feed(line) || !feed("\n") || !(state.has_ended || may_go_on)) {
      return state.row.line;
    }
    if (state.has_ended && !are_blank(state.row.cells) && (number > 1 || !kHint.matches(line))) {
      on_record(state.row);
    }
  }
  return 0;
}

/// Blanks belong to their cells, as in RFC 4180, unless the first separator has one beside it.
Dialect dialect_with(char separator, std::string_view text) {
  const std::size_t first = std::clamp<std::size_t>(text.find(separator), 1, text.size() + 1);
  const Dialect standard{separator, Quotes::Standard, text.substr(first - 1, 3).find(' ') > 2};
  const bool follows_it = parse_csv(text, standard, [](Record& /*row*/) {}) == 0;
  return follows_it ? standard
                    : Dialect{separator, separator == '\t' ? Quotes::AreText : Quotes::Stray};
}

/// A list or an object, with its own key if it has one.
struct Group {
  std::string name;
  std::vector<std::string> keys;
  std::vector<std::string> cells;
};
using OnGroup = std::function<void(Group&&)>;

std::string cell_of(const io::Json& value) {
  const std::string unless_text = value.is_number() || value.is_boolean() ? value.dump() : "";
  return value.is_string() ? value.get<std::string>() : unless_text;
}

/// Gives those at `depth`, and keeps nothing else.
void parse_groups(std::string_view text, int depth, const std::string& place,
                  const OnGroup& on_group) {
  using enum io::Json::parse_event_t;
  Group group;
  const auto on_event = [&](int level, io::Json::parse_event_t event, const io::Json& json) {
    const bool starts = event == object_start || event == array_start;
    if (level == depth + 1 && (starts || event == key || event == value)) {
      (event == key ? group.keys : group.cells).emplace_back(starts ? kNested : cell_of(json));
    } else if (level == depth && !starts) {
      TORCH_CHECK(event != value, place, ": ", io::brief(json), " is neither an object nor a list");
      event == key ? void(group.name = json) : on_group(std::exchange(group, {}));
    }
    return level <= depth && (starts || event == key);
  };
  io::reading(place,
              [&] { return io::Json::parse(io::without_python_words(text, true), on_event); });
}

/// An object of columns, as pandas writes by default, as objects of rows.
void transpose(std::string_view text, const std::string& source, const OnGroup& on_row) {
  std::vector<Group> columns;
  parse_groups(text, 1, source, [&](Group&& column) {
    const Group& first = columns.empty() ? column : columns[0];
    TORCH_CHECK(column.keys == first.keys && column.cells.size() == first.cells.size(), source,
                ": the columns ", io::brief(first.name), " and ", io::brief(column.name),
                " have different rows; save it as a list of rows");
    columns.push_back(std::move(column));
  });
  for (std::size_t i = 0; i < columns[0].cells.size(); ++i) {
    Group row;
    for (const Group& column : columns) {
      row.keys.push_back(column.name);
      row.cells.push_back(column.cells[i]);
    }
    on_row(std::move(row));
  }
}

void split_json(std::string_view text, const std::string& source, const OnRecord& on_record) {
  const bool is_document = is_json_document(text);
  std::map<std::string, std::size_t> places;  // of the first object's keys
  Record row;
  const auto on_row = [&](const Group& group) {
    if (places.empty() && !group.keys.empty()) {
      TORCH_CHECK(group.keys.size() <= kMostKeys, source, " has more than ", kMostKeys, " keys");
      std::ranges::for_each(group.keys, [&, i = 0](auto& key) mutable { places[key] = i++; });
      Record headings{0, "", group.keys, group.keys.size()};
      on_record(headings);
    }
    row = {row.line + (is_document ? 1 : 0), row.text, {}, group.cells.size()};
    for (std::size_t i = 0; i < group.cells.size(); ++i) {
      if (group.keys.empty() || places.contains(group.keys[i])) {
        const std::size_t place = group.keys.empty() ? i : places[group.keys[i]];
        row.cells.resize(std::max(row.cells.size(), place + 1));
        TORCH_CHECK(row.cells[place].empty(), source, " gives the key ", io::brief(group.keys[i]),
                    " twice");
        row.cells[place] = group.cells[i];
      }
    }
    if (!are_blank(group.cells)) {
      on_record(row);
    }
  };
  if (is_document) {
    return text[text.find_first_of("[{")] == '{' ? transpose(text, source, on_row)
                                                 : parse_groups(text, 1, source, on_row);
  }
  for (; !text.empty(); text.remove_prefix(std::min(row.text.size() + 1, text.size()))) {
    row = {row.line + 1, text.substr(0, text.find('\n'))};
    if (row.text.find_first_not_of(" \t") != std::string_view::npos) {
      parse_groups(row.text, 0, source + ", line " + std::to_string(row.line), on_row);
    }
  }
}

}  // namespace

Dialect dialect_of(std::string_view text, const std::string& source, char given,
                   std::string_view candidates, std::int64_t (*merit)(Records)) {
  if (given != 0 || kHint.matches(text.substr(0, text.find('\n')))) {
    return dialect_with(given != 0 ? given : text[4], text);
  }
  const std::string_view sample = text.substr(0, text.find('\n', 1 << 16)).substr(0, 1 << 20);
  std::multimap<std::tuple<std::int64_t, bool, bool>, std::pair<char, std::string>> readings;
  for (const char separator : candidates) {
    const Dialect dialect = dialect_with(separator, sample);
    std::vector<Record> rows;
    parse_csv(sample, dialect, [&](Record& row) { rows.push_back(std::move(row)); });
    const char* extension = separator == '\t' ? ".tsv" : ".csv";
    const bool suits_extension = text::folded(source).ends_with(extension) && separator != ' ';
    readings.insert({{merit(rows), suits_extension, dialect.quotes == Quotes::Standard},
                     {separator, c10::str("by ", name_of_separator(separator), "s, as ",
                                          rows.empty() ? "" : io::brief(rows.back().cells))}});
  }
  const auto& [evidence, best] = *readings.lower_bound(readings.rbegin()->first);
  TORCH_CHECK(std::get<0>(evidence) == 0 || readings.count(evidence) == 1, source,
              " could be separated ", best.second, ", or ", readings.rbegin()->second.second,
              "; say which with --separator");
  return dialect_with(best.first, text);
}

std::string name_of_separator(char separator) {
  return std::array{"comma", "semicolon", "tab", "bar", "space"}.at(
      std::string_view(",;\t| ").find(separator));
}

void split(std::string_view text, const Dialect& dialect, const std::string& source,
           const OnRecord& on_record) {
  if (dialect.separator == Dialect::kJson) {
    return split_json(text, source, on_record);
  }
  const std::int64_t broken = parse_csv(text, dialect, [&](Record& row) {
    TORCH_CHECK(row.cells.size() <= kMostColumns, source, ", line ", row.line,
                ": it has more than ", kMostColumns, " cells");
    on_record(row);
  });
  TORCH_CHECK(broken == 0, source, ", line ", broken,
              ": a quote is not closed, or is not doubled inside a quoted cell");
}

bool is_json_document(std::string_view text) {
  const std::string_view start =
      text::Pattern(R"(\s*(?:\[|\{\s*"[^"]*"\s*:)\s*[\[{])").prefix_of(text);
  const std::size_t end = text.find('\n', text.find_first_of("[{"));
  const bool has_more_lines = end < text.find_last_not_of(" \t\n");
  return !start.empty() && (!has_more_lines ||
                            !io::Json::accept(io::without_python_words(text.substr(0, end), true)));
}

bool is_index_heading(std::string_view heading) {
  static const text::Pattern kIndex(
      R"((?i) *(?:|#|_?id|idx|index|row(?:[_ ]?id)?|no\.?|Unnamed: [\d.]+|__index\w+) *)");
  return kIndex.matches(heading);
}

}  // namespace headwise::data
