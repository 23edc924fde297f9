#include "model/block.h"

#include <ATen/ATen.h>

#include "nn/linear.h"
#include "ops/layers/gelu.h"

namespace headwise::model {

Normalization::Normalization(const TransformerOptions& options) : options_(options) {
  Normalization::reset();
}

void Normalization::reset() {
  weight_ = register_parameter("weight", at::ones({options_.width}));
  if (options_.bias && options_.norm == Norm::Layer) {
    bias_ = register_parameter("bias", at::zeros({options_.width}));
  }
}

void Normalization::reset_parameters() {
  weight_.detach().fill_(1);
  if (bias_.defined()) {
    bias_.detach().zero_();
  }
}

at::Tensor Normalization::forward(const at::Tensor& x) const {
  return options_.norm == Norm::Layer
             ? at::layer_norm(x, {options_.width}, weight_, bias_, options_.norm_epsilon)
             : at::rms_norm(x, {options_.width}, weight_, options_.norm_epsilon);
}

Block::Block(const TransformerOptions& options) : options_(options) { Block::reset(); }

void Block::reset() {
  auto attention_options = MultiHeadAttentionOptions(options_.width, options_.heads)
                               .num_kv_heads(options_.key_value_heads())
                               .bias(options_.bias)
                               .dropout(options_.dropout)
                               .qk_norm(options_.qk_norm);
  if (options_.positions == Positions::Rotary) {
    attention_options.rotary(
        RotaryOptions().pairing(options_.rotary_pairing).base(options_.rotary_base));
  }
  attention_norm_ = register_module("attention_norm", std::make_shared<Normalization>(options_));
  if (options_.attention == AttentionForm::Fused) {
    fused_ = register_module("attention", MultiHeadAttention(attention_options));
  } else {
    per_head_ = register_module("attention", PerHeadMultiHeadAttention(attention_options));
  }
  if (options_.mlp == Mlp::None) {
    return;
  }
  const std::int64_t hidden = options_.hidden_width();
  const std::int64_t inner = options_.mlp == Mlp::SwiGlu ? 2 * hidden : hidden;
  mlp_norm_ = register_module("mlp_norm", std::make_shared<Normalization>(options_));
  mlp_in_ = register_module("mlp_in", nn::make_linear(options_.width, inner, options_.bias));
  mlp_out_ = register_module("mlp_out", nn::make_linear(hidden, options_.width, options_.bias));
}

at::Tensor Block::forward(at::Tensor x, const AttentionOptions& call, KeyValueCache* cache) const {
  const auto dropout = [&](const at::Tensor& y) {
    return at::dropout(y, options_.dropout, is_training());
  };
  x = x + dropout(attend(attention_norm_->forward(x), call, cache));
  return mlp_in_ ? x + dropout(mlp(mlp_norm_->forward(x))) : x;
}

at::Tensor Block::attend(const at::Tensor& x, const AttentionOptions& call,
                         KeyValueCache* cache) const {
  if (cache != nullptr) {
    return fused()->forward(x, *cache, call);
  }
  return fused_ ? fused_->forward(x, call) : per_head_->forward(x, call);
}

at::Tensor Block::mlp(const at::Tensor& x) const {
  at::Tensor hidden = nn::project(mlp_in_, x);  // [B,L,hidden], or twice that for SwiGLU
  if (options_.mlp == Mlp::Gelu) {
    hidden = ops::gelu(hidden);
  } else if (options_.mlp == Mlp::GeluTanh) {
    hidden = at::gelu(hidden, "tanh");
  } else if (options_.mlp == Mlp::SquaredRelu) {
    hidden = hidden.relu().square();
  } else {
    const auto halves = hidden.chunk(2, -1);
    hidden = at::silu(halves[0]) * halves[1];
  }
  return nn::project(mlp_out_, hidden);
}

at::Tensor Block::attention_weights(const at::Tensor& x, const AttentionOptions& call) const {
  const at::Tensor normed = attention_norm_->forward(x);
  return fused_ ? fused_->weights(normed, call) : per_head_->weights(normed, call);
}

MultiHeadAttentionBase& Block::attention() const {
  if (fused_) {
    return *fused_.ptr();
  }
  return *per_head_.ptr();
}

std::vector<at::Tensor> Block::residual_projections() const {
  return {(fused_ ? fused_->linear_o : per_head_->linear_o)->weight,
          mlp_out_ ? mlp_out_->weight : at::Tensor()};
}

const MultiHeadAttention& Block::fused() const {
  TORCH_CHECK(fused_,
              "headwise::Transformer: a key/value cache needs fused attention; load the "
              "state_dict into a model of that form");
  return fused_;
}

}  // namespace headwise::model
