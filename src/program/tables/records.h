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
};

struct Records {
  std::vector<Record> rows;        // none is empty
  std::string form;                // such as "separated by commas"
  bool first_row_is_keys = false;  // of JSON objects
};

/// `separator` is ',', ';' or '\t', or 0 to tell it from the text. Throws, naming the line.
Records split_into_records(std::string_view text, char separator, const std::string& source);

}  // namespace headwise::tables
