#include "train/exported_model.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>

#include <fstream>
#include <iomanip>
#include <regex>

#include "headwise/io/safetensors.h"
#include "headwise/nn/module_weights.h"
#include "io/checksum.h"
#include "nn/weights/parts.h"
#include "train/checkpoint.h"
#include "train/metrics.h"
#include "train/step.h"

namespace headwise::train {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kLargestRecord = 1 << 16;

std::string snapshot_name(std::int64_t step) {
  return c10::str("step-", std::setfill('0'), std::setw(6), step);
}

/// Without any gates, which are the caller's to set and are not in a checkpoint.
StateDict exported_weights(const fs::path& directory) {
  StateDict weights = load_safetensors(directory / kWeightsFile);
  std::erase_if(weights, [](const auto& entry) { return entry.first.ends_with(nn::kGateName); });
  return weights;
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
  const auto rows_in = [](const fs::path& folder) {
    return io::File(folder / kHeldOutFile, O_RDONLY).read_all(UINT32_MAX);
  };
  require(!both_have(kHeldOutFile) || rows_in(run) == rows_in(trial), kHeldOutFile);
  if (both_have(kWeightsFile)) {
    const std::string fresh = io::checksum_of(exported_weights(trial));
    bool is_the_runs = false;
    try {
      is_the_runs =
          io::checksum_of(exported_weights(run)) == fresh || is_from_before_the_checkpoint(run);
    } catch (const c10::Error&) {
      is_the_runs = false;  // it does not match its own checksum
    }
    require(is_the_runs, kWeightsFile);
  }
}

void check_no_later_snapshots(const fs::path& run, std::int64_t step) {
  const fs::path folder = run / kSnapshotsFolder;
  if (!fs::exists(folder)) {
    return;
  }
  const auto in_order = [](const std::string& name) { return std::pair{name.size(), name}; };
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    TORCH_CHECK(!name.starts_with("step-") || in_order(name) <= in_order(snapshot_name(step)),
                path.string(), " is not a snapshot of this run, which has done ", step,
                " steps; move it away");
  }
}

void keep_snapshot(const fs::path& run, const Objective& objective, std::int64_t step) {
  const fs::path folder = run / kSnapshotsFolder / snapshot_name(step);
  if (fs::exists(folder)) {
    return;
  }
  const fs::path unfinished = run / c10::str("snapshot", io::kUnfinished);
  fs::create_directory(unfinished);
  objective.export_model(unfinished);
  // A model's folder is passed on, and the rows are the run's.
  fs::remove(unfinished / kHeldOutFile);
  fs::create_directory(folder.parent_path());
  fs::rename(unfinished, folder);
}

BestModel::BestModel(const RunOptions& run, bool resumes)
    : folder_(run.directory / kBestFolder),
      key_(kHeldOut + run.best_metric),
      higher_is_better_(run.higher_is_better.value_or(run.best_metric == "accuracy")) {
  if (!fs::exists(folder_)) {
    return;
  }
  const fs::path record = folder_ / kBestRecord;
  if (fs::is_directory(folder_)) {
    io::remove_unfinished_writes(folder_);
  }
  if (!resumes || !fs::exists(record)) {
    TORCH_CHECK(fs::is_directory(folder_) && fs::is_empty(folder_), folder_.string(),
                " is where a run keeps its best model; move what is there");
    return;
  }
  if (const auto weights = folder_ / kWeightsFile; fs::exists(weights)) {
    TORCH_CHECK(!io::stored_checksum(weights).empty(), weights.string(),
                " was edited after the run ", "wrote it, and resuming could overwrite it; move ",
                folder_.string(), " away first");
    load_safetensors(weights);  // which throws unless it has that checksum
  }
  const io::Json json =
      io::parse_json(io::File(record, O_RDONLY).read_all(kLargestRecord), record.string());
  io::reading(record, [&] {
    step_ = json.value("step", step_);
    figure_ = io::field(json, key_.c_str()).is_null() ? figure_ : json[key_].get<double>();
  });
}

bool BestModel::load_into(torch::nn::Module& model) const {
  try {
    load_module(model, exported_weights(folder_));
    return step_ > 0;
  } catch (const c10::Error&) {
    return false;
  }
}

void BestModel::set_figure(double figure) {
  io::write_atomically(folder_ / kBestRecord,
                       io::Json{{"step", step_}, {key_, figure}}.dump() + '\n');
  figure_ = figure;
}

void BestModel::consider(const Objective& objective, std::int64_t step, double figure) {
  if (!std::isfinite(figure) || (higher_is_better_ ? figure <= figure_ : figure >= figure_)) {
    return;
  }
  // The record comes first, to claim the folder, and gets its figures last, when they are true.
  if (const fs::path record = folder_ / kBestRecord; !fs::exists(record)) {
    std::error_code reported_by_the_write;
    fs::create_directory(folder_, reported_by_the_write);
    io::write_atomically(record, "{}\n");
  }
  objective.export_model(folder_);
  step_ = step;
  set_figure(figure);
}

}  // namespace headwise::train
