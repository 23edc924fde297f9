#pragma once

#include <CLI/CLI.hpp>

#include "program/tables/read_table.h"

namespace headwise::program {

/// `--data`, and the flags that say how to read it. It excludes `--text`, which comes first.
class TableFlags {
 public:
  void declare(CLI::App& parser);

  bool is_given() const { return !path_.empty(); }
  /// `preferred` are the columns to take if `--columns` is not given and the file has them.
  tables::ReadTable read(const std::string& encoding,
                         std::vector<tables::Columns> preferred = {}) const;

 private:
  std::string path_;
  tables::TableOptions options_;
};

}  // namespace headwise::program
