// A Hugging Face folder's tokenizer, as `transformers` builds it.
#pragma once

#include "tasks/model_files.h"

namespace headwise::tasks {

/// From the folder's `tokenizer.json`, with what its `tokenizer_config.json` changes in it.
std::shared_ptr<const Tokenizer> hugging_face_tokenizer(const std::filesystem::path& folder,
                                                        const io::Json& settings, bool of_gpt2);

/// The `tokenizer.json` that gives each of these characters its token.
io::Json characters_as_tokenizer(const CharacterTokenizer& characters);

}  // namespace headwise::tasks
