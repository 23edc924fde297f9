// A model's folder, each way. docs/training.md gives the formats.
#pragma once

#include <filesystem>

#include "headwise/model/model.h"

namespace headwise {

/// Writes `model.json`, `model.safetensors` and any `tokenizer.json` into an existing directory.
/// Throws c10::Error if it cannot, or if the tokenizer is not one of headwise's.
void save_language_model(const LanguageModel& model, const std::filesystem::path& directory);

/// Loads a directory from `save_language_model`, or a Hugging Face folder of the GPT-2, Llama or
/// Qwen family: on the CPU, in float32 and in evaluation mode. Throws c10::Error if a file is
/// missing, damaged or of a newer format, or names the feature that is not supported.
LanguageModel load_language_model(const std::filesystem::path& directory);

/// Writes a Hugging Face folder, which `from_pretrained` opens as a GPT-2 or a Llama. Throws
/// c10::Error, naming the field, for a model of any other shape, and if `folder` holds a model.
void export_language_model(const LanguageModel& model, const std::filesystem::path& folder);

}  // namespace headwise
