#include "headwise/text/corpus.h"

#include <ATen/ops/tensor.h>
#include <fcntl.h>

#include <algorithm>

#include "io/files.h"
#include "text/decoder.h"
#include "text/token_buffer.h"
#include "text/unicode.h"

namespace headwise {
namespace {

namespace fs = std::filesystem;

/// Numbers the characters as they first appear, and sorts them at the end.
class CorpusBuilder {
 public:
  explicit CorpusBuilder(const std::string& encoding) : encoding_(encoding) {}

  /// Returns whether the file held any text.
  bool add_file(io::File file) {
    std::string bytes(text::kPieceBytes, '\0');
    const auto next_piece = [&] { return std::string_view(bytes.data(), file.read(bytes)); };
    bool has_text = false;
    text::decode(next_piece, file.path(), encoding_, text::BadBytes::Refused,
                 [&](std::u32string_view characters) {
                   if (!characters.empty()) {
                     add(std::exchange(has_text, true) || last_ == '\n' ? U"" : U"\n");
                     add(characters);
                     last_ = characters.back();
                   }
                 });
    return has_text;
  }

  Corpus finish() && {
    std::u32string sorted = seen_;
    std::ranges::sort(sorted);
    std::vector<std::int32_t> renumbered(sorted.size());
    for (std::int32_t token = 0; token < std::ssize(sorted); ++token) {
      renumbered[token_of_[sorted[token]]] = token;
    }
    at::Tensor tokens = std::move(tokens_).finish(renumbered);
    std::string fingerprint = c10::str(tokens.numel(), " characters with hash ", std::hex, hash_);
    return {std::move(tokens), std::make_shared<CharacterTokenizer>(text::to_utf8(sorted)),
            std::move(fingerprint)};
  }

 private:
  void add(std::u32string_view characters) {
    piece_.resize(characters.size());
    std::int32_t* next = piece_.data();
    std::uint64_t hash = hash_;
    for (const char32_t character : characters) {
      std::int32_t& token = token_of_[character];
      if (token < 0) {
        token = static_cast<std::int32_t>(seen_.size());
        seen_ += character;
      }
      *next++ = token;
      hash = (hash ^ character) * 0x100000001b3;  // FNV-1a
    }
    hash_ = hash;
    tokens_.append(piece_, std::ssize(seen_));
  }

  const std::string& encoding_;
  std::vector<std::int32_t> token_of_ = std::vector<std::int32_t>(0x110000, -1);
  std::u32string seen_;
  std::vector<std::int32_t> piece_;
  text::TokenBuffer tokens_;
  std::uint64_t hash_ = 0xcbf29ce484222325;
  char32_t last_ = '\n';
};

}  // namespace

Corpus read_corpus(const std::vector<fs::path>& sources, const std::string& encoding,
                   const PathFilter& is_left_out) {
  TORCH_CHECK(!sources.empty(), "no text was given");
  CorpusBuilder builder(encoding);
  for (const fs::path& source : sources) {
    if (source == "-") {
      TORCH_CHECK(builder.add_file(io::File::standard_input()), "standard input is empty");
    } else if (fs::is_directory(source)) {
      bool has_text = false;
      for (const fs::path& file : io::files_below(source, is_left_out)) {
        has_text = builder.add_file({file, O_RDONLY}) || has_text;
      }
      TORCH_CHECK(has_text, "the folder ", source.string(), " is empty: it holds no text");
    } else {
      TORCH_CHECK(builder.add_file({source, O_RDONLY}), source.string(), " is empty");
    }
  }
  return std::move(builder).finish();
}

Corpus retokenize(const Corpus& corpus, std::shared_ptr<const Tokenizer> tokenizer) {
  std::vector<std::string> spellings(corpus.tokenizer->size());
  for (std::int64_t token = 0; token < std::ssize(spellings); ++token) {
    spellings[token] = corpus.tokenizer->decode(token);
  }
  std::string text;
  for (const at::Tensor& piece : corpus.tokens.split(text::kPieceBytes)) {
    const at::Tensor wide = piece.to(at::kCPU, at::kLong);
    for (const std::int64_t token : std::span(wide.const_data_ptr<std::int64_t>(), wide.numel())) {
      text += spellings.at(token);
    }
  }
  at::Tensor tokens = at::tensor(tokenizer->encode(text), at::kInt);
  return {std::move(tokens), std::move(tokenizer), corpus.fingerprint};
}

}  // namespace headwise
