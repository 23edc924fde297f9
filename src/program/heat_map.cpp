#include "program/heat_map.h"

#include <ATen/ops/max_pool2d.h>

#include <array>
#include <iostream>

#include "program/table.h"
#include "program/terminal.h"
#include "text/unicode.h"

namespace headwise::program {
namespace {

constexpr std::size_t kLabelCharacters = 10;

/// A token as it can be shown, with its blanks visible.
std::u32string label_of(const std::string& token) {
  std::u32string label = text::from_utf8(printable(token.empty() ? "…" : token), "a token");
  std::ranges::replace(label, U' ', U'·');
  return label.substr(0, kLabelCharacters);
}

const char* shade_of(float weight) {
  constexpr std::array kShades{"  ", "░░", "▒▒", "▓▓", "██"};
  constexpr std::array kThresholds{0.05F, 0.2F, 0.4F, 0.7F};
  return kShades[std::ranges::upper_bound(kThresholds, weight) - kThresholds.begin()];
}

}  // namespace

void print_heat_map(const at::Tensor& weights, const std::vector<std::string>& queries,
                    const std::vector<std::string>& keys) {
  const std::int64_t room =
      std::max<std::int64_t>((terminal_columns() - kLabelCharacters - 4) / 2, 8);
  const std::int64_t step = (weights.size(1) + room - 1) / room;
  const at::Tensor cells =
      at::max_pool2d(weights.unsqueeze(0), step, step, 0, 1, /*ceil_mode=*/true)[0];
  const auto values = cells.accessor<float, 2>();

  std::cout << ' ';
  for (std::int64_t column = 0; column < values.size(1); ++column) {
    const std::u32string label = label_of(keys[column * step]);
    const char32_t initial = label[label.size() > 1 && label[0] == U'·' ? 1 : 0];
    const std::string shown = text::to_utf8({&initial, 1});
    std::cout << shown << std::string(2 - display_width(shown), ' ');
  }
  std::cout << '\n';
  for (std::int64_t row = 0; row < values.size(0); ++row) {
    std::cout << "│";
    for (std::int64_t column = 0; column < values.size(1); ++column) {
      std::cout << shade_of(values[row][column]);
    }
    std::cout << "│ " << text::to_utf8(label_of(queries[row * step])) << '\n';
  }
  std::cout << "Rows attend to columns: ░ from 0.05, ▒ 0.2, ▓ 0.4, █ 0.7"
            << (step > 1 ? c10::str("; a cell is the largest of ", step, " x ", step) : "")
            << ".\n";
}

}  // namespace headwise::program
