// The parts of the transformer that its users never name.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>

#include "headwise/model/transformer_options.h"
#include "headwise/nn/multi_head_attention.h"
#include "headwise/nn/per_head_attention.h"

namespace headwise::model {

/// LayerNorm or RMS norm over the last dimension.
class Normalization : public torch::nn::Cloneable<Normalization> {
 public:
  explicit Normalization(const TransformerOptions& options);

  at::Tensor forward(const at::Tensor& x) const;
  void reset() override;
  void reset_parameters();

 private:
  TransformerOptions options_;
  at::Tensor weight_;
  at::Tensor bias_;
};

/// x + Attention(Norm(x)), then x + MLP(Norm(x)).
class Block : public torch::nn::Cloneable<Block> {
 public:
  explicit Block(const TransformerOptions& options);

  /// [B,L,E] -> [B,L,E]. `cache` may be null.
  at::Tensor forward(at::Tensor x, const AttentionOptions& call, KeyValueCache* cache) const;
  at::Tensor attention_weights(const at::Tensor& x, const AttentionOptions& call) const;
  MultiHeadAttentionBase& attention() const;
  /// The weights whose outputs are added to the residual stream.
  std::vector<at::Tensor> residual_projections() const;
  /// Throws for the per-head form, which has no cache.
  const MultiHeadAttention& fused() const;

  void reset() override;

 private:
  at::Tensor attend(const at::Tensor& x, const AttentionOptions& call, KeyValueCache* cache) const;
  at::Tensor mlp(const at::Tensor& x) const;

  TransformerOptions options_;
  std::shared_ptr<Normalization> attention_norm_;
  MultiHeadAttention fused_{nullptr};  // one of these two
  PerHeadMultiHeadAttention per_head_{nullptr};
  std::shared_ptr<Normalization> mlp_norm_;
  torch::nn::Linear mlp_in_{nullptr};
  torch::nn::Linear mlp_out_{nullptr};
};

}  // namespace headwise::model
