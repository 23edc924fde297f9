// The tokens of one column of a table.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "headwise/text/tokenizer.h"

namespace headwise::tasks {

/// How a cell is cut into tokens.
enum class Cut : std::uint8_t {
  Characters,
  Words,                // at blanks, so that they can be joined again
  WordsAndPunctuation,  // with each ASCII punctuation mark as a word of its own
  Whole,                // a label
};

/// Parts of `text`, which is valid UTF-8.
std::vector<std::string_view> pieces_of(std::string_view text, Cut cut);

class Vocabulary {
 public:
  /// Starts an input and an answer, ends an answer, and pads both. Labels have no such token.
  static constexpr std::int64_t kBoundary = 0;

  /// Throws if a piece is given twice.
  Vocabulary(Cut cut, std::vector<std::string> pieces);

  Cut cut() const { return cut_; }
  const std::vector<std::string>& pieces() const { return pieces_; }
  std::int64_t size() const { return std::ssize(pieces_) + first_token(); }

  std::vector<std::int64_t> encode(std::string_view text, Unseen& unseen) const;
  /// Empty for the boundary.
  std::string piece(std::int64_t token) const;
  std::string decode(std::span<const std::int64_t> tokens) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::int64_t first_token() const { return cut_ == Cut::Whole ? 0 : kBoundary + 1; }

  Cut cut_;
  std::vector<std::string> pieces_;
  std::unordered_map<std::string, std::int64_t, Hash, std::equal_to<>> tokens_;
};

}  // namespace headwise::tasks
