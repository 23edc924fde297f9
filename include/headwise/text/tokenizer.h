#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace headwise {

/// Each character, word or label that a model has no token for, and how often it occurs.
using Unseen = std::map<std::string, std::int64_t>;

/// Text to tokens, and back.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// One more than the highest token.
  virtual std::int64_t size() const = 0;
  /// Throws c10::Error if `text` is not valid UTF-8, or has pieces that no token covers. But given
  /// `unseen`, it counts those there and leaves them out.
  virtual std::vector<std::int64_t> encode(std::string_view text,
                                           Unseen* unseen = nullptr) const = 0;
  /// A token's bytes, which may be part of a character; nothing if there is no such token.
  virtual std::string decode(std::int64_t token) const = 0;
  /// What stands between two tokens in a text.
  virtual std::string_view separator() const { return ""; }

  /// The tokens' bytes, joined.
  std::string spelled(std::span<const std::int64_t> tokens) const;
};

/// How a text is cut into pieces.
enum class Cut : std::uint8_t {
  Characters,
  Words,                ///< At blanks, so that they can be joined again.
  WordsAndPunctuation,  ///< With each ASCII punctuation mark as a word of its own.
  Whole,                ///< A label.
};

/// A token for each of a list of characters, words or labels. Where it lacks a word, it encodes the
/// word composed or decomposed; and if it lacks CR, any line end as LF.
class PieceTokenizer : public Tokenizer {
 public:
  /// Token `i` is `pieces[i]`. An empty piece is a boundary, which no text gives. Throws c10::Error
  /// if a piece is given twice.
  PieceTokenizer(Cut cut, std::vector<std::string> pieces);
  /// Token `i` is the `i`-th code point of `characters`.
  explicit PieceTokenizer(std::string_view characters);

  std::int64_t size() const override { return std::ssize(pieces_); }
  std::vector<std::int64_t> encode(std::string_view text, Unseen* unseen = nullptr) const override;
  std::string decode(std::int64_t token) const override;
  std::string_view separator() const override { return cut_ == Cut::Characters ? "" : " "; }

  Cut cut() const { return cut_; }
  const std::vector<std::string>& pieces() const { return pieces_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Cut cut_;
  std::vector<std::string> pieces_;
  std::unordered_map<std::string, std::int64_t, Hash, std::equal_to<>> tokens_;
};

/// `base`, and after its tokens one for each piece of `other` that it lacks. BPE lacks none.
std::shared_ptr<const Tokenizer> extended(const std::shared_ptr<const Tokenizer>& base,
                                          const Tokenizer& other);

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
