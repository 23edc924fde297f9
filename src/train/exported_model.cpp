#include "train/exported_model.h"

#include <c10/util/ScopeExit.h>

#include <fstream>
#include <regex>

#include "headwise/io/safetensors.h"
#include "io/checksum.h"
#include "nn/weights/parts.h"
#include "train/checkpoint.h"
#include "train/step.h"

namespace headwise::train {
namespace {

namespace fs = std::filesystem;

/// Gates are the caller's to set, and are not in a checkpoint.
std::string checksum_of_weights(const fs::path& file) {
  StateDict weights = load_safetensors(file);
  std::erase_if(weights, [](const auto& entry) { return entry.first.ends_with(nn::kGateName); });
  return io::checksum_of(weights);
}

/// A checkpoint that does not name the model before it can only go by the time.
bool is_from_before_the_checkpoint(const fs::path& run) {
  if (const std::optional<std::string> earlier = facts_of_run(run).earlier_model) {
    return !earlier->empty() && *earlier == io::stored_checksum(run / kWeightsFile);
  }
  return fs::last_write_time(run / kWeightsFile) < fs::last_write_time(run / kCheckpointFile);
}

/// Whether `fresh` still says all that `stored` does, but for what may change in a run. A file that
/// has no recipe is the user's own, and may say anything.
bool describes_the_same(const fs::path& stored, const fs::path& fresh) {
  const auto read = [](const fs::path& file) {
    return io::Json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  };
  const io::Json now = read(fresh).flatten();
  const io::Json before = read(stored).flatten();
  const std::regex may_change(
      "/(format_version|columns|base_files|recipe/train|recipe/description).*");
  return !now.contains("/recipe/train/steps") ||
         std::ranges::all_of(before.get<io::Json::object_t>(), [&](const auto& field) {
           return io::field(now, field.first.c_str()) == field.second ||
                  std::regex_match(field.first.substr(0, 100), may_change);
         });
}

}  // namespace

void export_tensors(const torch::nn::Module& model, const fs::path& directory) {
  StateDict tensors = tensors_of(model);
  for (const auto& [name, parts] : nn::parts_of(model)) {
    if (name.ends_with(nn::kGateName)) {
      tensors.emplace(name, parts[0]);
    }
  }
  save_safetensors(directory / kWeightsFile, tensors);
}

void check_not_edited(const fs::path& run, const Objective& objective) {
  const fs::path trial = run / c10::str("export", io::kUnfinished);
  fs::create_directory(trial);
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code left_for_the_next_run;
    fs::remove_all(trial, left_for_the_next_run);
  });
  objective.export_model(trial);
  const auto both_have = [&](const char* name) {
    return fs::exists(run / name) && fs::exists(trial / name);
  };
  const auto require = [&](bool is_the_runs, const char* name) {
    TORCH_CHECK(is_the_runs, (run / name).string(),
                " was edited or damaged after the run wrote it, ",
                "and resuming would overwrite it; move it away first");
  };
  require(!both_have(kModelFile) || describes_the_same(run / kModelFile, trial / kModelFile),
          kModelFile);
  if (both_have(kWeightsFile)) {
    const std::string fresh = checksum_of_weights(trial / kWeightsFile);
    bool is_the_runs = false;
    try {
      is_the_runs =
          checksum_of_weights(run / kWeightsFile) == fresh || is_from_before_the_checkpoint(run);
    } catch (const c10::Error&) {
      is_the_runs = false;  // it does not match its own checksum
    }
    require(is_the_runs, kWeightsFile);
  }
}

}  // namespace headwise::train
