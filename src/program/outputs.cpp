#include "program/outputs.h"

#include <algorithm>
#include <set>

#include "io/files.h"
#include "tasks/model_files.h"
#include "text/pattern.h"
#include "train/checkpoint.h"

namespace headwise::program {

void check_output(const std::filesystem::path& path, const std::string& format,
                  const std::vector<std::string>& inputs) {
  if (path.empty()) {
    return;
  }
  for (const std::string& input : inputs) {
    TORCH_CHECK(!is_same_file(path, input), "cannot write ", path.string(),
                ": it is an input of this command");
  }
  const text::Pattern known(
      "(?i)\\.(?:csv|tsv|txt|md|jsonl?|xlsx?|np[yz]|pth?|ckpt|bin|pkl|onnx|gguf|h5|mat|zip|gz|"
      "safetensors|html?|svg|png|jpe?g|gif|webp|bmp|tiff?|eps|pdf)");
  const text::Pattern wanted("(?i)\\." + (format == "html" ? "html?" : format));
  std::error_code reported_below;
  for (const auto& name : {path, std::filesystem::weakly_canonical(path, reported_below)}) {
    const std::string extension = name.extension().string();
    TORCH_CHECK(wanted.matches(extension) || !known.matches(extension), "cannot write ",
                name.string(), ": the output is ", format, ", so give it the extension .", format);
  }
  io::check_writable(path);
}

bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code one_is_absent;
  return std::filesystem::equivalent(a, b, one_is_absent);
}

bool belongs_to_a_run(const std::filesystem::path& path, const std::filesystem::path& own_folder) {
  static const std::set<std::filesystem::path> kWritten{
      train::kCheckpointFile, train::kWeightsFile, train::kModelFile,
      train::kMetricsFile,    train::kChartFile,   train::kBestFolder,
      tasks::kTokenizerFile,  "sweep.json",        "sweep.svg"};
  std::error_code no_folder;
  const bool belongs =
      is_same_file(path, own_folder) ||
      std::filesystem::exists(path / train::kCheckpointFile, no_folder) ||
      (is_same_file(path.parent_path(), own_folder) &&
       (kWritten.contains(path.filename()) || path.extension() == io::kUnfinished));
  if (belongs) {
    TORCH_WARN(path.string(), " belongs to a run, and is left out of the text");
  }
  return belongs;
}

std::filesystem::path run_of(const std::filesystem::path& model) {
  const bool is_best = !std::filesystem::exists(model / train::kCheckpointFile) &&
                       is_same_file(model, model / ".." / train::kBestFolder);
  return is_best ? model / ".." : model;
}

}  // namespace headwise::program
