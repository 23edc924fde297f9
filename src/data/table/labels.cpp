#include <charconv>

#include "data/table/rows.h"
#include "io/json.h"
#include "text/unicode.h"

namespace headwise::data {
namespace {

std::string plain_form(std::string_view label) {
  std::string plain = text::folded(label);
  if (const std::size_t last = plain.find_last_not_of('.'); last != std::string::npos) {
    plain.erase(last + 1);
  }
  double number = 0;
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  return error == std::errc() && *end == '\0' ? c10::str(std::hexfloat, number) : plain;
}

}  // namespace

Table with_labels_settled(Table table, AlikeLabels alike, const std::vector<std::string>& known) {
  if (alike == AlikeLabels::Kept) {
    return table;
  }
  std::map<std::string, Row> first_like;
  std::map<std::string_view, std::string_view> spellings;
  for (const std::string& label : known) {
    first_like.emplace(plain_form(label), Row{.answer = label});
    spellings[label] = label;
  }
  Table settled(table.origin);
  for (const Row row : table.rows()) {
    const auto [spelling, is_new] = spellings.try_emplace(row.answer);
    if (is_new) {
      const Row& first = first_like.emplace(plain_form(row.answer), row).first->second;
      TORCH_CHECK(alike == AlikeLabels::Merged || first.answer == row.answer,
                  table.place_of(row.line), ": the label ", io::brief(row.answer), " could be ",
                  io::brief(first.answer), " of ",
                  first.line > 0 ? c10::str(table.origin.unit, " ", first.line) : "the model",
                  " or another; say which with --alike-labels merge or --alike-labels keep");
      spelling->second = first.answer;
    }
    settled.add({row.input, spelling->second, row.line});
  }
  return settled;
}

}  // namespace headwise::data
