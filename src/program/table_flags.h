#pragma once

#include <CLI/CLI.hpp>

#include "program/tables/read_table.h"
#include "tasks/rows/labels.h"
#include "tasks/rows/row_model.h"

namespace headwise::program {

/// `--separator`, which names one of the `separators`.
CLI::Option* add_separator(CLI::App& parser, char& separator, std::string_view separators);

/// `--data`, and the flags that say how to read it. It excludes `--text`, which comes first.
class TableFlags {
 public:
  void declare(CLI::App& parser);

  bool is_given() const { return !path_.empty(); }
  /// `stored` is as in `TableOptions`.
  tables::ReadTable read_to_train(const std::string& encoding, Task task,
                                  std::optional<tasks::StoredTable> stored) const;
  /// With the model's columns, and its spelling of each label.
  tables::ReadTable read_to_score(const std::string& encoding, const tasks::RowModel& model) const;

 private:
  tables::ReadTable read(const tables::TableOptions& options, Task task,
                         tasks::AlikeLabels by_default,
                         const std::vector<std::string>& labels = {}) const;

  std::string path_;
  tables::TableOptions options_;
  std::optional<tasks::AlikeLabels> alike_labels_;
};

}  // namespace headwise::program
