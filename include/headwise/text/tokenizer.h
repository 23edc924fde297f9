#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace headwise {

/// Each character, word or label that a model has no token for, and how often it occurs.
using Unseen = std::map<std::string, std::int64_t>;

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// One more than the highest token.
  virtual std::int64_t size() const = 0;
  /// Throws c10::Error if `text` is not valid UTF-8, or has characters that no token covers.
  virtual std::vector<std::int64_t> encode(std::string_view text) const = 0;
  /// A token's bytes, which may be part of a character; nothing if there is no such token.
  virtual std::string decode(std::int64_t token) const = 0;
};

/// Each token is one Unicode code point. Where it lacks a word's characters, it encodes the word
/// composed or decomposed; and if it lacks CR, any line end as LF.
class CharacterTokenizer : public Tokenizer {
 public:
  /// Token `i` is the `i`-th code point of `characters`. Throws c10::Error if that is not valid
  /// UTF-8, or holds a character twice.
  explicit CharacterTokenizer(std::string_view characters);

  std::int64_t size() const override { return std::ssize(characters_); }
  std::vector<std::int64_t> encode(std::string_view text) const override;
  /// Leaves out the characters that it lacks, and counts them in `unseen`.
  std::vector<std::int64_t> encode(std::string_view text, Unseen& unseen) const;
  std::string decode(std::int64_t token) const override;

  /// All characters in UTF-8, in the order of their tokens.
  std::string characters() const;

 private:
  std::u32string characters_;
  std::unordered_map<char32_t, std::int64_t> tokens_;
};

/// The byte-level BPE of a Hugging Face `tokenizer.json`. Throws c10::Error if the file is
/// damaged, or names the feature in it that is not supported.
std::shared_ptr<const Tokenizer> load_tokenizer(const std::filesystem::path& path);

/// Turns tokens' bytes into valid UTF-8 as they come, with U+FFFD for bytes that are not.
class Utf8Stream {
 public:
  /// The characters that `bytes` complete.
  std::string add(std::string_view bytes);
  /// U+FFFD if the bytes ended inside a character.
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace headwise
