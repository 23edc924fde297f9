// A model's directory; docs/training.md gives the format.
#include "tasks/model_files.h"

#include "headwise/io/safetensors.h"
#include "tasks/hugging_face/folder.h"
#include "tasks/hugging_face/import.h"
#include "tasks/recipe.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "train/checkpoint.h"
#include "train/divergence.h"
#include "train/memory.h"

namespace headwise {
namespace {

namespace fs = std::filesystem;

LanguageModel described_by_headwise(const fs::path& directory) {
  const std::string source = (directory / train::kModelFile).string();
  const io::Json json = tasks::read_description(source);
  train::check_format_version(json, source);
  TORCH_CHECK(!json.contains("answers"), directory.string(),
              " holds a model of pairs or labels, and not a language model");
  return io::reading(source, [&] {
    LanguageModel model{tasks::recipe_from_json(json.at("recipe"), source)};
    const io::Json& vocabulary = json.at("vocabulary");
    model.tokenizer =
        vocabulary.contains("characters")
            ? std::make_shared<CharacterTokenizer>(vocabulary["characters"].get<std::string>())
            : load_tokenizer(directory / tasks::kTokenizerFile);
    model.recipe.model.vocab_size = vocabulary.at("size");
    tasks::read_special_tokens(model, io::field(vocabulary, "start_token"),
                               io::field(vocabulary, "end_tokens"));
    model.base_files = json.value("base_files", model.base_files);
    return model;
  });
}

}  // namespace

io::Json tasks::read_description(const fs::path& file) {
  return io::parse_json(text::read_text_file(file, kLargestDescription), file.string());
}

void tasks::read_special_tokens(LanguageModel& model, const io::Json& start, const io::Json& end) {
  const auto known = [&](const io::Json& token) {
    return token.is_number_unsigned() && token < model.recipe.model.vocab_size;
  };
  if (known(start)) {
    model.start_token = start.get<std::int64_t>();
  }
  for (const io::Json& token : end) {
    if (known(token)) {
      model.end_tokens.push_back(token);
    }
  }
}

void save_language_model(const LanguageModel& model, const fs::path& directory) {
  io::Json vocabulary{{"size", model.recipe.model.vocab_size}, {"end_tokens", model.end_tokens}};
  if (model.start_token) {
    vocabulary["start_token"] = *model.start_token;
  }
  if (const auto* characters = dynamic_cast<const CharacterTokenizer*>(model.tokenizer.get())) {
    vocabulary["characters"] = characters->characters();
  } else {
    const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(model.tokenizer.get());
    TORCH_CHECK(bpe != nullptr, "only headwise's own tokenizers can be saved");
    io::write_atomically(directory / tasks::kTokenizerFile, bpe->json());
  }
  io::Json json{{"format_version", model.recipe.model.head_width > 0 ? train::kFormatWithTables
                                                                     : train::kFirstFormat},
                {"recipe", tasks::to_json(model.recipe)},
                {"vocabulary", vocabulary}};
  if (!model.base_files.empty()) {
    json["base_files"] = model.base_files;
  }
  io::write_atomically(directory / train::kModelFile, json.dump(2) + '\n');
  save_safetensors(directory / train::kWeightsFile, model.transformer->state_dict());
}

LanguageModel load_language_model(const fs::path& directory) {
  const bool is_ours = fs::exists(directory / train::kModelFile);
  TORCH_CHECK(is_ours || fs::exists(directory / tasks::kConfigFile), directory.string(),
              " is not a model's directory: it has neither ", train::kModelFile, " nor ",
              tasks::kConfigFile);
  LanguageModel model =
      is_ours ? described_by_headwise(directory) : tasks::described_by_hugging_face(directory);
  TransformerOptions& options = model.recipe.model;
  options.check();
  TORCH_CHECK(model.tokenizer->size() <= options.vocab_size, "the tokenizer in ",
              directory.string(), " has ", model.tokenizer->size(), " tokens, but the model only ",
              options.vocab_size);
  constexpr double kCopies = 2;  // the file's and the model's
  train::check_fits_in_memory(kCopies * options.parameter_count() * sizeof(float),
                              "loading " + directory.string(), "");
  const StateDict state =
      is_ours ? load_safetensors(directory / train::kWeightsFile)
              : tasks::from_hugging_face(tasks::hugging_face_weights(directory), options);
  options.tied = options.tied && (is_ours || !state.contains("head"));
  model.transformer = Transformer(options, state);
  train::check_finite(*model.transformer, directory);
  model.transformer->eval();
  return model;
}

}  // namespace headwise
