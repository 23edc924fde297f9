// `model.json` and `model.safetensors`; docs/training.md gives the format.
#include <fcntl.h>

#include "headwise/io/safetensors.h"
#include "headwise/train/language_model.h"
#include "io/memory.h"
#include "text/decoder.h"
#include "train/checkpoint.h"
#include "train/fields.h"

namespace headwise {
namespace {

constexpr std::uint64_t kLargestModelFile = 64 << 20;

Vocabulary vocabulary_in(const io::Json& json, const std::string& source) {
  const io::Json::json_pointer characters("/vocabulary/characters");
  TORCH_CHECK(json.contains(characters) && json[characters].is_string(), source,
              " has no vocabulary.characters");
  return Vocabulary(json[characters].get<std::string>());
}

}  // namespace

void save_language_model(const LanguageModel& model, const std::filesystem::path& directory) {
  const io::Json json{{"format_version", train::kFormatVersion},
                      {"recipe", train::to_json(model.recipe)},
                      {"vocabulary", {{"characters", model.vocabulary.characters()}}}};
  io::write_atomically(directory / train::kModelFile, json.dump(2) + '\n');
  save_safetensors(directory / train::kWeightsFile, model.transformer->state_dict());
}

LanguageModel load_language_model(const std::filesystem::path& directory) {
  const std::filesystem::path file = directory / train::kModelFile;
  const std::string source = file.string();
  TORCH_CHECK(std::filesystem::exists(file), directory.string(),
              " is not a model's directory: it has no ", train::kModelFile);
  const io::Json json = io::parse_json(
      text::decode_file(io::File(file, O_RDONLY).read_all(kLargestModelFile), source), source);
  train::check_format_version(json, source);
  TORCH_CHECK(json.contains("recipe"), source, " has no recipe");

  LanguageModel model{train::recipe_from_json(json["recipe"], source), vocabulary_in(json, source)};
  TransformerOptions& options = model.recipe.model;
  options.vocab_size = model.vocabulary.size();
  options.check();
  // The file, the model, and the copy that the file is checked against.
  io::check_fits_in_memory(3 * options.parameter_count() * sizeof(float), "loading " + source, "");
  const StateDict state = load_safetensors(directory / train::kWeightsFile);
  TORCH_CHECK(options.layers <= std::ssize(state), source, " describes ", options.layers,
              " layers, but ", train::kWeightsFile, " has only ", state.size(), " tensors");
  model.transformer = Transformer(options);
  model.transformer->load_state_dict(state);
  model.transformer->eval();
  return model;
}

}  // namespace headwise
