// A corpus in other tokens. They are never all held in a wide type.
#include "data/token_buffer.h"
#include "headwise/data/corpus.h"
#include "text/bpe.h"
#include "text/encoding.h"
#include "text/pieces.h"

namespace headwise {
namespace {

/// Calls `on_text` with the text of each of the `files`, in pieces, and says which piece is its
/// last.
void spell_out(const Corpus& corpus, const std::vector<Corpus::File>& files,
               const std::function<void(const std::string&, bool is_last)>& on_text) {
  std::vector<std::string> spellings(corpus.tokenizer->size());
  for (std::int64_t token = 0; token < std::ssize(spellings); ++token) {
    spellings[token] = corpus.tokenizer->decode(token);
  }
  std::int64_t done = 0;
  for (const Corpus::File& file : files) {
    for (const at::Tensor& piece :
         corpus.tokens.slice(0, done, file.end).split(text::kPieceBytes)) {
      const at::Tensor wide = piece.to(at::kCPU, at::kLong).contiguous();
      std::string text;
      for (const auto token : std::span(wide.const_data_ptr<std::int64_t>(), wide.numel())) {
        text += spellings.at(token);
      }
      done += piece.numel();
      on_text(text, done == file.end);
    }
  }
}

/// Characters are encoded a few words at a time, since no word depends on another.
at::Tensor in_characters(const Corpus& corpus, const Tokenizer& characters,
                         std::vector<Corpus::File>& files, Unseen* unseen) {
  data::TokenBuffer tokens;
  std::string waiting;
  auto file = files.begin();
  spell_out(corpus, std::vector(files), [&](const std::string& text, bool is_last) {
    waiting += text;
    const std::size_t blank = is_last ? std::string::npos : waiting.find_last_of(" \n");
    const std::string words = waiting.substr(0, blank == std::string::npos ? blank : blank + 1);
    waiting.erase(0, words.size());
    tokens.append(characters.encode(words, unseen), characters.size());
    if (is_last) {
      file++->end = tokens.size();
    }
  });
  return std::move(tokens).finish();
}

/// Any other tokenizer must see the whole text. A file ends where the tokens' bytes reach its end.
at::Tensor in_subwords(const Corpus& corpus, const Tokenizer& tokenizer,
                       std::vector<Corpus::File>& files) {
  std::string whole;
  whole.reserve(corpus.tokens.numel());
  std::vector<std::size_t> ends;
  spell_out(corpus, files, [&](const std::string& text, bool is_last) {
    whole += text;
    if (is_last) {
      ends.push_back(whole.size());
    }
  });
  data::TokenBuffer tokens;
  std::size_t bytes = 0;
  std::size_t file = 0;
  const auto add = [&](std::span<const std::int64_t> more) {
    for (const std::int64_t& token : more) {
      tokens.append({&token, 1}, tokenizer.size());
      bytes += tokenizer.decode(token).size();
      for (; file < ends.size() && bytes >= ends[file]; ++file) {
        files[file].end = tokens.size();
      }
    }
  };
  const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(&tokenizer);
  bpe ? bpe->encode_words(whole, add) : add(tokenizer.encode(whole));
  for (file = std::min(file, files.size() - 1); file < files.size(); ++file) {
    files[file].end = tokens.size();
  }
  return std::move(tokens).finish();
}

}  // namespace

Corpus retokenize(const Corpus& corpus, std::shared_ptr<const Tokenizer> tokenizer,
                  Unseen* unseen) {
  std::vector<Corpus::File> files = corpus.whole_files();
  const at::Tensor tokens = text::as_pieces(*tokenizer)
                                ? in_characters(corpus, *tokenizer, files, unseen)
                                : in_subwords(corpus, *tokenizer, files);
  return {tokens, std::move(tokenizer), corpus.fingerprint, files};
}

}  // namespace headwise
