// Byte-level byte-pair encoding.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "headwise/text/tokenizer.h"
#include "text/pattern.h"

namespace headwise::text {

constexpr std::uint64_t kLargestTokenizer = 256 << 20;

struct BpeTables {
  using Token = std::int64_t;
  struct Merge {
    std::int64_t rank;  // lower merges first
    Token result;
  };
  /// One step of cutting text into words, which merges never cross.
  struct Cut {
    bool add_leading_space = false;
    std::optional<Pattern> pattern;
  };

  std::vector<std::string> bytes_of;  // by token
  std::unordered_map<std::string, Token> token_of;
  std::map<std::pair<Token, Token>, Merge> merges;
  /// Texts that become one token wherever they occur, such as "<|endoftext|>".
  std::map<std::string, Token> added;
  bool composes = false;  // whether the text between those is put into Unicode's NFC
  std::vector<Cut> cuts;
  bool whole_words_first = false;
  /// Tokens put before and after every text.
  std::vector<Token> prefix;
  std::vector<Token> suffix;
};

class BpeTokenizer : public Tokenizer {
 public:
  using OnTokens = std::function<void(std::span<const std::int64_t>)>;

  /// From the content of a `tokenizer.json`; `source` names it in errors.
  BpeTokenizer(std::string json, const std::string& source);

  std::int64_t size() const override { return std::ssize(tables_.bytes_of); }
  std::vector<std::int64_t> encode(std::string_view text, Unseen* unseen = nullptr) const override;
  /// The same a word at a time, for a text that is known to be valid.
  void encode_words(std::string_view text, const OnTokens& on_tokens) const;
  std::string decode(std::int64_t token) const override;

  bool is_added(std::int64_t token) const {
    return std::ranges::any_of(tables_.added,
                               [&](const auto& entry) { return entry.second == token; });
  }
  const std::string& json() const { return json_; }

 private:
  void encode_words(std::string_view text, std::size_t cut, const OnTokens& on_tokens) const;
  std::vector<std::int64_t> encode_word(std::string_view word) const;

  std::string json_;
  BpeTables tables_;
};

BpeTables read_bpe_tables(std::string_view json, const std::string& source);

}  // namespace headwise::text
