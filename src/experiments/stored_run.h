// What a run's folder says of how it was trained.
#pragma once

#include "data/table/rows.h"
#include "train/checkpoint.h"

namespace headwise::experiments {

/// Among a run's notes: its whole recipe, and the name that it was asked for by.
constexpr const char* kRecipeNote = "recipe";
constexpr const char* kRecipeNameNote = "recipe name";

/// The run that a model's folder is, or whose best model it is.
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
