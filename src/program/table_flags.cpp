#include "program/table_flags.h"

#include "program/table.h"

namespace headwise::program {

void TableFlags::declare(CLI::App& parser) {
  CLI::Option* data = parser.add_option("--data", path_, "A table: CSV, TSV or JSON Lines")
                          ->type_name("FILE")
                          ->excludes("--text");
  parser
      .add_option("--columns", options_.columns,
                  "The input's and the answer's, by heading or from 1; by default the first two")
      ->type_name("A,B")
      ->delimiter(',')
      ->expected(2)
      ->needs(data);
  const std::map<std::string, char> separators{{"comma", ','}, {"semicolon", ';'}, {"tab", '\t'}};
  parser
      .add_option_function<std::string>(
          "--separator",
          [=, this](const std::string& name) { options_.separator = separators.at(name); },
          "By default, what most rows have")
      ->check(CLI::IsMember({"comma", "semicolon", "tab"}))
      ->needs(data);
  parser
      .add_flag_function(
          "--headings,!--no-headings",
          [this](std::int64_t count) { options_.has_headings = count > 0; },
          "Whether the first row names the columns; by default, if it stands out")
      ->needs(data);
}

tables::ReadTable TableFlags::read(const std::string& encoding,
                                   std::vector<tables::Columns> preferred) const {
  tables::TableOptions options = options_;
  options.encoding = encoding;
  options.preferred = std::move(preferred);
  tables::ReadTable read = tables::read_table(path_, options);
  const tasks::Row& first = read.table.rows.front();
  read.report = for_terminal(read.report) + c10::str("The first: ", printable(first.input), " -> ",
                                                     printable(first.answer), "\n");
  return read;
}

}  // namespace headwise::program
