#include "text/bpe.h"

#include <c10/util/Exception.h>

#include <queue>

#include "io/json.h"
#include "text/encoding.h"
#include "text/unicode.h"

namespace headwise {
namespace text {
namespace {

/// Applies the lowest-ranked merge, leftmost first, until none is left.
void merge_all(const BpeTables& tables, std::vector<std::int64_t>& tokens) {
  constexpr std::int64_t kGone = -1;
  const std::int64_t size = std::ssize(tokens);
  std::vector<std::int64_t> next(size);
  std::vector<std::int64_t> previous(size);
  const auto merge_at = [&](std::int64_t i) {
    return i >= 0 && next[i] < size ? tables.merges.find({tokens[i], tokens[next[i]]})
                                    : tables.merges.end();
  };
  using Candidate = std::pair<std::int64_t, std::int64_t>;  // rank and place
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](std::int64_t i) {
    if (const auto merge = merge_at(i); merge != tables.merges.end()) {
      queue.emplace(merge->second.rank, i);
    }
  };
  for (std::int64_t i = 0; i < size; ++i) {
    previous[i] = i - 1;
    next[i] = i + 1;
    offer(i);
  }
  while (!queue.empty()) {
    const auto [rank, i] = queue.top();
    queue.pop();
    const auto merge = merge_at(i);
    if (merge == tables.merges.end() || merge->second.rank != rank) {
      continue;  // a neighbour has changed since it was offered
    }
    tokens[i] = merge->second.result;
    tokens[next[i]] = kGone;
    next[i] = next[next[i]];
    if (next[i] < size) {
      previous[next[i]] = i;
    }
    offer(previous[i]);
    offer(i);
  }
  std::erase(tokens, kGone);
}

/// The longest added token that `text` starts with.
const std::pair<const std::string, std::int64_t>* added_at(const BpeTables& tables,
                                                           std::string_view text) {
  const std::pair<const std::string, std::int64_t>* longest = nullptr;
  for (auto entry = tables.added.lower_bound(std::string(1, text[0]));
       entry != tables.added.end() && entry->first[0] == text[0]; ++entry) {
    longest = text.starts_with(entry->first) ? &*entry : longest;
  }
  return longest;
}

}  // namespace

BpeTokenizer::BpeTokenizer(std::string json, const std::string& source)
    : json_(std::move(json)), tables_(read_bpe_tables(json_, source)) {}

std::vector<std::int64_t> BpeTokenizer::encode(std::string_view text, Unseen* /*unseen*/) const {
  from_utf8(text, "the text");  // throws if it is not
  std::vector<std::int64_t> tokens;
  encode_words(text, [&](std::span<const std::int64_t> more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  });
  return tokens;
}

void BpeTokenizer::encode_words(std::string_view text, const OnTokens& on_tokens) const {
  on_tokens(tables_.prefix);
  const auto encode_between = [&](std::string_view part) {
    tables_.composes ? encode_words(composed(part), 0, on_tokens)
                     : encode_words(part, 0, on_tokens);
  };
  std::size_t done = 0;
  for (std::size_t i = 0; i < text.size(); i = std::max(i + 1, done)) {
    if (const auto* added = added_at(tables_, text.substr(i))) {
      encode_between(text.substr(done, i - done));
      on_tokens({&added->second, 1});
      done = i + added->first.size();
    }
  }
  encode_between(text.substr(done));
  on_tokens(tables_.suffix);
}

void BpeTokenizer::encode_words(std::string_view text, std::size_t cut,
                                const OnTokens& on_tokens) const {
  if (text.empty()) {
    return;
  }
  if (cut == tables_.cuts.size()) {
    return on_tokens(encode_word(text));
  }
  const BpeTables::Cut& step = tables_.cuts[cut];
  std::string spaced;
  if (step.add_leading_space && text[0] != ' ') {
    spaced = ' ' + std::string(text);
    text = spaced;
  }
  const auto cut_further = [&](std::string_view piece) { encode_words(piece, cut + 1, on_tokens); };
  step.pattern ? step.pattern->split(text, cut_further) : cut_further(text);
}

std::vector<std::int64_t> BpeTokenizer::encode_word(std::string_view word) const {
  if (tables_.whole_words_first) {
    if (const auto whole = tables_.token_of.find(std::string(word));
        whole != tables_.token_of.end()) {
      return {whole->second};
    }
  }
  std::vector<std::int64_t> parts;
  for (const char byte : word) {
    const auto token = tables_.token_of.find(std::string(1, byte));
    TORCH_CHECK(token != tables_.token_of.end(), "the model has no token for the byte ",
                static_cast<int>(static_cast<unsigned char>(byte)), " in ", io::brief(word));
    parts.push_back(token->second);
  }
  merge_all(tables_, parts);
  return parts;
}

std::string BpeTokenizer::decode(std::int64_t token) const {
  return token >= 0 && token < size() ? tables_.bytes_of[token] : "";
}

}  // namespace text

std::shared_ptr<const Tokenizer> load_tokenizer(const std::filesystem::path& path) {
  return std::make_shared<text::BpeTokenizer>(text::read_text_file(path, text::kLargestTokenizer),
                                              path.string());
}

}  // namespace headwise
