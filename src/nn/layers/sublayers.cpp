#include "nn/layers/sublayers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "nn/linear.h"
#include "ops/layers/dropout.h"
#include "ops/layers/mlp.h"

namespace headwise::nn {
namespace {

std::shared_ptr<Normalization> add_norm(torch::nn::Module& layer, const std::string& sublayer,
                                        const TransformerLayerOptions& options) {
  return layer.register_module(sublayer + "_norm", std::make_shared<Normalization>(
                                                       options.norm(), options.d_model(),
                                                       options.layer_norm_eps(), options.bias()));
}

/// The activations that `ops::mlp` has.
std::optional<ops::Curve> curve_of(Activation activation) {
  switch (activation) {
    case Activation::Relu:
      return ops::Curve::Relu;
    case Activation::Gelu:
      return ops::Curve::Gelu;
    case Activation::SquaredRelu:
      return ops::Curve::SquaredRelu;
    default:
      return std::nullopt;
  }
}

at::Tensor swiglu(const at::Tensor& sums) {
  const auto halves = sums.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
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

at::Tensor MlpSublayer::forward(const at::Tensor& x, double dropout,
                                const at::Tensor& residual) const {
  if (const auto curve = curve_of(activation_)) {
    return ops::mlp(x, {in_->weight, in_->bias, out_->weight, out_->bias}, *curve, dropout,
                    residual);
  }
  const at::Tensor sums = project(in_, x);
  const at::Tensor hidden =
      activation_ == Activation::SwiGlu ? swiglu(sums) : at::gelu(sums, "tanh");
  const at::Tensor out = project(out_, ops::dropout(hidden, dropout));
  return residual.defined() ? residual + out : out;
}

}  // namespace headwise::nn
