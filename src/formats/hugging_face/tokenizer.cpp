#include "formats/hugging_face/folder.h"
#include "text/bpe.h"
#include "text/encoding.h"
#include "text/unicode.h"

namespace headwise::formats {
namespace {

/// Without the fields that are null, false or empty, which `transformers` writes out.
io::Json without_defaults(io::Json json) {
  if (json.is_object()) {
    std::erase_if(json.get_ref<io::Json::object_t&>(), [](const auto& field) {
      return field.second.empty() || field.second == io::Json(false);
    });
  }
  return json;
}

/// The reverse of `characters_as_tokenizer`, or null if the file is any other tokenizer.
std::shared_ptr<const Tokenizer> exported_characters(io::Json json, const std::string& source) {
  std::map<io::Json, std::string> by_token;
  for (const auto& entry : json.at("model").at("vocab").items()) {
    by_token[entry.value()] = entry.key();
  }
  std::string characters;
  for (const auto& [token, text] : by_token) {
    characters += text;
  }
  if (text::from_utf8(characters, source).size() != by_token.size()) {
    return nullptr;
  }
  if (io::field(io::field(json, "post_processor"), "single").size() == 1) {  // it adds no token
    json.erase("post_processor");
  }
  json.erase("padding");  // these two are for batches
  json.erase("truncation");
  const auto essence = [](io::Json each) {
    each["model"] = without_defaults(each["model"]);
    return without_defaults(each);
  };
  auto tokenizer = std::make_shared<PieceTokenizer>(characters);
  return essence(characters_as_tokenizer(*tokenizer)) == essence(json) ? tokenizer : nullptr;
}

/// The settings can add tokens, and make any token that they name a special one.
void add_named_tokens(io::Json& file, const io::Json& settings) {
  const auto add = [&](io::Json token, const io::Json& id) {
    const auto is_same = [&](const io::Json& other) {
      return other.at("content") == token.at("content");
    };
    const io::Json& added = io::field(file, "added_tokens");
    if (!id.is_null() && std::none_of(added.begin(), added.end(), is_same)) {
      io::Json whole{
          {"id", id},        {"special", true}, {"normalized", false}, {"single_word", false},
          {"lstrip", false}, {"rstrip", false}};
      whole.update(token);
      file["added_tokens"].push_back(whole);
    }
  };
  for (const auto& entry : io::field(settings, "added_tokens_decoder").items()) {
    add(entry.value(), io::Json::parse(entry.key()));
  }
  for (const auto& field : settings.items()) {
    const bool is_list = field.key().ends_with("_special_tokens") && field.value().is_structured();
    for (const io::Json& named : is_list ? field.value() : io::Json::array({field.value()})) {
      const io::Json& content = named.is_object() ? io::field(named, "content") : named;
      if ((is_list || field.key().ends_with("_token")) && content.is_string()) {
        add({{"content", content}},
            io::field(file.at("model").at("vocab"), content.get<std::string>().c_str()));
      }
    }
  }
}

/// Only GPT-2's and Qwen's own classes read this; the generic one takes the file as it is.
void set_prefix_space(io::Json& file, const io::Json& settings, bool of_gpt2) {
  const io::Json& wanted = io::field(settings, "add_prefix_space");
  const io::Json& name = io::field(settings, "tokenizer_class");
  if (wanted.is_boolean() && (name.is_string() ? name.get<std::string>().starts_with("GPT2") ||
                                                     name.get<std::string>().starts_with("Qwen2")
                                               : of_gpt2)) {
    io::Json& stage = file["pre_tokenizer"];
    (stage.contains("pretokenizers") && !stage["pretokenizers"].empty()
         ? stage["pretokenizers"].back()
         : stage)["add_prefix_space"] = wanted;
  }
}

}  // namespace

std::shared_ptr<const Tokenizer> hugging_face_tokenizer(const std::filesystem::path& folder,
                                                        const io::Json& settings, bool of_gpt2) {
  TORCH_CHECK(io::field(settings, "split_special_tokens") != true,
              (folder / kTokenizerConfigFile).string(),
              " sets split_special_tokens, which is not supported");
  const std::string source = folder / kTokenizerFile;
  const std::string written = text::read_text_file(source, text::kLargestTokenizer);
  const io::Json original = io::parse_json(written, source);
  return io::reading(source, [&]() -> std::shared_ptr<const Tokenizer> {
    if (io::field(original, "decoder") == io::Json{{"type", "Fuse"}}) {
      if (auto characters = exported_characters(original, source)) {
        return characters;
      }
    }
    io::Json file = original;
    add_named_tokens(file, settings);
    set_prefix_space(file, settings, of_gpt2);
    return std::make_shared<text::BpeTokenizer>(file == original ? written : file.dump(), source);
  });
}

io::Json characters_as_tokenizer(const PieceTokenizer& characters) {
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

}  // namespace headwise::formats
