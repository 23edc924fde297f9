// What is done with a table's rows between their file and their tokens.
#pragma once

#include <array>

#include "headwise/data/table.h"
#include "headwise/text/tokenizer.h"

namespace headwise::data {

using Row = Table::Row;

/// Merging gives each label the spelling of the first like it, which is looked for in `known`
/// before the table. Refusing names the first two.
Table with_labels_settled(Table table, AlikeLabels alike, const std::vector<std::string>& known);

/// How the recipe cuts the table's inputs and its answers.
std::array<Cut, 2> cuts_for(const DataOptions& data, const Table& table);

struct SplitTable {
  Table training;
  Table held_out;

  /// Equal for the same rows in the same order.
  std::string fingerprint() const;
};

/// Holds out the recipe's share of the distinct inputs, chosen by a hash, with all the rows that
/// have them. Throws if either part would be empty.
SplitTable split_by_input(const Table& table, const DataOptions& data);

/// Adds an object with the keys "input" and "answer" for each row.
void append_json_lines(const Table& table, std::string& lines);

/// What a run's files say of the table that it was trained on.
struct StoredTable {
  std::string fingerprint;
  std::vector<std::string> columns;
  DataOptions data;

  std::int64_t rows() const { return std::strtoll(fingerprint.c_str(), nullptr, 10); }
  /// Nothing unless `table` is that one.
  std::optional<Table> held_out_part_of(const Table& table) const;
};

/// `read_table` for a run that may have guessed at its table. Any reading that gives just the
/// `stored` rows is taken.
Table read_table(const std::filesystem::path& path, Task task, const TableOptions& options,
                 const std::optional<StoredTable>& stored);

}  // namespace headwise::data
