#include "train/best_model.h"

#include <fcntl.h>

#include "io/files.h"
#include "io/json.h"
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
  if (!std::filesystem::exists(record)) {
    TORCH_CHECK(std::filesystem::is_directory(folder_) && std::filesystem::is_empty(folder_),
                folder_.string(), " is where a run keeps its best model; move what is there");
  } else if (resumes) {
    const io::Json json =
        io::parse_json(io::File(record, O_RDONLY).read_all(kLargestRecord), record.string());
    const io::Json& loss = io::field(json, "val_loss");
    lowest_ = loss.is_number() ? loss.get<double>() : lowest_;
  }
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
  io::write_atomically(folder_ / kRecordFile,
                       io::Json{{"step", step}, {"val_loss", loss}}.dump() + '\n');
  lowest_ = loss;
}

}  // namespace headwise::train
