// headwise's own folder; docs/training.md and docs/tables.md give the format.
#include "formats/files.h"
#include "headwise/io/safetensors.h"
#include "io/files.h"
#include "recipe/fields.h"
#include "text/bpe.h"
#include "text/encoding.h"
#include "text/pieces.h"

namespace headwise {
namespace {

constexpr std::array kCutNames{"characters", "words", "words-and-punctuation", "labels"};

/// One side of a table. The boundary is not listed.
io::Json side_of(const Tokenizer& tokenizer) {
  const PieceTokenizer* own = text::as_pieces(tokenizer);
  TORCH_CHECK(own != nullptr, "only headwise's own tokenizers can be saved");
  std::vector<std::string> pieces = own->pieces();
  std::erase(pieces, "");
  return {{"cut", kCutNames.at(static_cast<std::size_t>(own->cut()))}, {"pieces", pieces}};
}

std::shared_ptr<const Tokenizer> described_side(const io::Json& json, const std::string& source) {
  const auto* name = std::ranges::find(kCutNames, json.at("cut").get<std::string>());
  TORCH_CHECK(name != kCutNames.end(), source, " is damaged: it has the cut ",
              io::brief(json["cut"]));
  const auto cut = static_cast<Cut>(name - kCutNames.begin());
  auto pieces = json.at("pieces").get<std::vector<std::string>>();
  pieces.insert(pieces.begin(), cut == Cut::Whole ? 0 : 1, "");
  return std::make_shared<PieceTokenizer>(cut, std::move(pieces));
}

/// Adds a tokenizer that needs a file of its own to `files`.
io::Json vocabulary_of(const LanguageModel& model, std::map<std::string, std::string>& files) {
  io::Json vocabulary{{"size", model.recipe.model.vocab_size}, {"end_tokens", model.end_tokens}};
  if (model.start_token) {
    vocabulary["start_token"] = *model.start_token;
  }
  if (const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(model.tokenizer.get())) {
    files[formats::kTokenizerFile] = bpe->json();
  } else {
    const io::Json side = side_of(*model.tokenizer);
    TORCH_CHECK(side["cut"] == "characters",
                "a model of a text is saved only with characters or BPE");
    vocabulary["characters"] = c10::Join("", side["pieces"].get<std::vector<std::string>>());
  }
  return vocabulary;
}

}  // namespace

std::map<std::string, std::string> formats::description_of(const LanguageModel& model) {
  std::map<std::string, std::string> files;
  io::Json json{{"format_version", kFormatVersion}, {"recipe", recipe::to_json(model.recipe)}};
  if (model.answer_tokenizer) {
    json.update({{"columns", model.columns},
                 {"inputs", side_of(*model.tokenizer)},
                 {"answers", side_of(*model.answer_tokenizer)}});
  } else {
    json["vocabulary"] = vocabulary_of(model, files);
  }
  if (!model.base_files.empty()) {
    json["base_files"] = model.base_files;
  }
  files[kModelFile] = json.dump(2) + '\n';
  return files;
}

void save_language_model(const LanguageModel& model, const std::filesystem::path& directory) {
  const auto files = formats::description_of(model);
  for (const char* name : {formats::kTokenizerFile, formats::kModelFile}) {
    if (files.contains(name)) {
      io::write_atomically(directory / name, files.at(name));
    }
  }
  save_safetensors(directory / formats::kWeightsFile, model.transformer->state_dict());
}

LanguageModel formats::described_by_headwise(const std::filesystem::path& folder,
                                             const std::map<std::string, std::string>& files) {
  const auto read = [&](const char* name, std::uint64_t limit) {
    return files.empty() ? text::read_text_file(folder / name, limit) : files.at(name);
  };
  const std::string source = folder / kModelFile;
  const io::Json json = io::parse_json(read(kModelFile, kLargestDescription), source);
  check_format_version(json, source);
  return io::reading(source, [&] {
    LanguageModel model{recipe::from_json(json.at("recipe"), source)};
    TransformerOptions& options = model.recipe.model;
    options.head = model.recipe.data.head();
    if (model.recipe.data.is_table()) {
      model.tokenizer = described_side(json.at("inputs"), source);
      model.answer_tokenizer = described_side(json.at("answers"), source);
      model.columns = json.at("columns").get<std::vector<std::string>>();
      options.vocab_size = model.tokenizer->size();
      options.answer_vocab_size = model.answer_tokenizer->size();
      return model;
    }
    const io::Json& vocabulary = json.at("vocabulary");
    if (vocabulary.contains("characters")) {
      model.tokenizer =
          std::make_shared<PieceTokenizer>(vocabulary["characters"].get<std::string>());
    } else {
      model.tokenizer = std::make_shared<text::BpeTokenizer>(
          read(kTokenizerFile, text::kLargestTokenizer), folder / kTokenizerFile);
    }
    options.vocab_size = vocabulary.at("size");
    read_special_tokens(model, io::field(vocabulary, "start_token"),
                        io::field(vocabulary, "end_tokens"));
    model.base_files = json.value("base_files", model.base_files);
    return model;
  });
}

}  // namespace headwise
