// Rows of an input and its answer, as text. docs/tables.md says how a file is read.
#pragma once

#include <filesystem>
#include <optional>
#include <ranges>
#include <vector>

#include "headwise/recipe/recipe.h"

namespace headwise {

/// It takes 12 bytes for a row, beside the cells' own.
class Table {
 public:
  struct Row {
    std::string_view input;
    std::string_view answer;
    std::int64_t line = 0;  ///< In its file, for messages.
  };
  /// Where the rows are from.
  struct Origin {
    std::string source;
    std::string unit = "line";         ///< What `Row::line` counts.
    bool is_private = false;           ///< Then only its owner can read a run's copy of any row.
    std::vector<std::string> columns;  ///< By heading where there is one.
    std::vector<std::string> report;   ///< What was read and left out, for the user to check.
  };

  explicit Table(Origin from) : origin(std::move(from)) {}

  /// Copies the cells. Throws c10::Error for one that no model could take.
  void add(const Row& row);
  std::int64_t size() const { return std::ssize(rows_); }
  std::size_t bytes() const { return cells_.size() + rows_.size() * sizeof(Ends); }
  Row operator[](std::int64_t index) const;
  auto rows() const {
    return std::views::iota(std::int64_t{0}, size()) |
           std::views::transform([this](std::int64_t index) { return (*this)[index]; });
  }
  /// Such as "dates.csv, line 3".
  std::string place_of(std::int64_t line) const;

  Origin origin;

 private:
  struct Ends {
    std::uint32_t of_input;
    std::uint32_t of_answer;
    std::uint32_t line;
  };

  std::string cells_;
  std::vector<Ends> rows_;
};

/// For labels that differ only in letter case, blanks, a final full stop or how a number is
/// written.
enum class AlikeLabels : std::uint8_t { Refused, Merged, Kept };

/// What is not given is decided on evidence.
struct TableOptions {
  std::vector<std::string> columns;  ///< Two headings, or numbers from 1.
  std::optional<bool> has_headings;
  char separator = 0;
  std::int64_t skip = -1;  ///< Lines at the top.
  std::string encoding;    ///< As for `read_corpus`.
  std::optional<AlikeLabels> alike_labels;
  std::vector<std::string> known_labels;  ///< A model's, whose spelling a merged label takes.
};

/// Two columns of CSV, TSV or JSON, for pairs or for labels; "-" is standard input. Throws
/// c10::Error, naming the line, for a row that it cannot use or that could be read in two ways.
Table read_table(const std::filesystem::path& path, Task task, const TableOptions& options = {});

}  // namespace headwise
