// LibTorch prints each matrix of a tensor under "(1,.,.) =", each group of its columns under
// "Columns 1 to 10", any common factor as "0.001 *", and at the end "[ CPUFloatType{2,3,12} ]".
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <charconv>
#include <sstream>

#include "arrays/read_array.h"
#include "text/pattern.h"

namespace headwise::arrays {
namespace {

/// Throws unless every word is a number, or the star that makes the first their factor.
at::Tensor scaled_numbers(std::string_view text) {
  std::vector<double> numbers;
  double factor = 1;
  std::istringstream words{std::string(text)};
  for (std::string word; words >> word;) {
    const std::optional<double> number = parse_number(word);
    TORCH_CHECK(number || (word == "*" && numbers.size() == 1), io::brief(word), " is no number");
    number ? numbers.push_back(*number) : void(factor = std::exchange(numbers, {})[0]);
  }
  return at::tensor(numbers).mul(factor);
}

}  // namespace

at::Tensor parse_printed_tensor(std::string_view text, const std::string& source) {
  const std::size_t end = std::min(text.rfind('['), text.size());
  if (!text::Pattern(R"(\[ \w+Type\{[\d,]{0,99}\} \]\s*)").matches(text.substr(end))) {
    return {};
  }
  const std::size_t brace = text.rfind('{') + 1;
  const std::vector<std::int64_t> shape =
      sizes_in(std::string(text.substr(brace, text.rfind('}') - brace)));
  const std::int64_t rows = shape.size() > 1 ? shape.end()[-2] : 1;
  const std::int64_t width = shape.empty() ? 1 : shape.back();
  std::vector<std::string_view> pieces;
  text::Pattern(R"(\([\d,]+\.,\.\) =|Columns \d{1,9} to )")
      .split(text.substr(0, end), [&](auto piece) { pieces.push_back(piece); });
  try {
    // A group's last column can run into its first number, so it is taken from the next group.
    std::vector<at::Tensor> groups;
    std::int64_t last = width;
    for (std::size_t i = pieces.size(); i-- > 0;) {
      std::string_view piece = pieces[i];
      std::int64_t first = 0;
      if (i > 0 && pieces[i - 1].starts_with("Columns ")) {
        const std::string_view heading = pieces[--i];
        std::from_chars(heading.data() + 8, heading.data() + heading.size(), first);
      }
      TORCH_CHECK(first == 0 || piece.starts_with(std::to_string(last)), "columns are missing");
      piece.remove_prefix(first > 0 ? std::to_string(last).size() : 0);
      if (!piece.starts_with('(') && piece.find_first_not_of(" \n") != std::string_view::npos) {
        groups.push_back(
            scaled_numbers(piece).view({rows, last + 1 - std::max<std::int64_t>(first, 1)}));
        last = first > 1 ? first - 1 : width;
      }
    }
    std::ranges::reverse(groups);
    return at::cat(groups, 1).view({rows, -1, width}).transpose(0, 1).reshape(shape);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, source, " is not the whole print of one tensor of ", at::IntArrayRef(shape),
                ": ", error.msg());
  }
}

}  // namespace headwise::arrays
