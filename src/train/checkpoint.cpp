#include "train/checkpoint.h"

#include <fcntl.h>

#include <ranges>

#include "headwise/io/safetensors.h"
#include "io/checksum.h"
#include "os/process.h"
#include "train/metrics.h"

namespace headwise::train {
namespace {

constexpr const char* kHeaderKey = "headwise.checkpoint";

std::filesystem::path made_directory(const std::filesystem::path& path) {
  TORCH_CHECK(!path.empty(), "a run needs a directory");
  std::error_code error;
  std::filesystem::create_directories(path, error);
  TORCH_CHECK(!error, "cannot make the directory ", path.string(), ": ", error.message());
  return path;
}

bool is_lower_rate(const std::string& key, const std::string& before, const std::string& now) {
  const bool is_rate = key == "train.learning_rate" || key == "train.muon_rate" ||
                       (key.starts_with(kGroupKey) && key.ends_with(".learning_rate"));
  return is_rate && io::Json::parse(now).is_number() &&
         io::Json::parse(now) < io::Json::parse(before);
}

/// Returns whether a learning rate was lowered.
bool check_same_run(const Identity& before, const Identity& now, bool steps_remain,
                    const std::string& source) {
  std::vector<std::string> differences;
  std::vector<std::string> lowered;
  for (const auto& [key, value] : before) {
    const bool is_absent = !now.contains(key);
    if (is_absent ? key != kBaseModelKey : now.at(key) != value) {
      (steps_remain && !is_absent && is_lower_rate(key, value, now.at(key)) ? lowered : differences)
          .push_back(
              c10::str(key, " was ", value, " and is now ", is_absent ? "absent" : now.at(key)));
    }
  }
  TORCH_CHECK(differences.empty(), "cannot resume from ", source,
              ", which is of a different run: ", c10::Join("; ", differences));
  for (const std::string& change : lowered) {
    TORCH_WARN(change);
  }
  return !lowered.empty();
}

void copy_state(const StateDict& saved, const StateDict& state, const std::string& source) {
  for (const auto& [name, tensor] : state) {
    const auto found = saved.find(name);
    TORCH_CHECK(found != saved.end() && found->second.sizes() == tensor.sizes(), source,
                " is of a different model: it has no ", name, " of shape ", tensor.sizes());
  }
  for (const auto& entry : saved) {
    TORCH_CHECK(state.contains(entry.first), source, " is of a different model: it also has ",
                entry.first);
  }
  for (const auto& [name, tensor] : state) {
    tensor.copy_(saved.at(name));
  }
}

io::Json read_header(const std::string& checkpoint) {
  const auto metadata = load_safetensors_metadata(checkpoint);
  TORCH_CHECK(metadata.contains(kHeaderKey), checkpoint, " is not a headwise checkpoint");
  io::Json header = io::parse_json(metadata.at(kHeaderKey), "the header of " + checkpoint);
  formats::check_format_version(header, checkpoint);
  return header;
}

}  // namespace

RunDirectory::RunDirectory(const std::filesystem::path& path, bool resume,
                           const std::vector<std::string>& exported_files)
    : lock_(made_directory(path), O_RDONLY | O_DIRECTORY) {
  TORCH_CHECK(os::try_to_lock(lock_.descriptor(), path), "another run is using ", path.string());
  const auto holds = [&](const std::string& name) { return std::filesystem::exists(path / name); };
  // The checkpoint is written first, so a model without one is not from an unfinished save.
  TORCH_CHECK(holds(kCheckpointFile) || !(holds(kWeightsFile) || holds(kModelFile)), path.string(),
              " already holds a model, and no ", kCheckpointFile,
              " to resume it from; choose another directory");
  std::vector<std::string> written_later = exported_files;
  if (!holds(kMetricsFile)) {  // the chart is drawn from those, even before the first checkpoint
    written_later.emplace_back(kChartFile);
  }
  for (const std::string& name : written_later) {
    TORCH_CHECK(holds(kCheckpointFile) || !holds(name), path.string(), " already has a ", name,
                " that no run wrote; move it, or choose another directory");
  }
  if (!resume && holds(kMetricsFile)) {
    read_metrics(path / kMetricsFile);  // whose refusal, of another tool's file, is the truer one
  }
  TORCH_CHECK(resume || !(holds(kCheckpointFile) || holds(kMetricsFile)), path.string(),
              " already holds a run; continue it with --resume, or choose another directory");
  io::remove_unfinished_writes(path);
}

void RunDirectory::save(const StateDict& state, const Progress& progress, const Identity& identity,
                        const Identity& notes) const {
  const io::Json header{{"format_version", formats::kFormatVersion},
                        {"step", progress.step},
                        {"planned_steps", progress.planned_steps},
                        {"seconds", progress.seconds},
                        {"loss_scale", progress.loss_scale.scale},
                        {"steps_at_loss_scale", progress.loss_scale.clean_steps},
                        {"was_replanned", progress.was_replanned},
                        {"earlier_model", io::stored_checksum(path() / kWeightsFile)},
                        {"identity", identity},
                        {"notes", notes}};
  save_safetensors(path() / kCheckpointFile, state, {{kHeaderKey, header.dump()}});
}

std::optional<Progress> RunDirectory::restore(
    const std::function<StateDict(const std::set<std::string>&)>& state_like,
    const Identity& identity, std::int64_t steps) const {
  const std::string file = path() / kCheckpointFile;
  if (!std::filesystem::exists(file)) {
    return std::nullopt;
  }
  RunFacts facts = facts_of_run(path());
  Progress& progress = facts.progress;
  const bool is_lowered = check_same_run(facts.identity, identity, progress.step < steps, file);
  progress.was_replanned |= progress.step > 0 && (is_lowered || progress.planned_steps != steps);
  const StateDict saved = load_safetensors(file);
  const auto names = std::views::keys(saved);
  copy_state(saved, state_like({names.begin(), names.end()}), file);
  return progress;
}

RunFacts facts_of_run(const std::filesystem::path& directory) {
  const std::string file = directory / kCheckpointFile;
  if (!std::filesystem::exists(file)) {
    return {};
  }
  return io::reading("the header of " + file, [&] {
    const io::Json header = read_header(file);
    Progress progress{header.at("step"), header.at("planned_steps"), header.at("seconds")};
    TORCH_CHECK(progress.step >= 0, "the header of ", file, " is damaged: its step is negative");
    progress.loss_scale = {header.value("loss_scale", progress.loss_scale.scale),
                           header.value("steps_at_loss_scale", progress.loss_scale.clean_steps)};
    progress.was_replanned = header.value("was_replanned", false);
    return RunFacts{
        header.at("identity").get<Identity>(), header.value("notes", Identity()), progress,
        header.contains("earlier_model") ? std::optional(header["earlier_model"].get<std::string>())
                                         : std::nullopt};
  });
}

}  // namespace headwise::train
