#include "model/stack.h"

#include <ATen/ATen.h>

#include <bit>

#include "nn/weights/parts.h"
#include "ops/layers/tokens.h"

namespace headwise::model {
namespace {

constexpr const char* kStackName = "headwise::Transformer";

/// [L] or [B,L]: how many real tokens come before each, those in the cache included.
at::Tensor positions_of(const at::Tensor& tokens, const at::Tensor& key_mask,
                        const KeyValueCache* cache) {
  const at::Tensor own = key_mask.defined() ? key_mask.cumsum(1) - key_mask.to(at::kLong)
                                            : at::arange(tokens.size(1), tokens.options());
  return cache ? own + cache->real_lengths().unsqueeze(1) : own;
}

void check_given_positions(const at::Tensor& positions, const at::Tensor& tokens,
                           std::int64_t context) {
  TORCH_CHECK(
      positions.scalar_type() == at::kLong &&
          (positions.sizes() == tokens.sizes() || positions.sizes() == tokens.sizes().slice(1)),
      kStackName, ": positions must be int64 [B,L] or [L] for the tokens ", tokens.sizes(),
      ", but got ", positions.scalar_type(), " ", positions.sizes());
  TORCH_CHECK(!positions.is_cpu() || ((positions >= 0) & (positions < context)).all().item<bool>(),
              kStackName, ": positions must be from 0 to ", context - 1);
}

/// [...,E]: feature 2i is sin(p / 10000^(2i/E)), and feature 2i + 1 its cosine.
at::Tensor sinusoids(const at::Tensor& positions, const at::Tensor& like) {
  const std::int64_t width = like.size(-1);
  const at::TensorOptions exact = like.options().dtype(at::kDouble);
  const at::Tensor angles =
      positions.unsqueeze(-1) * at::pow(10000, at::arange(0, width, 2, exact) / -width);
  return at::stack({angles.sin(), angles.cos()}, -1)
      .flatten(-2)
      .slice(-1, 0, width)
      .to(like.dtype());
}

/// 2^(-8/H), 2^(-16/H), ...; where H is not a power of two, the extra heads fall in between.
at::Tensor alibi_slopes(std::int64_t heads, at::Device device) {
  const auto whole = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  const at::TensorOptions floats = at::device(device).dtype(at::kFloat);
  const at::Tensor steps =
      at::cat({at::arange(whole, floats) + 1, at::arange(heads - whole, floats) + 0.5});
  return at::pow(2, steps * -8 / whole);  // a GPU would have to compile at::exp2 as it runs
}

TransformerLayerOptions layer_options(const TransformerOptions& options) {
  static const std::map<Mlp, Activation> kActivations{
      {Mlp::Gelu, Activation::Gelu},          {Mlp::GeluTanh, Activation::GeluTanh},
      {Mlp::Relu, Activation::Relu},          {Mlp::SquaredRelu, Activation::SquaredRelu},
      {Mlp::SwiGlu, Activation::SwiGlu},      {Mlp::GeGlu, Activation::GeGlu},
      {Mlp::GeGluTanh, Activation::GeGluTanh}};
  auto layer = TransformerLayerOptions(options.width, options.heads)
                   .dim_feedforward(0)
                   .dropout(options.dropout)
                   .activation_dropout(0)
                   .norm_first(true)
                   .norm(options.norm)
                   .layer_norm_eps(options.norm_epsilon)
                   .bias(options.bias)
                   .attention(options.attention)
                   .num_kv_heads(options.key_value_heads())
                   .d_k(options.width_of_a_head())
                   .d_v(options.width_of_a_head())
                   .qk_norm(options.qk_norm)
                   .qk_gain(options.qk_gain)
                   .qkv_bias(options.bias || options.qkv_bias);
  if (options.mlp != Mlp::None) {
    layer.dim_feedforward(options.hidden_width()).activation(kActivations.at(options.mlp));
  }
  if (options.positions == Positions::Rotary) {
    layer.rotary(options.rotary());
  }
  return layer;
}

}  // namespace

Stack::Stack(const TransformerOptions& options, bool is_decoder)
    : options_(options), is_decoder_(is_decoder) {
  Stack::reset();
}

void Stack::reset() {
  const auto add_rows = [&](const char* name, std::int64_t rows) {
    return register_parameter(name, at::empty({rows, options_.width}));
  };
  const std::int64_t tokens = is_decoder_ ? options_.answer_vocab_size : options_.vocab_size;
  token_embedding = add_rows("token_embedding", tokens);
  if (options_.positions == Positions::Learned) {
    position_embedding = add_rows("position_embedding", options_.context);
  }
  const bool gives_logits = is_decoder_ || options_.head == Head::NextToken;
  head = gives_logits && !options_.tied ? add_rows("head", tokens) : token_embedding;
  blocks = register_module("blocks", torch::nn::ModuleList());
  for (std::int64_t layer = 0; layer < options_.layers; ++layer) {
    is_decoder_ ? blocks->push_back(TransformerDecoderLayer(layer_options(options_)))
                : blocks->push_back(TransformerEncoderLayer(layer_options(options_)));
  }
  final_norm = register_module(
      "final_norm", std::make_shared<nn::Normalization>(options_.norm, options_.width,
                                                        options_.norm_epsilon, options_.bias));
}

AttentionOptions self_attention_call(const TransformerOptions& options, at::Device device) {
  AttentionOptions call;
  call.causal(options.causal);
  if (options.window > 0) {
    call.window(options.window);
  }
  if (!options.scaled) {
    call.scale(1);
  }
  if (options.positions == Positions::Alibi) {
    call.alibi(alibi_slopes(options.heads, device));
  }
  return call;
}

at::Tensor Stack::embed(const at::Tensor& tokens, const at::Tensor& key_mask,
                        const KeyValueCache* cache, std::int64_t context,
                        const at::Tensor& given) const {
  TORCH_CHECK(tokens.dim() == 2 && tokens.scalar_type() == at::kLong, kStackName,
              ": tokens must be int64 [batch, length], but got ", tokens.scalar_type(), " ",
              tokens.sizes());
  TORCH_CHECK(!key_mask.defined() ||
                  (key_mask.scalar_type() == at::kBool && key_mask.sizes() == tokens.sizes()),
              kStackName, ": key_mask must be bool ", tokens.sizes(),
              ", true for a real token, but got ", key_mask.scalar_type(), " ", key_mask.sizes());
  TORCH_CHECK(!cache || cache->options().batch() == tokens.size(0), kStackName,
              ": the cache holds a batch of ", cache->options().batch(), ", but the tokens are ",
              tokens.sizes());
  const std::int64_t length = tokens.size(1) + (cache ? cache->length() : 0);
  TORCH_CHECK(length <= context, kStackName, ": the context is ", context, " tokens, but got ",
              length);
  if (given.defined()) {
    check_given_positions(given, tokens, context);
  }
  const auto positions = [&] {
    return given.defined() ? given : positions_of(tokens, key_mask, cache);
  };
  if (options_.positions == Positions::Learned && !key_mask.defined() && !cache) {
    return ops::embedding(token_embedding, tokens, position_embedding.narrow(0, 0, length));
  }
  at::Tensor x = ops::embedding(token_embedding, key_mask.defined() ? tokens * key_mask : tokens);
  if (options_.positions == Positions::Learned) {
    x = x + ops::embedding(position_embedding, positions());
  } else if (options_.positions == Positions::Sinusoidal) {
    // Scaled as in the original transformer, or the positions would drown the tokens.
    x = x * std::sqrt(options_.width) + sinusoids(positions(), x);
  }
  return x;
}

void draw_weights(Stack& stack, const TransformerOptions& options) {
  // Each layer adds terms to the residual stream; their sum should not grow with depth.
  const double residual_std = options.init_std / std::sqrt(2 * options.layers);
  std::vector<std::pair<at::Tensor, double>> deviations;  // of those that do not use `init_std`
  for (const auto& parameter : stack.named_parameters()) {
    const std::string& name = parameter.key();
    if (name == "token_embedding" || name == "position_embedding") {
      deviations.emplace_back(*parameter, options.embedding_std);
    } else if (name == "head") {
      deviations.emplace_back(*parameter, options.zero_init ? 0 : options.init_std);
    } else if (name.ends_with(".linear_o.weight") || name.ends_with(".mlp_out.weight")) {
      deviations.emplace_back(*parameter, options.zero_init ? 0 : residual_std);
    }
  }
  // Matrices are drawn on the CPU in the order of their names, which both forms share.
  for (const auto& [name, parts] : nn::parts_of(stack)) {
    const auto found = std::ranges::find_if(
        deviations, [&whole = parts[0]](const auto& entry) { return entry.first.is_same(whole); });
    const double deviation = found == deviations.end() ? options.init_std : found->second;
    if (const auto sizes = nn::stacked_sizes(parts); sizes.size() == 2) {
      nn::load_parts(kStackName, {{name, parts}}, {{name, at::randn(sizes) * deviation}});
    }
  }
  nn::reset_gains(stack);
  for (const auto& module : stack.modules(/*include_self=*/false)) {
    if (auto* norm = module->as<nn::Normalization>()) {
      norm->reset_parameters();
    } else if (auto* linear = module->as<torch::nn::Linear>(); linear && linear->bias.defined()) {
      linear->bias.detach().zero_();
    }
  }
}

}  // namespace headwise::model
