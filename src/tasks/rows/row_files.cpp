// The directory of a model of pairs or labels; docs/tables.md gives the format.
#include "headwise/nn/module_weights.h"
#include "io/files.h"
#include "tasks/model_files.h"
#include "tasks/recipe.h"
#include "tasks/rows/row_model.h"
#include "train/checkpoint.h"
#include "train/divergence.h"
#include "train/memory.h"

namespace headwise::tasks {
namespace {

constexpr std::array kCutNames{"characters", "words", "words-and-punctuation", "labels"};

io::Json description_of(const Vocabulary& vocabulary) {
  return {{"cut", kCutNames.at(static_cast<std::size_t>(vocabulary.cut()))},
          {"pieces", vocabulary.pieces()}};
}

Vocabulary described_vocabulary(const io::Json& json, const std::string& source) {
  const auto* name = std::ranges::find(kCutNames, json.at("cut").get<std::string>());
  TORCH_CHECK(name != kCutNames.end(), source, " is damaged: it has the cut ",
              io::brief(json["cut"]));
  return {static_cast<Cut>(name - kCutNames.begin()),
          json.at("pieces").get<std::vector<std::string>>()};
}

}  // namespace

void save_row_model(const RowModel& model, const std::filesystem::path& directory) {
  const io::Json json{{"format_version", train::kFormatWithTables},
                      {"recipe", to_json(model.recipe)},
                      {"columns", model.columns},
                      {"inputs", description_of(model.inputs)},
                      {"answers", description_of(model.answers)}};
  io::write_atomically(directory / train::kModelFile, json.dump(2) + '\n');
  save_module(*model.network, directory / train::kWeightsFile);
}

std::optional<StoredTable> StoredTable::of(const std::filesystem::path& run) {
  const std::string source = run / train::kModelFile;
  const std::string fingerprint = train::facts_of_run(run).identity[kTableKey];
  if (fingerprint.empty() || !std::filesystem::exists(source)) {
    return std::nullopt;
  }
  const io::Json json = read_description(source);
  return io::reading(source, [&] {
    return StoredTable{json.at("columns"), std::strtoll(fingerprint.c_str(), nullptr, 10),
                       fingerprint, recipe_from_json(json.at("recipe"), source).data};
  });
}

bool holds_row_model(const std::filesystem::path& directory) {
  const std::filesystem::path file = directory / train::kModelFile;
  return std::filesystem::exists(file) && read_description(file).contains("answers");
}

RowModel load_row_model(const std::filesystem::path& directory) {
  const std::string source = (directory / train::kModelFile).string();
  const io::Json json = read_description(source);
  train::check_format_version(json, source);
  RowModel model = io::reading(source, [&] {
    return RowModel{recipe_from_json(json.at("recipe"), source),
                    described_vocabulary(json.at("inputs"), source),
                    described_vocabulary(json.at("answers"), source),
                    json.at("columns").get<std::vector<std::string>>()};
  });
  TransformerOptions options = model.recipe.model;
  options.attention = AttentionForm::Fused;
  options.vocab_size = model.inputs.size() + model.answers.size();
  options.check();
  model.recipe.train.check();
  constexpr double kCopies = 5;  // the file's and the model's, of an encoder and a larger decoder
  train::check_fits_in_memory(kCopies * options.parameter_count() * sizeof(float),
                              "loading " + directory.string(), "");
  model.network = std::make_shared<RowNetwork>(options, model.inputs, model.answers);
  load_module(*model.network, directory / train::kWeightsFile);
  train::check_finite(*model.network, directory);
  model.network->eval();
  return model;
}

}  // namespace headwise::tasks
