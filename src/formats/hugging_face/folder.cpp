#include "formats/hugging_face/folder.h"

#include "text/encoding.h"
#include "text/pattern.h"

namespace headwise::formats {
namespace {

std::map<std::string, std::string> base_files_in(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* below : {"", "additional_chat_templates/"}) {
    std::error_code is_absent;
    for (const auto& entry : std::filesystem::directory_iterator(folder / below, is_absent)) {
      const std::string name = below + entry.path().filename().string();
      if (is_base_file(name) && entry.file_size() > 0) {
        files[name] = text::read_text_file(entry, kLargestDescription);
      }
    }
  }
  return files;
}

}  // namespace

bool is_base_file(const std::string& name) {
  static const text::Pattern kNames(
      R"((?:(?:generation_|tokenizer_)?config|special_tokens_map|added_tokens|chat_template)\.json|)"
      R"((?:chat_template|additional_chat_templates/[-\w]+)\.jinja)");
  return kNames.matches(name);
}

io::Json base_json(const LanguageModel& model, const char* name) {
  const auto found = model.base_files.find(name);
  return found == model.base_files.end() ? io::Json() : io::parse_json(found->second, name);
}

void check_generation_config(const LanguageModel& model) {
  const io::Json generation = base_json(model, kGenerationFile);
  const io::Json neutral{{"repetition_penalty", 1},
                         {"no_repeat_ngram_size", 0},
                         {"min_length", 0},
                         {"min_new_tokens", 0},
                         {"num_beams", 1},
                         {"suppress_tokens", nullptr},
                         {"begin_suppress_tokens", nullptr},
                         {"bad_words_ids", nullptr},
                         {"sequence_bias", nullptr},
                         {"forced_bos_token_id", nullptr},
                         {"forced_eos_token_id", nullptr},
                         {"stop_strings", nullptr}};
  for (const auto& field : neutral.items()) {
    const io::Json& value = io::field(generation, field.key().c_str());
    TORCH_CHECK(value.empty() || value == field.value(), "the model's ", kGenerationFile, " sets ",
                field.key(), " to ", io::brief(value),
                ", which is not supported; remove it to sample without it");
  }
}

LanguageModel described_by_hugging_face(const std::filesystem::path& folder) {
  const io::Json config = read_description(folder / kConfigFile);
  LanguageModel model{{.model = options_of_config(config, (folder / kConfigFile).string())}};
  model.base_files = base_files_in(folder);
  model.tokenizer = hugging_face_tokenizer(folder, base_json(model, kTokenizerConfigFile),
                                           config["model_type"] == "gpt2");
  const io::Json generation = base_json(model, kGenerationFile);
  const auto token = [&](const char* key) {
    return io::field(io::field(generation, key).is_null() ? config : generation, key);
  };
  read_special_tokens(model, token("bos_token_id"), token("eos_token_id"));
  return model;
}

}  // namespace headwise::formats
