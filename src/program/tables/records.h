// A file of CSV, TSV or JSON Lines as rows of cells.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::tables {

struct Record {
  std::int64_t line = 0;           // where it starts
  std::vector<std::string> cells;  // with no empty one at the end
  std::size_t width = 0;           // with them
};

struct Records {
  std::vector<Record> rows;        // none is empty
  std::string form;                // such as "separated by commas"
  bool first_row_is_keys = false;  // of JSON objects
};

/// The rows that are not empty. A separator of ' ' stands for any run of spaces. Stray quotes, and
/// TSV with no quoting, are read; it throws if a quote could join two rows in silence.
std::vector<Record> csv_rows(std::string_view text, char separator, const std::string& source);
/// The same with no check, to try a separator on the start of a file.
std::vector<Record> sample_rows(std::string_view text, char separator);

/// `separator` is ',', ';' or '\t', or 0 to tell it from the text. Throws, naming the line.
Records split_into_records(std::string_view text, char separator, const std::string& source);

}  // namespace headwise::tables
