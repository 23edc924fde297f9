// The files of a Hugging Face model folder.
#pragma once

#include "tasks/model_files.h"

namespace headwise::tasks {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kGenerationFile = "generation_config.json";

/// All of the model but its transformer.
LanguageModel described_by_hugging_face(const std::filesystem::path& folder);

/// From safetensors or else PyTorch's files, whole or in shards.
StateDict hugging_face_weights(const std::filesystem::path& folder);

/// The `tokenizer.json` that gives each of these characters its token.
io::Json characters_as_tokenizer(const CharacterTokenizer& characters);

}  // namespace headwise::tasks
