// What a run's folder says of how it was trained.
#pragma once

#include "data/table/rows.h"
#include "experiments/data_source.h"
#include "train/checkpoint.h"

namespace headwise::experiments {

/// Among a run's notes: its whole recipe, the name that it was asked for by, and its `KeptFlags`.
constexpr const char* kRecipeNote = "recipe";
constexpr const char* kRecipeNameNote = "recipe name";
constexpr const char* kFlagsNote = "flags";

/// The values of the program's flags, such as "--text", that say where a run's data is and how it
/// ran.
using KeptFlags = std::map<std::string, std::vector<std::string>>;
KeptFlags kept_flags(const train::RunFacts& run);
/// Throws if one of the `paths` that a run kept for `flag` is gone.
void check_still_there(const std::string& flag, const std::vector<std::string>& paths);

/// What the run in `folder` held out is in these, or else they are empty.
DataFiles files_to_score(const std::filesystem::path& folder, const DataOptions& data);

/// The run that a model's folder is, or whose best model or snapshot it is.
std::filesystem::path run_of(const std::filesystem::path& model);

/// Whether `path` is a run's folder, or one of the files that a run writes into `own_folder`. It
/// says so, as it is meant for `read_corpus`.
bool belongs_to_a_run(const std::filesystem::path& path, const std::filesystem::path& own_folder);

/// Not every checkpoint has the description and the settings of evaluation. Then `named` gives
/// them.
Recipe stored_recipe(const train::RunFacts& run, const Recipe& named);

/// Nothing unless the run in `folder` has that identity of a table, and still has its model.
std::optional<data::StoredTable> stored_table(const std::filesystem::path& folder,
                                              const Identity& identity);

}  // namespace headwise::experiments
