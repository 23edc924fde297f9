// A transformer with its recipe and tokenizer: how it is trained, saved, loaded and sampled.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headwise/model/sampling.h"
#include "headwise/model/transformer.h"
#include "headwise/text/tokenizer.h"
#include "headwise/train/dataset.h"
#include "headwise/train/recipe.h"
#include "headwise/train/trainer.h"

namespace headwise {

struct LanguageModel {
  Recipe recipe;
  std::shared_ptr<const Tokenizer> tokenizer;
  Transformer transformer{nullptr};
  /// The tokens that begin and end a document, where a pretrained model has them.
  std::optional<std::int64_t> start_token;
  std::vector<std::int64_t> end_tokens;
  /// A pretrained model's settings and chat templates by file name, which an export carries over.
  std::map<std::string, std::string> base_files;

  /// An empty prompt becomes the start token, or else a line end. Throws as `Tokenizer::encode`.
  std::vector<std::int64_t> encode_prompt(std::string_view prompt) const;

  /// Adds up to `tokens` tokens, passing valid UTF-8 to `on_text` as it comes. Stops at an end
  /// token, or when `on_text` returns false. Throws as `encode_prompt` and `generate` do.
  void continue_text(std::string_view prompt, std::int64_t tokens, const SamplingOptions& sampling,
                     const std::function<bool(const std::string&)>& on_text) const;
};

/// A new model for `data`, with weights drawn from the recipe's seed. Throws c10::Error, before
/// allocating anything, if the recipe is invalid or its training cannot fit in memory.
LanguageModel new_language_model(Recipe recipe, const Dataset& data, at::Device device);

/// A copy of `base` to train by `recipe`, of whose model only `dropout` and `attention` count.
/// Throws as `new_language_model` does.
LanguageModel model_to_fine_tune(LanguageModel base, Recipe recipe, const Dataset& data,
                                 at::Device device);

/// Cross-entropy on `data`, for a `Trainer`. Its checkpoints open with `load_language_model`.
/// Throws c10::Error if the data and the model have different tokens.
Objective language_objective(const LanguageModel& model,
                             const std::shared_ptr<const Dataset>& data);

/// Writes `model.json`, `model.safetensors` and any `tokenizer.json` into an existing directory.
/// Throws c10::Error if it cannot, or if the tokenizer is not one of headwise's.
void save_language_model(const LanguageModel& model, const std::filesystem::path& directory);

/// Loads a directory from `save_language_model`, or a Hugging Face folder of the GPT-2 or Llama
/// family: on the CPU, in float32 and in evaluation mode. Throws c10::Error if a file is missing,
/// damaged or of a newer format, or names the feature that is not supported.
LanguageModel load_language_model(const std::filesystem::path& directory);

/// Writes a Hugging Face folder, which `from_pretrained` opens as a GPT-2 or a Llama. Throws
/// c10::Error, naming the field, for a model of any other shape, and if `folder` holds a model.
void export_language_model(const LanguageModel& model, const std::filesystem::path& folder);

}  // namespace headwise
