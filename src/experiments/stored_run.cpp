#include "experiments/stored_run.h"

#include "headwise/data/dataset.h"
#include "recipe/fields.h"

namespace headwise::experiments {

std::filesystem::path run_of(const std::filesystem::path& model) {
  if (std::filesystem::exists(model / train::kCheckpointFile)) {
    return model;
  }
  if (io::is_same_file(model, model / ".." / train::kBestFolder)) {
    return model / "..";
  }
  return io::is_same_file(model / "..", model / "../.." / train::kSnapshotsFolder) ? model / "../.."
                                                                                   : model;
}

KeptFlags kept_flags(const train::RunFacts& run) {
  const auto note = run.notes.find(kFlagsNote);
  return note == run.notes.end() ? KeptFlags() : io::reading("the run's flags", [&] {
    return io::parse_json(note->second, "the run's flags").get<KeptFlags>();
  });
}

void check_still_there(const std::string& flag, const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    TORCH_CHECK(std::filesystem::is_regular_file(path) || std::filesystem::is_directory(path),
                "the run read ", path, ", which is no longer there; give its new place with ",
                flag);
  }
}

DataFiles files_to_score(const std::filesystem::path& folder, const DataOptions& data) {
  DataFiles files;
  if (data.is_table() && std::filesystem::exists(folder / train::kHeldOutFile)) {
    files.table = folder / train::kHeldOutFile;
  } else if (data.task == Task::Text) {
    KeptFlags flags = kept_flags(train::facts_of_run(folder));
    files.texts = flags["--text"];
    files.options.encoding = files.texts.empty() ? "" : c10::Join("", flags["--encoding"]);
    check_still_there("--text", files.texts);
  }
  return files;
}

bool belongs_to_a_run(const std::filesystem::path& path, const std::filesystem::path& own_folder) {
  static const std::set<std::filesystem::path> kWritten{
      train::kCheckpointFile,  train::kWeightsFile, train::kModelFile,
      train::kMetricsFile,     train::kChartFile,   train::kBestFolder,
      formats::kTokenizerFile, "sweep.json",        "sweep.svg",
      train::kSnapshotsFolder};
  std::error_code no_folder;
  const bool belongs =
      io::is_same_file(path, own_folder) ||
      std::filesystem::exists(path / train::kCheckpointFile, no_folder) ||
      (io::is_same_file(path.parent_path(), own_folder) &&
       (kWritten.contains(path.filename()) || path.extension() == io::kUnfinished));
  if (belongs) {
    TORCH_WARN(path.string(), " belongs to a run, and is left out of the text");
  }
  return belongs;
}

Recipe stored_recipe(const train::RunFacts& run, const Recipe& named) {
  if (const auto whole = run.notes.find(kRecipeNote); whole != run.notes.end()) {
    return recipe::from_json(io::parse_json(whole->second, "the run's recipe"), "the run's recipe");
  }
  Recipe recipe{.description = named.description, .train = named.train};
  recipe.train.steps = run.progress.planned_steps;
  for (const auto& field : recipe::fields_of(recipe)) {
    if (run.identity.contains(field.first)) {
      recipe.set(field.first, run.identity.at(field.first));
    }
  }
  return recipe;
}

std::optional<data::StoredTable> stored_table(const std::filesystem::path& folder,
                                              const Identity& identity) {
  if (!identity.contains(Dataset::kTableKey) ||
      !std::filesystem::exists(folder / train::kModelFile)) {
    return std::nullopt;
  }
  const LanguageModel model = formats::described_by_headwise(folder);
  return data::StoredTable{identity.at(Dataset::kTableKey), model.columns, model.recipe.data};
}

}  // namespace headwise::experiments
