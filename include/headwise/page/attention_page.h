// A web page of any model's attention weights, like that of `headwise inspect`.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <string>
#include <vector>

namespace headwise {

struct AttentionPageOptions {
  /// For cross-attention. By default the keys are the same tokens as the queries.
  TORCH_ARG(std::vector<std::string>, key_tokens);
  TORCH_ARG(std::string, title) = "Attention";
};

/// One HTML page, which needs no network. `weights` is [L,S], [H,L,S] or [layers,H,L,S], for one
/// sequence, and `tokens` label its L queries. Tokens that are parts of one UTF-8 character are
/// shown as one.
///
/// Throws c10::Error if the sizes do not agree, if a weight is not in [0, 1], or beyond 1,024
/// tokens or 64 million weights.
std::string attention_page(const at::Tensor& weights, const std::vector<std::string>& tokens,
                           const AttentionPageOptions& options = {});

}  // namespace headwise
