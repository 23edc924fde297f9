#pragma once

#include <torch/arg.h>
#include <torch/enum.h>

#include <cstdint>
#include <optional>

#include "headwise/nn/layer_choices.h"
#include "headwise/ops/layers/rotary.h"

namespace headwise {

/// The options of both transformer layers. Those that PyTorch's layers have come first, with the
/// same names and defaults.
struct TransformerLayerOptions {
  TransformerLayerOptions(std::int64_t d_model, std::int64_t num_heads)
      : d_model_(d_model), num_heads_(num_heads) {}

  TORCH_ARG(std::int64_t, d_model);
  TORCH_ARG(std::int64_t, num_heads);
  /// The hidden width of the MLP. With 0, the layer has none.
  TORCH_ARG(std::int64_t, dim_feedforward) = 2048;
  TORCH_ARG(Activation, activation) = Activation::Relu;
  /// Applies to each sublayer's output, to the attention weights, and after the activation.
  TORCH_ARG(double, dropout) = 0.1;
  /// Whether each sublayer is x + f(Norm(x)), and not Norm(x + f(x)).
  TORCH_ARG(bool, norm_first) = false;
  TORCH_ARG(double, layer_norm_eps) = 1e-5;
  /// Whether the linear layers and LayerNorms have biases.
  TORCH_ARG(bool, bias) = true;

  TORCH_ARG(Norm, norm) = Norm::Layer;
  /// Each replaces `dropout` in its place.
  TORCH_ARG(std::optional<double>, attention_dropout);
  TORCH_ARG(std::optional<double>, activation_dropout);

  TORCH_ARG(AttentionForm, attention) = AttentionForm::Fused;
  /// These are as in `MultiHeadAttentionOptions`.
  TORCH_ARG(std::optional<std::int64_t>, num_kv_heads);
  TORCH_ARG(std::optional<std::int64_t>, d_k);
  TORCH_ARG(std::optional<std::int64_t>, d_v);
  TORCH_ARG(bool, qk_norm) = false;
  TORCH_ARG(bool, qk_gain) = false;
  /// Each replaces `bias`: for W_Q, W_K and W_V, and for W_O.
  TORCH_ARG(std::optional<bool>, qkv_bias);
  TORCH_ARG(std::optional<bool>, output_bias);
  /// For self-attention only, since a token has no position in the memory's sequence.
  TORCH_ARG(std::optional<RotaryOptions>, rotary);
  /// The width of a decoder layer's memory. The default is `d_model`.
  TORCH_ARG(std::optional<std::int64_t>, memory_dim);

 public:
  bool operator==(const TransformerLayerOptions&) const = default;

  /// `torch::kReLU` and `torch::kGELU`, as LibTorch's layers take them.
  TransformerLayerOptions& activation(torch::enumtype::kReLU /*relu*/) {
    return activation(Activation::Relu);
  }
  TransformerLayerOptions& activation(torch::enumtype::kGELU /*gelu*/) {
    return activation(Activation::Gelu);
  }
};

}  // namespace headwise
