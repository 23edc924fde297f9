#include "formats/files.h"

#include "formats/hugging_face/folder.h"
#include "headwise/io/safetensors.h"
#include "headwise/io/tensors.h"
#include "os/memory.h"
#include "text/encoding.h"

namespace headwise {

io::Json formats::read_description(const std::filesystem::path& file) {
  return io::parse_json(text::read_text_file(file, kLargestDescription), file.string());
}

void formats::read_special_tokens(LanguageModel& model, const io::Json& start,
                                  const io::Json& end) {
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

void formats::check_format_version(const io::Json& json, const std::string& source) {
  TORCH_CHECK(json.contains("format_version") && json["format_version"].is_number_unsigned() &&
                  json["format_version"] != 0,
              source, " is not from headwise: it has no format_version");
  TORCH_CHECK(json["format_version"].get<std::uint64_t>() <= kFormatVersion, source,
              " has format version ", json["format_version"].dump(),
              ", which is newer than this headwise reads (", kFormatVersion,
              "); upgrade headwise to open it");
}

void formats::check_finite(const torch::nn::Module& model, const std::filesystem::path& source) {
  for (const auto& parameter : model.named_parameters()) {
    TORCH_CHECK(parameter->isfinite().all().item<bool>(), "the model in ", source.string(),
                " is damaged: its ", parameter.key(), " is not finite");
  }
}

LanguageModel load_language_model(const std::filesystem::path& directory) {
  const bool is_ours = std::filesystem::exists(directory / formats::kModelFile);
  TORCH_CHECK(is_ours || std::filesystem::exists(directory / formats::kConfigFile),
              directory.string(), " is not a model's directory: it has neither ",
              formats::kModelFile, " nor ", formats::kConfigFile);
  LanguageModel model = is_ours ? formats::described_by_headwise(directory)
                                : formats::described_by_hugging_face(directory);
  TransformerOptions& options = model.recipe.model;
  options.check();
  model.recipe.train.check();
  TORCH_CHECK(model.tokenizer->size() <= options.vocab_size, "the tokenizer in ",
              directory.string(), " has ", model.tokenizer->size(), " tokens, but the model only ",
              options.vocab_size);
  constexpr double kCopies = 2;  // the file's and the model's
  os::check_fits_in_memory(kCopies * options.parameter_count() * sizeof(float),
                           "loading " + directory.string(), "");
  const StateDict state = is_ours ? load_safetensors(directory / formats::kWeightsFile)
                                  : formats::from_hugging_face(load_tensors(directory), options);
  options.tied = options.tied && (is_ours || !state.contains("head"));
  model.transformer = Transformer(options, state);
  formats::check_finite(*model.transformer, directory);
  model.transformer->eval();
  return model;
}

}  // namespace headwise
