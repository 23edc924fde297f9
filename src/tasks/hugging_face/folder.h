// The files of a Hugging Face model folder.
#pragma once

#include "tasks/model_files.h"

namespace headwise::tasks {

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

/// From safetensors or else PyTorch's files, whole or in shards.
StateDict hugging_face_weights(const std::filesystem::path& folder);

}  // namespace headwise::tasks
