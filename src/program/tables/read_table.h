// Two columns of a table, as people save one. docs/tables.md states the rules.
#pragma once

#include "tasks/rows/table.h"

namespace headwise::tables {

struct TableOptions {
  std::vector<std::string> columns;  // two headings, or numbers from 1
  std::optional<bool> has_headings;
  char separator = 0;
  std::int64_t skip = -1;  // lines at the top
  std::string encoding;
  /// Of a run that may have guessed at its table. Any reading that gives just its rows is taken.
  std::optional<tasks::StoredTable> stored;
};

struct ReadTable {
  tasks::Table table;
  std::vector<std::string> columns;  // by heading where there is one
  std::string report;                // of what was read and left out, for the user to check
  bool is_as_stored = false;
};

/// Throws, naming the line, for any row that it cannot use.
ReadTable read_table(const std::filesystem::path& path, const TableOptions& options);

}  // namespace headwise::tables
