// Reads Hugging Face's tokenizer.json, and refuses by name whatever would tokenize differently.
#include <c10/util/Exception.h>

#include "io/json.h"
#include "text/bpe.h"
#include "text/unicode.h"

namespace headwise::text {
namespace {

using io::Json;

constexpr std::int64_t kMostTokens = 1 << 22;
constexpr std::size_t kMostSteps = 32;
/// GPT-2's rule for words, which the ByteLevel step implies.
constexpr const char* kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// The file spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
std::optional<std::string> spelled_bytes(const std::string& spelling) {
  static const std::unordered_map<char32_t, char> kByteOf = [] {
    std::unordered_map<char32_t, char> byte_of;
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < 0x100; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      byte_of[printable ? byte : spare++] = static_cast<char>(byte);
    }
    return byte_of;
  }();
  std::string bytes;
  for (const char32_t character : from_utf8(spelling, "a token")) {
    const auto byte = kByteOf.find(character);
    if (byte == kByteOf.end()) {
      return std::nullopt;
    }
    bytes += byte->second;
  }
  return bytes;
}

class TokenizerFile {
 public:
  explicit TokenizerFile(const std::string& source) : source_(source) {}

  BpeTables read(const Json& file) {
    check_model(file.at("model"));
    for (const Json* step : steps_of(io::field(file, "normalizer"), "normalizers")) {
      require(step->at("type") == "NFC", "the normalizer " + io::brief(step->at("type")));
      tables_.composes = true;
    }
    read_pre_tokenizer(io::field(file, "pre_tokenizer"));
    read_vocabulary(file.at("model"));
    for (const Json& token : io::field(file, "added_tokens")) {
      read_added_token(token);
    }
    for (const Json* step : steps_of(io::field(file, "post_processor"), "processors")) {
      read_post_processor(*step);
    }
    for (const Json* step : steps_of(io::field(file, "decoder"), "decoders")) {
      require(step->at("type") == "ByteLevel", "the decoder " + io::brief(step->at("type")));
    }
    return std::move(tables_);
  }

 private:
  void require(bool supported, const std::string& feature) const {
    TORCH_CHECK(supported, source_, " uses ", feature,
                ", which is not supported; headwise reads byte-level BPE");
  }

  static bool is_set(const Json& value) {
    return !value.is_null() && value != false && value != Json("") && value != 0;
  }

  /// No step, one step, or those of a Sequence.
  std::vector<const Json*> steps_of(const Json& stage, const char* list) const {
    if (stage.is_null()) {
      return {};
    }
    if (stage.at("type") != "Sequence") {
      return {&stage};
    }
    std::vector<const Json*> steps;
    for (const Json& step : stage.at(list)) {
      steps.push_back(&step);
    }
    require(steps.size() <= kMostSteps, c10::str("more than ", kMostSteps, " ", list));
    return steps;
  }

  void check_model(const Json& model) const {
    const Json& type = io::field(model, "type");
    require(type == "BPE" || (type.is_null() && model.contains("merges")),
            "the model " + io::brief(type));
    for (const char* feature :
         {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      require(!is_set(io::field(model, feature)), feature);
    }
  }

  void read_pre_tokenizer(const Json& stage) {
    bool byte_level = false;
    for (const Json* each : steps_of(stage, "pretokenizers")) {
      const Json& step = *each;
      const std::string feature = "the pre-tokenizer " + io::brief(step.at("type"));
      require(!byte_level, feature + " after ByteLevel");
      BpeTables::Cut& cut = tables_.cuts.emplace_back();
      if (step["type"] == "ByteLevel") {
        byte_level = true;
        cut.add_leading_space = step.value("add_prefix_space", true);
        if (step.value("use_regex", true)) {
          cut.pattern.emplace(kByteLevelWords);
        }
      } else if (step["type"] == "Digits") {
        cut.pattern.emplace(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
      } else {
        require(step["type"] == "Split", feature);
        require(step.at("behavior") == "Isolated" && step.at("pattern").contains("Regex"),
                feature + " with other than a Regex and the behavior Isolated");
        cut.pattern.emplace(step["pattern"]["Regex"].get<std::string>());
      }
    }
    require(byte_level, "no ByteLevel pre-tokenizer");
  }

  std::int64_t token_number(const Json& id) const {
    TORCH_CHECK(id.is_number_unsigned() && id.get<std::uint64_t>() < kMostTokens, source_,
                " has the token id ", io::brief(id), ", but ids must be from 0 to ",
                kMostTokens - 1);
    return id.get<std::int64_t>();
  }

  std::int64_t define(const Json& id, const std::string& bytes) {
    const std::int64_t token = token_number(id);
    tables_.bytes_of.resize(std::max<std::size_t>(tables_.bytes_of.size(), token + 1));
    tables_.bytes_of[token] = bytes;
    return token;
  }

  void read_vocabulary(const Json& model) {
    const Json& vocabulary = model.at("vocab");
    for (const auto& entry : vocabulary.items()) {
      const std::optional<std::string> bytes = spelled_bytes(entry.key());
      const std::int64_t token = define(entry.value(), bytes.value_or(entry.key()));
      if (bytes) {
        tables_.token_of[*bytes] = token;
      }
    }
    std::int64_t rank = 0;
    for (const Json& merge : model.at("merges")) {  // "a b", or ["a", "b"]
      const std::string both = merge.is_string()
                                   ? merge.get<std::string>()
                                   : c10::Join(" ", merge.get<std::vector<std::string>>());
      const std::size_t space = both.find(' ');
      TORCH_CHECK(space != std::string::npos, source_, " has the merge ", io::brief(merge),
                  ", which is not a pair");
      const std::string left = both.substr(0, space);
      const std::string right = both.substr(space + 1);
      tables_.merges[{token_number(vocabulary.at(left)), token_number(vocabulary.at(right))}] = {
          rank++, token_number(vocabulary.at(left + right))};
    }
    tables_.whole_words_first = is_set(io::field(model, "ignore_merges"));
  }

  void read_added_token(const Json& token) {
    const auto content = token.at("content").get<std::string>();
    require(!content.empty(), "an empty added token");
    for (const char* feature : {"single_word", "lstrip", "rstrip"}) {
      require(!is_set(io::field(token, feature)),
              c10::str(feature, " on the token ", io::brief(content)));
    }
    tables_.added[content] = define(token.at("id"), content);
  }

  void read_post_processor(const Json& step) {
    if (step.at("type") == "ByteLevel") {
      return;  // it changes only offsets
    }
    require(step["type"] == "TemplateProcessing", "the post-processor " + io::brief(step["type"]));
    std::vector<std::int64_t>* side = &tables_.prefix;
    for (const Json& part : step.at("single")) {
      if (part.contains("Sequence")) {
        side = &tables_.suffix;
        continue;
      }
      const auto name = part.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        side->push_back(token_number(id));
        TORCH_CHECK(side->back() < std::ssize(tables_.bytes_of), source_, " has no token ",
                    side->back());
      }
    }
  }

  const std::string& source_;
  BpeTables tables_;
};

}  // namespace

BpeTables read_bpe_tables(std::string_view json, const std::string& source) {
  const Json file = io::parse_json(json, source);
  return io::reading(source, [&] { return TokenizerFile(source).read(file); });
}

}  // namespace headwise::text
