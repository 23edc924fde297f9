#include "headwise/data/table.h"

#include <c10/util/Exception.h>

namespace headwise {

void Table::add(const Row& row) {
  constexpr std::size_t kMostBytes = 1 << 20;
  const std::size_t bytes = std::max(row.input.size(), row.answer.size());
  TORCH_CHECK(bytes <= kMostBytes, place_of(row.line), ": a cell has ", bytes,
              " bytes, but the limit is ", kMostBytes);
  const auto of_input = static_cast<std::uint32_t>(cells_.append(row.input).size());
  const auto of_answer = static_cast<std::uint32_t>(cells_.append(row.answer).size());
  rows_.push_back({of_input, of_answer, static_cast<std::uint32_t>(row.line)});
}

Table::Row Table::operator[](std::int64_t index) const {
  const std::string_view cells = cells_;
  const std::size_t start = index > 0 ? rows_[index - 1].of_answer : 0;
  const auto [of_input, of_answer, line] = rows_[index];
  return {cells.substr(start, of_input - start), cells.substr(of_input, of_answer - of_input),
          line};
}

std::string Table::place_of(std::int64_t line) const {
  return c10::str(origin.source, ", ", origin.unit, " ", line);
}

}  // namespace headwise
