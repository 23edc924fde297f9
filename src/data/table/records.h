// From the text of a table to its cells, for training and for `attend` alike.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace headwise::data {

/// Stands for a list or an object in a cell of JSON. No UTF-8 text has this byte.
constexpr std::string_view kNested = "\xff";
inline const std::string kNoCell;

struct Record {
  std::int64_t line = 0;           // where it starts; 0 for JSON's keys, which come as a first row
  std::string_view text;           // of that line
  std::vector<std::string> cells;  // perhaps without the empty ones at the end
  std::size_t width = 0;           // with them

  const std::string& cell(std::size_t i) const { return i < cells.size() ? cells[i] : kNoCell; }
};
using Records = std::span<const Record>;
using OnRecord = std::function<void(Record&)>;

/// As in RFC 4180; with stray ones too, but then no line end in a cell; or plain text, as in TSV.
enum class Quotes : std::uint8_t { Standard, Stray, AreText };

struct Dialect {
  static constexpr char kJson = '{';

  char separator = ',';  // ' ' stands for any run of spaces
  Quotes quotes = Quotes::Standard;
  bool keeps_blanks = false;  // around a cell that has no quotes
};

/// The separator is the `given` one, that of Excel's `sep=` line, or that of the `candidates` under
/// which the first rows have the most `merit`. Throws if the extension and the quotes leave two.
Dialect dialect_of(std::string_view text, const std::string& source, char given,
                   std::string_view candidates, std::int64_t (*merit)(Records));
std::string name_of_separator(char separator);

/// Gives the rows that are not empty, and throws with the line of a fault.
void split(std::string_view text, const Dialect& dialect, const std::string& source,
           const OnRecord& on_record);
/// Whether it is one list of rows or object of columns, and not a row on each line.
bool is_json_document(std::string_view text);

/// Whether a heading is that of a column which numbers the rows.
bool is_index_heading(std::string_view heading);

}  // namespace headwise::data
