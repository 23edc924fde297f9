#include "program/table_flags.h"

#include "program/flags.h"
#include "program/table.h"
#include "program/tables/records.h"

namespace headwise::program {

CLI::Option* add_separator(CLI::App& parser, char& separator, std::string_view separators) {
  std::map<std::string, char> by_name;
  for (const char each : separators) {
    by_name[tables::name_of_separator(each)] = each;
  }
  const auto set = [by_name, &separator](const std::string& name) { separator = by_name.at(name); };
  return parser.add_option_function<std::string>("--separator", set, "Between a table's cells")
      ->check(CLI::IsMember(by_name));
}

void TableFlags::declare(CLI::App& parser) {
  CLI::Option* data =
      parser.add_option("--data", path_, "A table in CSV, TSV or JSON, or - for standard input")
          ->type_name("FILE")
          ->excludes("--text");
  const auto set_headings = [this](std::int64_t count) {
    TORCH_CHECK(count != 0, "give --headings or --no-headings, not both");
    options_.has_headings = count > 0;
  };
  const auto set_alike = [this](const std::string& word) {
    alike_labels_ = word == "merge" ? tasks::AlikeLabels::Merged : tasks::AlikeLabels::Kept;
  };
  for (CLI::Option* flag :
       {parser
            .add_option("--columns", options_.columns,
                        "The input's and the answer's, by heading or from 1")
            ->type_name("A,B")
            ->delimiter(',')
            ->expected(2),
        add_separator(parser, options_.separator, ",;\t"),
        parser.add_flag_function("--headings,!--no-headings", set_headings,
                                 "Whether the first row names the columns"),
        add_count(parser, "--skip", options_.skip, "Lines to leave out above the table", 0),
        parser
            .add_option_function<std::string>("--alike-labels", set_alike,
                                              "For labels such as far and Far, or 1 and 1.0")
            ->check(CLI::IsMember({"merge", "keep"}))}) {
    flag->needs(data);
  }
}

tables::ReadTable TableFlags::read_to_train(const std::string& encoding, Task task,
                                            std::optional<tasks::StoredTable> stored) const {
  tables::TableOptions options = options_;
  options.encoding = encoding;
  options.stored = std::move(stored);
  if (options.stored && !options.columns.empty()) {
    options.stored->columns = options.columns;
  }
  return read(options, task, tasks::AlikeLabels::Refused);
}

tables::ReadTable TableFlags::read_to_score(const std::string& encoding,
                                            const tasks::RowModel& model) const {
  tables::TableOptions options = options_;
  options.encoding = encoding;
  if (options.columns.empty() && std::filesystem::path(path_).filename() != tasks::kHeldOutFile) {
    options.columns = model.columns;
  }
  return read(options, model.recipe.data.task, tasks::AlikeLabels::Merged, model.answers.pieces());
}

tables::ReadTable TableFlags::read(const tables::TableOptions& options, Task task,
                                   tasks::AlikeLabels by_default,
                                   const std::vector<std::string>& labels) const {
  TORCH_CHECK(!alike_labels_ || task == Task::Labels, "--alike-labels is for labels, not pairs");
  tables::ReadTable read = tables::read_table(path_, options);
  if (task == Task::Labels && (!read.is_as_stored || alike_labels_)) {
    read.table =
        with_labels_settled(std::move(read.table), alike_labels_.value_or(by_default), labels);
  }
  constexpr std::size_t kMostShown = 400;
  const tasks::Row first = read.table[0];
  read.report = printable_lines(read.report) +
                c10::str("The first: ", printable(first.input.substr(0, kMostShown)), " -> ",
                         printable(first.answer.substr(0, kMostShown)), "\n");
  return read;
}

}  // namespace headwise::program
