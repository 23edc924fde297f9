#include "headwise/page/attention_page.h"

#include <ATen/TensorOperators.h>

#include "page/heads.h"

namespace headwise {

std::string attention_page(const at::Tensor& weights, const std::vector<std::string>& tokens,
                           const AttentionPageOptions& options) {
  constexpr const char* kName = "headwise::attention_page: ";
  TORCH_CHECK(weights.defined() && weights.is_floating_point(), kName,
              "weights must be a float tensor");
  const std::vector<std::string>& keys = options.key_tokens();
  const std::int64_t rows = std::ssize(tokens);
  const std::int64_t columns = keys.empty() ? rows : std::ssize(keys);
  TORCH_CHECK(weights.dim() >= 2 && weights.dim() <= 4 && weights.numel() > 0 &&
                  weights.size(-2) == rows && weights.size(-1) == columns,
              kName, "weights must be [L,S], [H,L,S] or [layers,H,L,S], for the ", rows,
              " tokens and ", columns, " key tokens given, but got ", weights.sizes());
  TORCH_CHECK(std::max(rows, columns) <= page::kMostTokens && weights.numel() <= page::kMostWeights,
              kName, "a page holds up to ", page::kMostTokens, " tokens and ", page::kMostWeights,
              " weights, but got ", weights.sizes());
  at::Tensor all = weights.detach().to(at::kCPU, at::kFloat);
  constexpr double kRounding = 1e-3;
  TORCH_CHECK(((all >= 0) & (all <= 1 + kRounding)).all().item<bool>(), kName,
              "weights must be in [0, 1], as they are after the softmax and without dropout");
  while (all.dim() < 4) {
    all = all.unsqueeze(0);
  }
  return page::to_page({{all, tokens, keys}}, options.title());
}

}  // namespace headwise
