// The files of a Hugging Face model folder.
#pragma once

#include "formats/files.h"

namespace headwise::formats {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kGenerationFile = "generation_config.json";
constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";

/// Whether `name`, in a model's folder, is one of the `base_files`.
bool is_base_file(const std::string& name);
/// One of those that are JSON, or null if the model has none.
io::Json base_json(const LanguageModel& model, const char* name);

/// Throws if the base's `generation_config.json` changes the logits in a way that sampling does
/// not.
void check_generation_config(const LanguageModel& model);

/// All of the model but its transformer.
LanguageModel described_by_hugging_face(const std::filesystem::path& folder);

/// From the folder's `tokenizer.json`, with what its `tokenizer_config.json` changes in it.
std::shared_ptr<const Tokenizer> hugging_face_tokenizer(const std::filesystem::path& folder,
                                                        const io::Json& settings, bool of_gpt2);
/// The `tokenizer.json` that gives each of these characters its token.
io::Json characters_as_tokenizer(const PieceTokenizer& characters);

/// Each throws, naming the setting, if the other side cannot follow it.
TransformerOptions options_of_config(const io::Json& config, const std::string& source);
io::Json config_of_options(const TransformerOptions& options);

/// A tensor that is not known keeps its name, and so is reported when the result is loaded. A head
/// that should be tied is kept only if it differs from the embedding, as in `transformers`.
StateDict from_hugging_face(const StateDict& theirs, const TransformerOptions& options);
StateDict to_hugging_face(StateDict ours, const TransformerOptions& options);

}  // namespace headwise::formats
