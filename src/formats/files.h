// What the readers and writers of a model's folder share.
#pragma once

#include "headwise/formats/model_folder.h"
#include "io/json.h"

namespace headwise::formats {

constexpr const char* kModelFile = "model.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::uint64_t kLargestDescription = 64 << 20;
/// Of `model.json` and of a checkpoint's header. Every earlier one is read.
constexpr std::int64_t kFormatVersion = 2;

/// A `model.json`, a `config.json` or another file of that size.
io::Json read_description(const std::filesystem::path& file);

/// `start` is a token or null; `end` may also be a list. Those outside the vocabulary are left out.
void read_special_tokens(LanguageModel& model, const io::Json& start, const io::Json& end);

/// All of a model of ours but its transformer, as the contents of its files by name.
std::map<std::string, std::string> description_of(const LanguageModel& model);
/// The reverse, from such `files` or else from the folder.
LanguageModel described_by_headwise(const std::filesystem::path& folder,
                                    const std::map<std::string, std::string>& files = {});

/// Throws unless `json` has a `format_version` that this release reads.
void check_format_version(const io::Json& json, const std::string& source);

/// Throws if a parameter of `model`, which was loaded from `source`, is not finite.
void check_finite(const torch::nn::Module& model, const std::filesystem::path& source);

}  // namespace headwise::formats
