#include "tasks/hugging_face/folder.h"

#include <set>

#include "headwise/io/tensors.h"
#include "tasks/hugging_face/import.h"
#include "text/unicode.h"

namespace headwise::tasks {
namespace {

/// The reverse of `characters_as_tokenizer`, or null if the file is any other tokenizer.
std::shared_ptr<const Tokenizer> exported_characters(const std::filesystem::path& file) {
  constexpr std::uint64_t kLargestFile = 4 << 20;
  if (!std::filesystem::is_regular_file(file) || std::filesystem::file_size(file) > kLargestFile) {
    return nullptr;
  }
  const io::Json json = read_description(file);
  if (io::field(json, "decoder") != io::Json{{"type", "Fuse"}}) {
    return nullptr;
  }
  std::map<io::Json, std::string> by_token;
  for (const auto& entry : io::field(io::field(json, "model"), "vocab").items()) {
    by_token[entry.value()] = entry.key();
  }
  std::string characters;
  for (const auto& [token, text] : by_token) {
    characters += text;
  }
  const std::u32string code_points = text::from_utf8(characters, file.string());
  if (code_points.size() != by_token.size()) {
    return nullptr;
  }
  auto tokenizer = std::make_shared<CharacterTokenizer>(characters);
  return characters_as_tokenizer(*tokenizer) == json ? tokenizer : nullptr;
}

StateDict weights_in_shards(const std::filesystem::path& index_file) {
  const std::string source = index_file.string();
  const io::Json index = read_description(index_file);
  std::set<std::string> shards;
  io::reading(source, [&] {
    for (const io::Json& shard : index.at("weight_map")) {
      shards.insert(shard.get<std::string>());
    }
  });
  StateDict all;
  for (const std::string& shard : shards) {
    TORCH_CHECK(shard.find('/') == std::string::npos, source, " names the shard ", io::brief(shard),
                ", which is not in its own folder");
    StateDict tensors = load_tensors(index_file.parent_path() / shard);
    all.merge(tensors);
    TORCH_CHECK(tensors.empty(), source, ": ", io::brief(tensors.begin()->first),
                " is in more than one shard");
  }
  return all;
}

}  // namespace

LanguageModel described_by_hugging_face(const std::filesystem::path& folder) {
  const io::Json config = read_description(folder / kConfigFile);
  LanguageModel model{{.model = hugging_face_options(config, (folder / kConfigFile).string())}};
  model.tokenizer = exported_characters(folder / kTokenizerFile);
  if (!model.tokenizer) {
    model.tokenizer = load_tokenizer(folder / kTokenizerFile);
  }
  const io::Json generation = std::filesystem::exists(folder / kGenerationFile)
                                  ? read_description(folder / kGenerationFile)
                                  : io::Json();
  const auto token = [&](const char* key) {
    return io::field(io::field(generation, key).is_null() ? config : generation, key);
  };
  read_special_tokens(model, token("bos_token_id"), token("eos_token_id"));
  return model;
}

StateDict hugging_face_weights(const std::filesystem::path& folder) {
  for (const std::string name : {"model.safetensors", "pytorch_model.bin"}) {
    if (std::filesystem::exists(folder / name)) {
      return load_tensors(folder / name);
    }
    if (const auto index = folder / (name + ".index.json"); std::filesystem::exists(index)) {
      return weights_in_shards(index);
    }
  }
  TORCH_CHECK(
      false, folder.string(),
      " has no weights: neither model.safetensors nor pytorch_model.bin, whole or in shards");
}

io::Json characters_as_tokenizer(const CharacterTokenizer& characters) {
  io::Json vocabulary = io::Json::object();
  for (std::int64_t token = 0; token < characters.size(); ++token) {
    vocabulary[characters.decode(token)] = token;
  }
  // With no merges, each character is a token. One that is not known would be dropped in silence,
  // were it not for an `unk_token` that is missing from the vocabulary.
  return {{"version", "1.0"},
          {"added_tokens", io::Json::array()},
          {"decoder", {{"type", "Fuse"}}},
          {"model",
           {{"type", "BPE"},
            {"unk_token", "a character that the model has not seen"},
            {"vocab", vocabulary},
            {"merges", io::Json::array()}}}};
}

}  // namespace headwise::tasks
