#include "nn/layers/sublayers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>

#include "nn/linear.h"
#include "ops/layers/activation.h"
#include "ops/layers/dropout.h"
#include "ops/layers/mlp.h"

namespace headwise::nn {
namespace {

void add_norm(torch::nn::Module& layer, const std::string& sublayer,
              const TransformerLayerOptions& options) {
  layer.register_module(sublayer + "_norm",
                        std::make_shared<Normalization>(options.norm(), options.d_model(),
                                                        options.layer_norm_eps(), options.bias()));
}

void add_attention(torch::nn::Module& layer, const TransformerLayerOptions& options, bool cross) {
  auto attention = MultiHeadAttentionOptions(options.d_model(), options.num_heads())
                       .num_kv_heads(options.num_kv_heads())
                       .d_k(options.d_k())
                       .d_v(options.d_v())
                       .bias(options.qkv_bias().value_or(options.bias()))
                       .output_bias(options.output_bias().value_or(options.bias()))
                       .dropout(options.attention_dropout().value_or(options.dropout()))
                       .qk_norm(options.qk_norm())
                       .qk_gain(options.qk_gain());
  if (cross) {
    attention.kdim(options.memory_dim()).vdim(options.memory_dim());
  } else {
    attention.rotary(options.rotary());
  }
  const char* name = cross ? "cross_attention" : "attention";
  add_norm(layer, name, options);
  if (options.attention() == AttentionForm::Fused) {
    layer.register_module(name, MultiHeadAttention(attention));
  } else {
    layer.register_module(name, PerHeadMultiHeadAttention(attention));
  }
}

/// Null unless the child is just that type: the layer would never call a subclass's `forward`.
template <class Type>
Type* exactly(const Children& children, const std::string& name) {
  torch::nn::Module& child = *children[name];
  return typeid(child) == typeid(Type) ? dynamic_cast<Type*>(&child) : nullptr;
}

template <class Type>
Type& required(const Children& children, const std::string& name) {
  Type* child = exactly<Type>(children, name);
  TORCH_CHECK(child != nullptr, "headwise: a transformer layer's ", name, " was replaced by a ",
              children[name]->name(), ", but must be a ", c10::demangle_type<Type>());
  return *child;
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

bool is_gated(Activation activation) { return activation >= Activation::SwiGlu; }

/// Those that `ops::mlp` lacks.
at::Tensor activated(Activation activation, const at::Tensor& sums) {
  if (activation == Activation::SwiGlu) {
    return ops::swiglu(sums);
  }
  if (activation == Activation::GeluTanh) {
    return at::gelu(sums, "tanh");
  }
  const auto halves = sums.chunk(2, -1);
  return at::gelu(halves[0], activation == Activation::GeGlu ? "none" : "tanh") * halves[1];
}

}  // namespace

void register_sublayers(torch::nn::Module& layer, const TransformerLayerOptions& options,
                        bool has_cross_attention) {
  add_attention(layer, options, /*cross=*/false);
  if (has_cross_attention) {
    add_attention(layer, options, /*cross=*/true);
  }
  if (const std::int64_t hidden = options.dim_feedforward(); hidden > 0) {
    const std::int64_t inner = is_gated(options.activation()) ? 2 * hidden : hidden;
    add_norm(layer, "mlp", options);
    layer.register_module("mlp_in", make_linear(options.d_model(), inner, options.bias()));
    layer.register_module("mlp_out", make_linear(hidden, options.d_model(), options.bias()));
  }
}

AttentionSublayer::AttentionSublayer(const Children& children, const std::string& name,
                                     std::optional<double> dropout)
    : norm(required<Normalization>(children, name + "_norm")),
      per_head_(exactly<PerHeadMultiHeadAttentionImpl>(children, name)),
      fused_(per_head_ ? nullptr : &required<MultiHeadAttentionImpl>(children, name)),
      dropout_(dropout) {}

at::Tensor AttentionSublayer::forward(const at::Tensor& x, const at::Tensor& memory,
                                      const AttentionOptions& call) const {
  return fused_ ? fused_->forward(x, memory, memory, with_dropout(call))
                : per_head_->forward(x, memory, memory, with_dropout(call));
}

at::Tensor AttentionSublayer::weights(const at::Tensor& x, const at::Tensor& memory,
                                      const AttentionOptions& call) const {
  return fused_ ? fused_->weights(x, memory, call) : per_head_->weights(x, memory, call);
}

AttentionOptions AttentionSublayer::with_dropout(AttentionOptions call) const {
  return dropout_ && !call.has_dropout() ? call.dropout(*dropout_) : call;
}

const MultiHeadAttentionImpl& AttentionSublayer::fused() const {
  TORCH_CHECK(fused_,
              "headwise: a key/value cache needs fused attention; load the state_dict into a "
              "model of that form");
  return *fused_;
}

MlpSublayer::MlpSublayer(const Children& children, Activation activation)
    : norm(required<Normalization>(children, "mlp_norm")),
      activation_(activation),
      in_(required<torch::nn::LinearImpl>(children, "mlp_in")),
      out_(required<torch::nn::LinearImpl>(children, "mlp_out")) {
  const std::int64_t hidden = out_.weight.size(1) * (is_gated(activation) ? 2 : 1);
  TORCH_CHECK(in_.weight.size(0) == hidden && in_.weight.size(1) == out_.weight.size(0),
              "headwise: a transformer layer's mlp_in, ", in_.weight.sizes(),
              ", does not fit its mlp_out, ", out_.weight.sizes());
}

at::Tensor MlpSublayer::forward(const at::Tensor& x, double dropout,
                                const at::Tensor& residual) const {
  if (const auto curve = curve_of(activation_)) {
    return ops::mlp(x, {in_.weight, in_.bias, out_.weight, out_.bias}, *curve, dropout, residual);
  }
  const at::Tensor hidden = activated(activation_, ops::linear(x, in_.weight, in_.bias));
  const at::Tensor out = ops::linear(ops::dropout(hidden, dropout), out_.weight, out_.bias);
  return residual.defined() ? residual + out : out;
}

}  // namespace headwise::nn
