#include "headwise/model/transformer.h"

#include <ATen/ATen.h>

#include <bit>

#include "headwise/nn/module_weights.h"
#include "headwise/nn/transformer_layers.h"
#include "nn/layers/normalization.h"
#include "nn/weights/parts.h"
#include "ops/layers/linear.h"

namespace headwise {
namespace {

constexpr const char* kTransformerName = "headwise::Transformer";

const TransformerEncoderLayerImpl& block_at(const torch::nn::ModuleList& blocks,
                                            std::int64_t layer) {
  return blocks->at<TransformerEncoderLayerImpl>(layer);
}

TransformerLayerOptions block_options(const TransformerOptions& model) {
  static const std::map<Mlp, Activation> kActivations{{Mlp::Gelu, Activation::Gelu},
                                                      {Mlp::GeluTanh, Activation::GeluTanh},
                                                      {Mlp::SquaredRelu, Activation::SquaredRelu},
                                                      {Mlp::SwiGlu, Activation::SwiGlu}};
  auto options = TransformerLayerOptions(model.width, model.heads)
                     .dim_feedforward(0)
                     .dropout(model.dropout)
                     .activation_dropout(0)
                     .norm_first(true)
                     .norm(model.norm)
                     .layer_norm_eps(model.norm_epsilon)
                     .bias(model.bias)
                     .attention(model.attention)
                     .num_kv_heads(model.key_value_heads())
                     .d_k(model.width_of_a_head())
                     .d_v(model.width_of_a_head())
                     .qk_norm(model.qk_norm);
  if (model.mlp != Mlp::None) {
    options.dim_feedforward(model.hidden_width()).activation(kActivations.at(model.mlp));
  }
  if (model.positions == Positions::Rotary) {
    options.rotary(RotaryOptions().pairing(model.rotary_pairing).base(model.rotary_base));
  }
  return options;
}

/// [L] or [B,L]: how many real tokens come before each, those in the cache included.
at::Tensor positions_of(const at::Tensor& tokens, const at::Tensor& key_mask,
                        const KeyValueCache* cache) {
  const at::Tensor own = key_mask.defined() ? key_mask.cumsum(1) - key_mask.to(at::kLong)
                                            : at::arange(tokens.size(1), tokens.options());
  return cache ? own + cache->real_lengths().unsqueeze(1) : own;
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

}  // namespace

TransformerImpl::TransformerImpl(const TransformerOptions& model_options) : options(model_options) {
  options.check();
  TransformerImpl::reset();
  reset_parameters();
}

TransformerImpl::TransformerImpl(const TransformerOptions& model_options, const StateDict& state)
    : options(model_options) {
  options.check();
  TORCH_CHECK(options.layers <= std::ssize(state), kTransformerName, ": ", state.size(),
              " tensors cannot be the weights of ", options.layers, " layers");
  TransformerImpl::reset();
  load_state_dict(state);
}

void TransformerImpl::reset() {
  const auto add_table = [&](const char* name, std::int64_t rows) {
    return register_parameter(name, at::empty({rows, options.width}));
  };
  token_embedding_ = add_table("token_embedding", options.vocab_size);
  if (options.positions == Positions::Learned) {
    position_embedding_ = add_table("position_embedding", options.context);
  }
  if (!options.tied) {
    head_ = add_table("head", options.vocab_size);
  }
  blocks_ = register_module("blocks", torch::nn::ModuleList());
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    blocks_->push_back(TransformerEncoderLayer(block_options(options)));
  }
  final_norm_ = register_module(
      "final_norm", std::make_shared<nn::Normalization>(options.norm, options.width,
                                                        options.norm_epsilon, options.bias));
}

void TransformerImpl::reset_parameters() {
  // Each layer adds two terms to the residual stream; their sum should not grow with depth.
  const double residual_std = options.init_std / std::sqrt(2 * options.layers);
  std::vector<std::pair<at::Tensor, double>> deviations{
      // of those that do not use `init_std`
      {token_embedding_, options.embedding_std},
      {position_embedding_, options.embedding_std},
      {head_, options.zero_init ? 0 : options.init_std}};
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    const auto parameters = block_at(blocks_, layer).named_parameters();
    for (const char* name : {"attention.linear_o.weight", "mlp_out.weight"}) {
      if (const at::Tensor* weight = parameters.find(name)) {
        deviations.emplace_back(*weight, options.zero_init ? 0 : residual_std);
      }
    }
  }
  // Matrices are drawn on the CPU in the order of their names, which both forms share.
  for (const auto& [name, parts] : nn::parts_of(*this)) {
    const auto found = std::ranges::find_if(
        deviations, [&whole = parts[0]](const auto& entry) { return entry.first.is_same(whole); });
    const double deviation = found == deviations.end() ? options.init_std : found->second;
    if (const auto sizes = nn::stacked_sizes(parts); sizes.size() == 2) {
      nn::load_parts(kTransformerName, {{name, parts}}, {{name, at::randn(sizes) * deviation}});
    }
  }
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* norm = module->as<nn::Normalization>()) {
      norm->reset_parameters();
    } else if (auto* linear = module->as<torch::nn::Linear>(); linear && linear->bias.defined()) {
      linear->bias.detach().zero_();
    }
  }
}

at::Tensor TransformerImpl::forward(const at::Tensor& tokens, const at::Tensor& key_mask) const {
  at::Tensor x = embed(tokens, key_mask);  // [B,L,E]
  const AttentionOptions call = attention_call(key_mask);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = block_at(blocks_, layer).forward(x, call);
  }
  return logits(normed(x));
}

std::vector<at::Tensor> TransformerImpl::hidden_states(const at::Tensor& tokens,
                                                       const at::Tensor& key_mask) const {
  std::vector states{embed(tokens, key_mask)};
  const AttentionOptions call = attention_call(key_mask);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    states.push_back(block_at(blocks_, layer).forward(states.back(), call));
  }
  states.back() = normed(states.back());
  return states;
}

at::Tensor TransformerImpl::next_logits(const at::Tensor& tokens, Cache& cache,
                                        const at::Tensor& key_mask) {
  TORCH_CHECK(options.causal, kTransformerName,
              ": this model is bidirectional, so it cannot continue a text");
  TORCH_CHECK(std::ssize(cache) == options.layers, kTransformerName, ": the cache must have ",
              options.layers, " layers, but has ", cache.size());
  at::Tensor x = embed(tokens, key_mask, &cache.front());
  TORCH_CHECK(x.size(1) > 0, kTransformerName, ": there must be at least one new token");
  const AttentionOptions call = attention_call(key_mask);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = block_at(blocks_, layer).forward(x, cache[layer], call);
  }
  return logits(normed(x.select(1, -1)));
}

TransformerImpl::Cache TransformerImpl::make_cache(std::int64_t batch) const {
  KeyValueCacheOptions cache_options(batch, options.context);
  if (options.window > 0) {
    cache_options.window(options.window);
  }
  Cache cache;
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    cache.push_back(block_at(blocks_, layer).make_cache(cache_options));
  }
  return cache;
}

std::vector<at::Tensor> TransformerImpl::attention_weights(const at::Tensor& tokens,
                                                           const at::Tensor& key_mask) {
  const std::vector<at::Tensor> inputs = hidden_states(tokens, key_mask);
  std::vector<at::Tensor> weights(options.layers);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    weights[layer] =
        block_at(blocks_, layer).self_attention_weights(inputs[layer], attention_call(key_mask));
  }
  return weights;
}

MultiHeadAttentionBase& TransformerImpl::attention(std::int64_t layer) const {
  TORCH_CHECK(layer >= 0 && layer < options.layers, kTransformerName, ": the layers are 0 to ",
              options.layers - 1, ", but layer ", layer, " was asked for");
  return block_at(blocks_, layer).self_attention();
}

at::Tensor TransformerImpl::embed(const at::Tensor& tokens, const at::Tensor& key_mask,
                                  const KeyValueCache* cache) const {
  TORCH_CHECK(tokens.dim() == 2 && tokens.scalar_type() == at::kLong, kTransformerName,
              ": tokens must be int64 [batch, length], but got ", tokens.scalar_type(), " ",
              tokens.sizes());
  TORCH_CHECK(!key_mask.defined() ||
                  (key_mask.scalar_type() == at::kBool && key_mask.sizes() == tokens.sizes()),
              kTransformerName, ": key_mask must be bool ", tokens.sizes(),
              ", true for a real token, but got ", key_mask.scalar_type(), " ", key_mask.sizes());
  TORCH_CHECK(!cache || cache->options().batch() == tokens.size(0), kTransformerName,
              ": the cache holds a batch of ", cache->options().batch(), ", but the tokens are ",
              tokens.sizes());
  const std::int64_t length = tokens.size(1) + (cache ? cache->length() : 0);
  TORCH_CHECK(length <= options.context, kTransformerName, ": the context is ", options.context,
              " tokens, but got ", length);
  at::Tensor x = at::embedding(token_embedding_, key_mask.defined() ? tokens * key_mask : tokens);
  if (options.positions == Positions::Learned) {
    x = x + (key_mask.defined() || cache
                 ? at::embedding(position_embedding_, positions_of(tokens, key_mask, cache))
                 : position_embedding_.narrow(0, 0, length));
  } else if (options.positions == Positions::Sinusoidal) {
    // Scaled as in the original transformer, or the positions would drown the tokens.
    x = x * std::sqrt(options.width) + sinusoids(positions_of(tokens, key_mask, cache), x);
  }
  return at::dropout(x, options.dropout, is_training());
}

at::Tensor TransformerImpl::normed(const at::Tensor& x) const {
  return final_norm_->as<nn::Normalization>()->forward(x);
}

at::Tensor TransformerImpl::logits(const at::Tensor& hidden) const {
  return ops::linear(hidden, options.tied ? token_embedding_ : head_);
}

AttentionOptions TransformerImpl::attention_call(const at::Tensor& key_mask) const {
  AttentionOptions call;
  call.causal(options.causal).key_mask(key_mask).backend(backend_);
  if (options.window > 0) {
    call.window(options.window);
  }
  if (!options.scaled) {
    call.scale(1);
  }
  if (options.positions == Positions::Alibi) {
    call.alibi(alibi_slopes(options.heads, token_embedding_.device()));
  }
  return call;
}

StateDict TransformerImpl::state_dict() const { return nn::copies_of(nn::parts_of(*this)); }

void TransformerImpl::load_state_dict(const StateDict& state) { load_module(*this, state); }

std::vector<at::Tensor> TransformerImpl::hidden_matrices() const {
  std::vector<at::Tensor> matrices = blocks_->parameters();
  std::erase_if(matrices, [](const at::Tensor& parameter) { return parameter.dim() != 2; });
  return matrices;
}

void TransformerImpl::pretty_print(std::ostream& stream) const {
  stream << kTransformerName << "(vocab_size=" << options.vocab_size
         << ", context=" << options.context << ')';
}

}  // namespace headwise
