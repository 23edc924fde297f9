#include <ATen/Parallel.h>
#include <c10/util/hash.h>

#include "data/table/rows.h"
#include "io/json.h"
#include "text/pieces.h"

namespace headwise::data {
namespace {

/// Lines of several words are sentences, which a few thousand rows are too few to learn to spell.
bool are_sentences(const Table& table) {
  constexpr std::int64_t kLeastWords = 4;
  std::int64_t words = 0;
  for (const Row row : table.rows()) {
    words += std::ssize(text::pieces_of(row.input, Cut::Words));
  }
  return words >= kLeastWords * table.size();
}

/// Of what the model sees, so that blanks make no new input.
std::uint64_t hash_of_input(std::string_view input, Cut cut) {
  std::string lines;
  for (const std::string_view piece : text::pieces_of(input, cut)) {
    lines.append(lines.empty() ? "" : "\n").append(piece);
  }
  return std::stoull(c10::sha1(lines).str().substr(0, 16), nullptr, 16);
}

}  // namespace

std::array<Cut, 2> cuts_for(const DataOptions& data, const Table& table) {
  const bool labels = data.task == Task::Labels;
  const bool words = data.input_tokens == Tokens::Auto ? labels && are_sentences(table)
                                                       : data.input_tokens == Tokens::Words;
  const Cut of_pairs = data.answer_tokens == Tokens::Words ? Cut::Words : Cut::Characters;
  return {words ? Cut::WordsAndPunctuation : Cut::Characters, labels ? Cut::Whole : of_pairs};
}

std::string SplitTable::fingerprint() const {
  std::string lines;
  lines.reserve(3 * (training.bytes() + held_out.bytes()));  // growing would hold them twice
  append_json_lines(training, lines);
  append_json_lines(held_out, lines);
  return c10::str(training.size() + held_out.size(), " rows with hash ",
                  c10::sha1(lines).str().substr(0, 16));
}

SplitTable split_by_input(const Table& table, const DataOptions& data) {
  data.check();
  const Cut cut = cuts_for(data, table)[0];
  std::vector<std::uint64_t> hashes(table.size());
  at::parallel_for(0, table.size(), 1 << 12, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      hashes[i] = hash_of_input(table[i].input, cut);
    }
  });
  std::vector<std::uint64_t> distinct = hashes;
  std::ranges::sort(distinct);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  const auto wanted =
      std::max<std::int64_t>(std::llround(data.held_out * static_cast<double>(distinct.size())), 1);
  TORCH_CHECK(wanted < std::ssize(distinct), table.origin.source, " has ", distinct.size(),
              " distinct inputs, which is too few to hold some out and train on the rest");
  SplitTable parts{Table(table.origin), Table(table.origin)};
  for (std::int64_t i = 0; i < table.size(); ++i) {
    (hashes[i] < distinct[wanted] ? parts.held_out : parts.training).add(table[i]);
  }
  return parts;
}

void append_json_lines(const Table& table, std::string& lines) {
  for (const Row row : table.rows()) {
    lines.append(R"({"input":)").append(io::Json(row.input).dump());
    lines.append(R"(,"answer":)").append(io::Json(row.answer).dump()).append("}\n");
  }
}

std::optional<Table> StoredTable::held_out_part_of(const Table& table) const {
  if (table.size() != rows()) {
    return std::nullopt;
  }
  SplitTable parts = split_by_input(table, data);
  return parts.fingerprint() == fingerprint ? std::optional(std::move(parts.held_out))
                                            : std::nullopt;
}

}  // namespace headwise::data
