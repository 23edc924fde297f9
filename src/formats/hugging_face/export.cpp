// A model as a folder that `transformers` opens.
#include <ranges>

#include "formats/hugging_face/folder.h"
#include "headwise/io/safetensors.h"
#include "io/files.h"
#include "text/bpe.h"
#include "text/pieces.h"

namespace headwise {
namespace {

using io::Json;

/// Null stands for none, which would otherwise be the family's default.
Json special_tokens(const LanguageModel& model) {
  const std::vector<std::int64_t>& ends = model.end_tokens;
  const Json end = ends.size() == 1 ? Json(ends[0]) : Json(ends);
  return {{"bos_token_id", model.start_token ? Json(*model.start_token) : Json()},
          {"eos_token_id", ends.empty() ? Json() : end}};
}

std::string tokenizer_json(const Tokenizer& tokenizer) {
  if (const PieceTokenizer* characters = text::as_pieces(tokenizer)) {
    return formats::characters_as_tokenizer(*characters).dump(2);
  }
  const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(&tokenizer);
  TORCH_CHECK(bpe != nullptr, "only headwise's own tokenizers can be exported");
  return bpe->json();
}

/// The generic class takes `tokenizer.json` as it is, where a family's own class would rebuild it.
Json tokenizer_config(const LanguageModel& model) {
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"model_max_length", model.recipe.model.context},
              {"clean_up_tokenization_spaces", false}};
  const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(model.tokenizer.get());
  const auto name = [&](const char* key, std::int64_t token) {
    if (bpe != nullptr && bpe->is_added(token)) {  // naming any other would change the tokenizer
      config[key] = bpe->decode(token);
    }
  };
  name("bos_token", model.start_token.value_or(-1));
  name("eos_token", model.end_tokens.empty() ? -1 : model.end_tokens[0]);
  return config;
}

/// A base's own config changes only where the model has changed since it was opened.
Json config_of(const LanguageModel& model) {
  Json ours = formats::config_of_options(model.transformer->options);
  Json config = formats::base_json(model, formats::kConfigFile);
  if (io::field(config, "model_type") != ours["model_type"]) {
    ours.update(special_tokens(model));
    return ours;
  }
  const Json as_opened =
      formats::config_of_options(formats::options_of_config(config, formats::kConfigFile));
  for (const auto& field : ours.items()) {
    if (field.value() != as_opened[field.key()]) {
      config[field.key()] = field.value();
    }
  }
  for (const char* type : {"dtype", "torch_dtype"}) {  // or the trained weights would be rounded
    if (config.contains(type)) {
      config[type] = "float32";
    }
  }
  return config;
}

}  // namespace

void export_language_model(const LanguageModel& model, const std::filesystem::path& folder) {
  const TransformerOptions& options = model.transformer->options;
  TORCH_CHECK(options.head == Head::NextToken,
              "only a model that continues a text can be exported, and this one answers or labels "
              "an input");
  std::map<std::string, std::string> texts{
      {formats::kGenerationFile, special_tokens(model).dump(2) + '\n'},
      {formats::kTokenizerFile, tokenizer_json(*model.tokenizer) + '\n'},
      {formats::kTokenizerConfigFile, tokenizer_config(model).dump(2) + '\n'}};
  for (const auto& [name, text] : model.base_files) {
    TORCH_CHECK(formats::is_base_file(name), "the model is damaged: its base_files have ",
                io::brief(name));
    texts[name] = text;
  }
  texts[formats::kConfigFile] = config_of(model).dump(2) + '\n';
  const StateDict weights = formats::to_hugging_face(model.transformer->state_dict(), options);

  std::error_code error;
  std::filesystem::create_directories(folder, error);
  TORCH_CHECK(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  std::vector<std::string> in_the_way{formats::kWeightsFile, formats::kModelFile};
  std::ranges::copy(std::views::keys(texts), std::back_inserter(in_the_way));
  for (const std::string& name : in_the_way) {
    TORCH_CHECK(!std::filesystem::exists(folder / name), folder.string(), " already has a ", name,
                "; choose another folder");
  }
  save_safetensors(folder / formats::kWeightsFile, weights, {{"format", "pt"}});
  for (const auto& [name, text] : texts) {
    std::filesystem::create_directory((folder / name).parent_path());
    io::write_atomically(folder / name, text);
  }
}

}  // namespace headwise
