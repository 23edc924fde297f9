// A run's directory, and the one file in it that a run resumes from.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/files.h"
#include "headwise/train/trainer.h"
#include "io/files.h"
#include "train/precision.h"

namespace headwise::train {

using formats::kModelFile;
using formats::kWeightsFile;
constexpr const char* kCheckpointFile = "checkpoint.safetensors";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kChartFile = "loss.svg";
constexpr const char* kHeldOutFile = "held_out.jsonl";
constexpr const char* kBestFolder = "best";
constexpr const char* kSnapshotsFolder = "snapshots";
constexpr const char* kBestRecord = "best.json";

/// A key of a run's identity that only some who resume it can know.
constexpr const char* kBaseModelKey = "the base model";

/// What the keys of its groups of parameters start with.
constexpr const char* kGroupKey = "parameter groups";

struct Progress {
  std::int64_t step = 0;
  std::int64_t planned_steps = 0;
  double seconds = 0;
  LossScale::State loss_scale;  // which only float16 steps move
  bool was_replanned = false;   // its length or a learning rate changed on the way
};

/// Holds a lock on the directory for as long as it lives; the system drops it if the process dies.
class RunDirectory {
 public:
  /// Throws if it is locked, or if using it would overwrite a run, a model, or one of the
  /// `exported_files` that no run wrote.
  RunDirectory(const std::filesystem::path& path, bool resume,
               const std::vector<std::string>& exported_files);

  const std::filesystem::path& path() const { return lock_.path(); }

  void save(const StateDict& state, const Progress& progress, const Identity& identity,
            const Identity& notes) const;
  /// Copies the checkpoint, if there is one, into the state that `state_like` gives for its names.
  /// Throws if it is of another run. Until it has done `steps`, a learning rate may be lowered.
  std::optional<Progress> restore(
      const std::function<StateDict(const std::set<std::string>&)>& state_like,
      const Identity& identity, std::int64_t steps) const;

 private:
  io::File lock_;
};

struct RunFacts {
  Identity identity;
  Identity notes;
  Progress progress;
  /// The checksum of the exported model that was there when the checkpoint was saved.
  std::optional<std::string> earlier_model;
};

/// Empty if the directory has no checkpoint.
RunFacts facts_of_run(const std::filesystem::path& directory);

}  // namespace headwise::train
