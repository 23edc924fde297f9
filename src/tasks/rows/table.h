// Rows of an input and its answer, as text.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <ranges>

#include "headwise/train/dataset.h"
#include "tasks/rows/vocabulary.h"

namespace headwise::tasks {

constexpr const char* kHeldOutFile = "held_out.jsonl";
/// In a run's identity.
constexpr const char* kTableKey = "the table";

struct Row {
  std::string_view input;
  std::string_view answer;
  std::int64_t line = 0;  // in its file, for messages
};

/// It takes 12 bytes for a row, beside the cells' own.
class Table {
 public:
  struct Origin {
    std::string source;
    std::string unit = "line";  // what `Row::line` counts
    bool is_private = false;
  };

  explicit Table(Origin origin) : origin_(std::move(origin)) {}

  /// Copies the cells. Throws for one that no model could take.
  void add(const Row& row);
  std::int64_t size() const { return std::ssize(rows_); }
  std::size_t bytes() const { return cells_.size() + rows_.size() * sizeof(Ends); }
  Row operator[](std::int64_t index) const;
  auto rows() const {
    return std::views::iota(std::int64_t{0}, size()) |
           std::views::transform([this](std::int64_t index) { return (*this)[index]; });
  }

  const Origin& origin() const { return origin_; }
  /// Such as "dates.csv, line 3".
  std::string place_of(std::int64_t line) const;

 private:
  struct Ends {
    std::uint32_t of_input;
    std::uint32_t of_answer;
    std::uint32_t line;
  };

  Origin origin_;
  std::string cells_;
  std::vector<Ends> rows_;
};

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
  /// Nothing unless `run` has the checkpoint and the model of a table.
  static std::optional<StoredTable> of(const std::filesystem::path& run);
  /// Nothing unless `table` is that one.
  std::optional<Table> held_out_part_of(const Table& table) const;

  std::vector<std::string> columns;
  std::int64_t rows = 0;
  std::string fingerprint;
  DataOptions data;
};

}  // namespace headwise::tasks
