// The parts of a transformer layer. They are registered as the layer's own children, under the
// names that stored models have.
#pragma once

#include "headwise/nn/per_head_attention.h"
#include "headwise/nn/transformer_layers.h"
#include "nn/layers/normalization.h"

namespace headwise::nn {

/// Multi-head attention in the form that the layer's options choose, with its norm.
class AttentionSublayer {
 public:
  AttentionSublayer(torch::nn::Module& layer, const TransformerLayerOptions& options, bool cross);

  at::Tensor forward(const at::Tensor& x, const at::Tensor& memory,
                     const AttentionOptions& call) const;
  at::Tensor weights(const at::Tensor& x, const at::Tensor& memory,
                     const AttentionOptions& call) const;
  MultiHeadAttentionBase& either_form() const;
  /// For decoding. Throws for the per-head form.
  const MultiHeadAttention& fused() const;
  const torch::nn::Linear& linear_o() const;

  std::shared_ptr<Normalization> norm;

 private:
  MultiHeadAttention fused_{nullptr};  // one of these two
  PerHeadMultiHeadAttention per_head_{nullptr};
};

/// Linear, activation, dropout, Linear; with its norm.
class MlpSublayer {
 public:
  MlpSublayer(torch::nn::Module& layer, const TransformerLayerOptions& options);

  /// Adds `residual` to the result, if it is defined.
  at::Tensor forward(const at::Tensor& x, double dropout, const at::Tensor& residual = {}) const;

  std::shared_ptr<Normalization> norm;

 private:
  Activation activation_;
  torch::nn::Linear in_{nullptr};
  torch::nn::Linear out_{nullptr};
};

}  // namespace headwise::nn

struct headwise::detail::Sublayers {
  nn::AttentionSublayer self;
  std::optional<nn::AttentionSublayer> cross;
  std::optional<nn::MlpSublayer> mlp;
};
