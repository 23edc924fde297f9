#include <iostream>

#include "headwise/train/language_model.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"

namespace headwise::program {
namespace {

class ExportCommand {
 public:
  void declare(CLI::App& parser) {
    parser.add_option("model_dir", directory_, "A directory from train, or from Hugging Face")
        ->required();
    parser.add_option("--out", folder_, "The new folder")->type_name("FOLDER")->required();
  }

  void run() {
    export_language_model(load_language_model(directory_), folder_);
    std::cout << "Wrote " << printable(folder_) << ", which from_pretrained opens.\n";
  }

 private:
  std::string directory_;
  std::string folder_;
};

}  // namespace

const Command kExportCommand{declare_and_run<ExportCommand>, "export",
                             "Writes a model of the GPT-2, Llama or Qwen shape for transformers",
                             "  headwise export runs/tuned --out tuned"};

}  // namespace headwise::program
