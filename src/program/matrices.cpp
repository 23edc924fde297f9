#include "program/matrices.h"

#include <ATen/ops/max_pool2d.h>

#include <array>
#include <iostream>

#include "program/printing.h"
#include "text/unicode.h"

namespace headwise::program {
namespace {

constexpr std::size_t kLabelCharacters = 10;

const char* shade_of(float weight) {
  constexpr std::array kShades{"  ", "░░", "▒▒", "▓▓", "██"};
  constexpr std::array kThresholds{0.05F, 0.2F, 0.4F, 0.7F};
  return kShades[std::ranges::upper_bound(kThresholds, weight) - kThresholds.begin()];
}

struct Format {
  std::vector<std::string> row_labels;
  std::vector<std::string> column_labels;
  int decimals;
};

std::vector<std::string> headings_of(std::size_t sides, const Format& format) {
  std::vector<std::string> headings(format.row_labels.empty() ? 0 : 1);
  for (std::size_t side = 0; side < sides; ++side) {
    headings.emplace_back();
    std::ranges::transform(format.column_labels, std::back_inserter(headings), printable);
  }
  return headings;
}

/// The matrices side by side, one set for each index of their leading dimensions.
void print_matrices(const std::vector<at::Tensor>& sides, const std::string& place,
                    const Format& format) {
  const at::Tensor& first = sides.front();
  const bool has_labels = !format.row_labels.empty();
  std::vector<std::vector<std::string>> rows;
  if (first.dim() == 2 && !format.column_labels.empty()) {
    rows.push_back(headings_of(sides.size(), format));
  }
  for (std::int64_t i = 0; i < first.size(0); ++i) {
    if (first.dim() > 2) {
      std::vector<at::Tensor> parts = sides;
      std::ranges::transform(parts, parts.begin(), [&](const at::Tensor& x) { return x[i]; });
      print_matrices(parts, c10::str(place, "[", i, "]"), format);
      continue;
    }
    rows.push_back({i == 0 ? place : ""});
    if (has_labels) {
      rows.back().push_back(printable(format.row_labels.at(i)));
    }
    for (const at::Tensor& side : sides) {
      if (&side != &first) {
        rows.back().emplace_back(side[i].allclose(first[i], 0, 0, /*equal_nan=*/true) ? "  "
                                                                                      : "->");
      }
      for (const at::Tensor& value : side[i].unbind()) {
        rows.back().push_back(fixed(value.item<double>() + 0.0, format.decimals));  // no "-0"
      }
    }
  }
  print_table(std::cout, rows, has_labels ? 2 : 1);
}

}  // namespace

std::u32string label_of(const std::string& token) {
  std::u32string label = text::from_utf8(printable(token.empty() ? "…" : token), "a token");
  std::ranges::replace(label, U' ', U'·');
  return label.substr(0, kLabelCharacters);
}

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

void print_steps(const experiments::AttentionSteps& steps, const experiments::AttentionSteps& after,
                 const Labels& labels, int decimals) {
  for (std::size_t i = 0; i < steps.size(); ++i) {
    std::vector sides{steps[i].values};
    const bool changed =
        !after.empty() && !after[i].values.allclose(sides[0], 0, 0, /*equal_nan=*/true);
    if (changed) {
      sides.push_back(after[i].values);
    }
    const char* note = changed ? "  (before -> after)" : "  (unchanged)";
    std::cout << (i > 0 ? "\n" : "") << steps[i].title << (after.empty() ? "" : note) << '\n';
    const std::string& key = steps[i].key;
    const bool has_key_columns = key == "weights" || key.ends_with("scores");
    print_matrices(sides, "",
                   {key == "k" || key == "v" ? labels.keys : labels.queries,
                    has_key_columns ? labels.keys : std::vector<std::string>(), decimals});
  }
}

io::Json nested_lists(const at::Tensor& values) {
  io::Json list = io::Json::array();
  if (values.dim() == 1) {
    const at::Tensor row = values.to(at::kDouble).contiguous();
    for (const double x : at::ArrayRef(row.const_data_ptr<double>(), row.numel())) {
      const char* infinity = x > 0 ? "Infinity" : "-Infinity";
      list.push_back(std::isfinite(x) ? io::Json(x) : io::Json(std::isnan(x) ? "NaN" : infinity));
    }
    return list;
  }
  for (const at::Tensor& part : values.unbind()) {
    list.push_back(nested_lists(part));
  }
  return list;
}

}  // namespace headwise::program
