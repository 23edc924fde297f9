// The parts of a transformer layer. They are the layer's own children, under the names that stored
// models have, and these classes are views of them for one call.
#pragma once

#include "headwise/nn/per_head_attention.h"
#include "headwise/nn/transformer_layers.h"
#include "nn/layers/normalization.h"

namespace headwise::nn {

using Children = torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>;

/// Multi-head attention in either form, with its norm.
class AttentionSublayer {
 public:
  /// `dropout` is for calls that have none, where it is to replace the module's own.
  AttentionSublayer(const Children& children, const std::string& name,
                    std::optional<double> dropout);

  at::Tensor forward(const at::Tensor& x, const at::Tensor& memory,
                     const AttentionOptions& call) const;
  at::Tensor weights(const at::Tensor& x, const at::Tensor& memory,
                     const AttentionOptions& call) const;
  AttentionOptions with_dropout(AttentionOptions call) const;
  MultiHeadAttentionBase& either_form() const {
    return fused_ ? static_cast<MultiHeadAttentionBase&>(*fused_) : *per_head_;
  }
  /// For decoding. Throws for the per-head form.
  const MultiHeadAttentionImpl& fused() const;
  const torch::nn::Linear& linear_o() const {
    return fused_ ? fused_->linear_o : per_head_->linear_o;
  }

  const Normalization& norm;

 private:
  PerHeadMultiHeadAttentionImpl* per_head_;  // one of these two
  MultiHeadAttentionImpl* fused_;
  std::optional<double> dropout_;
};

/// Linear, activation, dropout, Linear; with its norm.
class MlpSublayer {
 public:
  MlpSublayer(const Children& children, Activation activation);

  /// Adds `residual` to the result, if it is defined.
  at::Tensor forward(const at::Tensor& x, double dropout, const at::Tensor& residual = {}) const;

  const Normalization& norm;

 private:
  Activation activation_;
  const torch::nn::LinearImpl& in_;
  const torch::nn::LinearImpl& out_;
};

void register_sublayers(torch::nn::Module& layer, const TransformerLayerOptions& options,
                        bool has_cross_attention);

/// The layers' `forward`, for a stack of them. Each leaves its last sum to the next one's norm.
ops::Residual through(const TransformerEncoderLayerImpl& layer, const ops::Residual& x,
                      const AttentionOptions& call);
ops::Residual through(const TransformerDecoderLayerImpl& layer, const ops::Residual& x,
                      const at::Tensor& memory, const AttentionOptions& self_options,
                      const AttentionOptions& cross_options);

}  // namespace headwise::nn
