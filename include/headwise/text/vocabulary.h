#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace headwise {

/// A tokenizer whose tokens are Unicode code points.
class Vocabulary {
 public:
  Vocabulary() = default;
  /// Token `i` is the `i`-th code point of `characters`. Throws if that is not valid UTF-8, or
  /// holds a character twice.
  explicit Vocabulary(std::string_view characters);

  std::int64_t size() const { return std::ssize(characters_); }
  /// All characters in UTF-8, in the order of their tokens.
  std::string characters() const;
  bool contains(char32_t character) const { return tokens_.contains(character); }

  /// Throws if `text` is not valid UTF-8, or names the characters that have no token.
  std::vector<std::int64_t> encode(std::string_view text) const;
  /// One character in UTF-8. Throws if there is no such token.
  std::string decode(std::int64_t token) const;

 private:
  std::u32string characters_;
  std::unordered_map<char32_t, std::int64_t> tokens_;
};

}  // namespace headwise
