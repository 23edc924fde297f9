#include "page/heads.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <ATen/ops/special_entr.h>
#include <ATen/ops/tensor.h>

namespace headwise::page {
namespace {

struct Joined {
  std::vector<std::string> texts;
  at::Tensor text_of_token;
};

Joined joined_to_characters(const std::vector<std::string>& tokens) {
  std::vector<std::string> texts;
  std::vector<std::int64_t> text_of_token;
  for (const std::string& token : tokens) {
    const bool continues_a_character = !token.empty() && (token[0] & 0xc0) == 0x80;
    if (texts.empty() || !continues_a_character) {
      texts.emplace_back();
    }
    texts.back() += token;
    text_of_token.push_back(std::ssize(texts) - 1);
  }
  return {texts, at::tensor(text_of_token)};
}

at::Tensor summed(const at::Tensor& weights, std::int64_t dim, const Joined& joined) {
  std::vector<std::int64_t> sizes = weights.sizes().vec();
  sizes[dim] = std::ssize(joined.texts);
  return weights.new_zeros(sizes).index_add_(dim, joined.text_of_token, weights);
}

}  // namespace

at::Tensor Heads::entropies() const { return at::special_entr(weights).sum(3).mean(2); }

at::Tensor Heads::mean_distances() const {
  if (!keys.empty()) {
    return {};
  }
  const at::Tensor places = at::arange(weights.size(2));
  return (weights * (places.unsqueeze(1) - places).abs()).sum(3).mean(2);
}

Heads Heads::in_whole_characters() const {
  const Joined rows = joined_to_characters(queries);
  const Joined columns = keys.empty() ? rows : joined_to_characters(keys);
  const at::Tensor sums = summed(summed(weights, 3, columns), 2, rows);
  return {sums / at::bincount(rows.text_of_token).unsqueeze(1),
          rows.texts,
          keys.empty() ? keys : columns.texts,
          loss,
          loss_changes,
          part};
}

}  // namespace headwise::page
