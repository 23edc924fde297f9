// Two columns of a table, as people save one. docs/tables.md states the rules.
#pragma once

#include <filesystem>
#include <optional>

#include "tasks/rows/rows.h"

namespace headwise::tables {

constexpr std::uint64_t kLargestTable = 256 << 20;

/// Two headings, or numbers from 1.
using Columns = std::vector<std::string>;

struct TableOptions {
  Columns columns;  // empty: the first of `preferred` that the file has, or else its first two
  std::vector<Columns> preferred;
  std::optional<bool> has_headings;
  char separator = 0;
  std::string encoding;
};

struct ReadTable {
  tasks::Table table;
  Columns columns;  // by heading where there is one
  /// What was read and what was left out, for the user to check.
  std::string report;
};

/// Throws, naming the line, for any row that it cannot use.
ReadTable read_table(const std::filesystem::path& path, const TableOptions& options);

/// A line about the first two labels that differ only in case or a final stop, or else nothing.
std::string report_on_alike_labels(const tasks::Table& table);

}  // namespace headwise::tables
