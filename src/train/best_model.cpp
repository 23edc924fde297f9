#include "train/best_model.h"

#include <fcntl.h>

#include "headwise/io/safetensors.h"
#include "headwise/nn/module_weights.h"
#include "io/checksum.h"
#include "io/files.h"
#include "io/json.h"
#include "nn/weights/parts.h"
#include "train/checkpoint.h"

namespace headwise::train {
namespace {

constexpr const char* kRecordFile = "best.json";
constexpr std::uint64_t kLargestRecord = 1 << 16;

}  // namespace

BestModel::BestModel(const std::filesystem::path& run_directory, bool resumes)
    : folder_(run_directory / kBestFolder) {
  if (!std::filesystem::exists(folder_)) {
    return;
  }
  const std::filesystem::path record = folder_ / kRecordFile;
  if (std::filesystem::is_directory(folder_)) {
    io::remove_unfinished_writes(folder_);
  }
  if (!resumes || !std::filesystem::exists(record)) {
    TORCH_CHECK(std::filesystem::is_directory(folder_) && std::filesystem::is_empty(folder_),
                folder_.string(), " is where a run keeps its best model; move what is there");
    return;
  }
  if (const auto weights = folder_ / kWeightsFile; std::filesystem::exists(weights)) {
    TORCH_CHECK(!io::stored_checksum(weights).empty(), weights.string(),
                " was edited after the run ", "wrote it, and resuming could overwrite it; move ",
                folder_.string(), " away first");
    load_safetensors(weights);  // which throws unless it has that checksum
  }
  const io::Json json =
      io::parse_json(io::File(record, O_RDONLY).read_all(kLargestRecord), record.string());
  io::reading(record, [&] {
    step_ = json.value("step", step_);
    lowest_ = json.value("val_loss", lowest_);
  });
}

bool BestModel::load_into(torch::nn::Module& model) const {
  try {
    StateDict weights = load_safetensors(folder_ / kWeightsFile);
    std::erase_if(weights, [](const auto& entry) { return entry.first.ends_with(nn::kGateName); });
    load_module(model, weights);
    return step_ > 0;
  } catch (const c10::Error&) {
    return false;
  }
}

void BestModel::set_loss(double loss) {
  io::write_atomically(folder_ / kRecordFile,
                       io::Json{{"step", step_}, {"val_loss", loss}}.dump() + '\n');
  lowest_ = loss;
}

void BestModel::consider(const Objective& objective, std::int64_t step, double loss) {
  if (loss >= lowest_) {
    return;
  }
  // The record comes first, to claim the folder, and gets its figures last, when they are true.
  if (const std::filesystem::path record = folder_ / kRecordFile;
      !std::filesystem::exists(record)) {
    std::error_code reported_by_the_write;
    std::filesystem::create_directory(folder_, reported_by_the_write);
    io::write_atomically(record, "{}\n");
  }
  objective.export_model(folder_);
  step_ = step;
  set_loss(loss);
}

}  // namespace headwise::train
