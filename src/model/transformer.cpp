#include "headwise/model/transformer.h"

#include <ATen/ATen.h>

#include "headwise/nn/module_weights.h"
#include "model/stack.h"
#include "nn/layers/normalization.h"
#include "nn/module_options.h"
#include "nn/weights/parts.h"
#include "ops/layers/linear.h"

namespace headwise {
namespace {

constexpr const char* kTransformerName = "headwise::Transformer";

const TransformerEncoderLayerImpl& block_at(const torch::nn::ModuleList& blocks,
                                            std::int64_t layer) {
  return blocks->at<TransformerEncoderLayerImpl>(layer);
}

/// `built` with those options of `now` that are read at each use.
TransformerOptions with_edits_that_act(const TransformerOptions& now, TransformerOptions built) {
  const auto live = [](auto& x) {
    return std::tie(x.causal, x.window, x.scaled, x.context, x.init_std, x.embedding_std,
                    x.zero_init);
  };
  live(built) = live(now);
  return built;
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
    blocks_->push_back(TransformerEncoderLayer(model::layer_options(options)));
  }
  final_norm_ = register_module(
      "final_norm", std::make_shared<nn::Normalization>(options.norm, options.width,
                                                        options.norm_epsilon, options.bias));
}

void TransformerImpl::reset_parameters() { model::draw_weights(*this, options); }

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
  at::Tensor real = key_mask;
  if (key_mask.defined()) {  // the padding moves to the left
    const at::Tensor order = key_mask.to(at::kLong).argsort(/*stable=*/true, 1, false);
    x = x.gather(1, order.unsqueeze(-1).expand_as(x));
    real = key_mask.gather(1, order);
    const bool counts_padding = options.window > 0 || options.positions == Positions::Alibi;
    TORCH_CHECK(
        !counts_padding ||
            !((cache.front().real_lengths() > 0) & real.any(1) & ~real.all(1)).any().item<bool>(),
        kTransformerName, ": with a window or ALiBi, a row cannot have padding between its tokens");
  }
  const AttentionOptions call = attention_call(real);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = block_at(blocks_, layer).forward(x, cache[layer], call);
  }
  return logits(normed(x.select(1, -1)));
}

TransformerImpl::Cache TransformerImpl::make_cache(std::int64_t batch,
                                                   std::optional<std::int64_t> capacity) const {
  KeyValueCacheOptions cache_options(batch, capacity.value_or(options.context));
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
  nn::check_unchanged(kTransformerName, options, with_edits_that_act(options, built_),
                      "causal, window, scaled, context and how weights are drawn");
  const at::Tensor x =
      model::embedded(options, {token_embedding_, position_embedding_}, tokens, key_mask, cache);
  return at::dropout(x, options.dropout, is_training());
}

at::Tensor TransformerImpl::normed(const at::Tensor& x) const {
  return final_norm_->as<nn::Normalization>()->forward(x);
}

at::Tensor TransformerImpl::logits(const at::Tensor& hidden) const {
  return ops::linear(hidden, options.tied ? token_embedding_ : head_);
}

AttentionOptions TransformerImpl::attention_call(const at::Tensor& key_mask) const {
  return model::self_attention_call(options, token_embedding_.device())
      .key_mask(key_mask)
      .backend(backend_);
}

StateDict TransformerImpl::state_dict() const { return nn::copies_of(nn::parts_of(*this)); }

void TransformerImpl::load_state_dict(const StateDict& state) { load_module(*this, state); }

std::vector<at::Tensor> TransformerImpl::hidden_matrices() const {
  return model::matrices_of(*blocks_);
}

void TransformerImpl::pretty_print(std::ostream& stream) const {
  stream << kTransformerName << "(vocab_size=" << options.vocab_size
         << ", context=" << options.context << ')';
}

}  // namespace headwise
