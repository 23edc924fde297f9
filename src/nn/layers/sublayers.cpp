#include "nn/layers/sublayers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "nn/linear.h"
#include "ops/layers/dropout.h"
#include "ops/layers/gelu.h"

namespace headwise::nn {
namespace {

std::shared_ptr<Normalization> add_norm(torch::nn::Module& layer, const std::string& sublayer,
                                        const TransformerLayerOptions& options) {
  return layer.register_module(sublayer + "_norm", std::make_shared<Normalization>(
                                                       options.norm(), options.d_model(),
                                                       options.layer_norm_eps(), options.bias()));
}

/// `hidden` is the projection's own result, so it may be overwritten.
at::Tensor activated(Activation activation, const at::Tensor& hidden) {
  switch (activation) {
    case Activation::Relu:
      return hidden.relu_();
    case Activation::Gelu:
      return ops::gelu(hidden);
    case Activation::GeluTanh:
      return at::gelu(hidden, "tanh");
    case Activation::SquaredRelu:
      return hidden.relu().square();
    default:
      const auto halves = hidden.chunk(2, -1);
      return at::silu(halves[0]) * halves[1];
  }
}

}  // namespace

AttentionSublayer::AttentionSublayer(torch::nn::Module& layer,
                                     const TransformerLayerOptions& options, bool cross) {
  auto attention = MultiHeadAttentionOptions(options.d_model(), options.num_heads())
                       .num_kv_heads(options.num_kv_heads())
                       .d_k(options.d_k())
                       .d_v(options.d_v())
                       .bias(options.qkv_bias().value_or(options.bias()))
                       .output_bias(options.output_bias().value_or(options.bias()))
                       .dropout(options.attention_dropout().value_or(options.dropout()))
                       .qk_norm(options.qk_norm());
  if (cross) {
    attention.kdim(options.memory_dim()).vdim(options.memory_dim());
  } else {
    attention.rotary(options.rotary());
  }
  const char* name = cross ? "cross_attention" : "attention";
  norm = add_norm(layer, name, options);
  if (options.attention() == AttentionForm::Fused) {
    fused_ = layer.register_module(name, MultiHeadAttention(attention));
  } else {
    per_head_ = layer.register_module(name, PerHeadMultiHeadAttention(attention));
  }
}

at::Tensor AttentionSublayer::forward(const at::Tensor& x, const at::Tensor& memory,
                                      const AttentionOptions& call) const {
  return fused_ ? fused_->forward(x, memory, memory, call)
                : per_head_->forward(x, memory, memory, call);
}

at::Tensor AttentionSublayer::weights(const at::Tensor& x, const at::Tensor& memory,
                                      const AttentionOptions& call) const {
  return fused_ ? fused_->weights(x, memory, call) : per_head_->weights(x, memory, call);
}

MultiHeadAttentionBase& AttentionSublayer::either_form() const {
  if (fused_) {
    return *fused_.ptr();
  }
  return *per_head_.ptr();
}

const MultiHeadAttention& AttentionSublayer::fused() const {
  TORCH_CHECK(fused_,
              "headwise: a key/value cache needs fused attention; load the state_dict into a "
              "model of that form");
  return fused_;
}

const torch::nn::Linear& AttentionSublayer::linear_o() const {
  return fused_ ? fused_->linear_o : per_head_->linear_o;
}

MlpSublayer::MlpSublayer(torch::nn::Module& layer, const TransformerLayerOptions& options)
    : norm(add_norm(layer, "mlp", options)), activation_(options.activation()) {
  const std::int64_t hidden = options.dim_feedforward();
  const std::int64_t inner = activation_ == Activation::SwiGlu ? 2 * hidden : hidden;
  in_ = layer.register_module("mlp_in", make_linear(options.d_model(), inner, options.bias()));
  out_ = layer.register_module("mlp_out", make_linear(hidden, options.d_model(), options.bias()));
}

at::Tensor MlpSublayer::forward(const at::Tensor& x, double dropout) const {
  // As a matrix, since a product of more dimensions is a view, which is costly to overwrite.
  const at::Tensor tokens = x.flatten(0, -2);                              // [B*L,E]
  const at::Tensor hidden = activated(activation_, project(in_, tokens));  // [B*L,dim_feedforward]
  return project(out_, ops::dropout(hidden, dropout)).view_as(x);          // [B,L,E]
}

}  // namespace headwise::nn
