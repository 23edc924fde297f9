// What the readers and writers of a model's directory share.
#pragma once

#include <filesystem>

#include "headwise/train/language_model.h"
#include "io/json.h"

namespace headwise::tasks {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::uint64_t kLargestDescription = 64 << 20;

/// A `model.json`, a `config.json` or another file of that size.
io::Json read_description(const std::filesystem::path& file);

/// `start` is a token or null; `end` may also be a list. Those outside the vocabulary are left out.
void read_special_tokens(LanguageModel& model, const io::Json& start, const io::Json& end);

}  // namespace headwise::tasks
