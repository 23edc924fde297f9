#include "model/decoder.h"

#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>

#include "ops/layers/linear.h"

namespace headwise::model {

Decoder::Decoder(const TransformerOptions& options) : options_(options) {
  options_.causal = true;
  const auto add_table = [&](const char* name, std::int64_t rows) {
    return register_parameter(name, at::empty({rows, options.width}));
  };
  tables_.tokens = add_table("token_embedding", options.vocab_size);
  if (options.positions == Positions::Learned) {
    tables_.positions = add_table("position_embedding", options.context);
  }
  head_ = options.tied ? tables_.tokens : add_table("head", options.vocab_size);
  register_module("blocks", blocks_);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    blocks_->push_back(TransformerDecoderLayer(layer_options(options)));
  }
  final_norm_ = register_module(
      "final_norm", std::make_shared<nn::Normalization>(options.norm, options.width,
                                                        options.norm_epsilon, options.bias));
  draw_weights(*this, options);
}

at::Tensor Decoder::forward(const at::Tensor& tokens, const Memory& memory) const {
  at::Tensor x = embed(tokens);  // [B,L,E]
  const AttentionOptions self = self_call();
  for (std::int64_t layer = 0; layer < options_.layers; ++layer) {
    x = block(layer).forward(x, memory.states, self, cross_call(memory));
  }
  return logits(x);
}

at::Tensor Decoder::next_logits(const at::Tensor& tokens, const Memory& memory,
                                Cache& cache) const {
  at::Tensor x = embed(tokens, &cache.front().tokens);
  const AttentionOptions self = self_call();
  for (std::int64_t layer = 0; layer < options_.layers; ++layer) {
    x = block(layer).forward(x, cache[layer], self, cross_call(memory));
  }
  return logits(x.select(1, -1));
}

Decoder::Cache Decoder::make_cache(const Memory& memory) const {
  Cache cache;
  for (std::int64_t layer = 0; layer < options_.layers; ++layer) {  // it grows as needed
    cache.push_back(
        block(layer).make_cache({memory.states.size(0), memory.states.size(1)}, memory.states));
  }
  return cache;
}

std::array<std::vector<at::Tensor>, 2> Decoder::attention_weights(const at::Tensor& tokens,
                                                                  const Memory& memory) const {
  std::array<std::vector<at::Tensor>, 2> weights;
  at::Tensor x = embed(tokens);
  for (std::int64_t layer = 0; layer < options_.layers; ++layer) {
    const TransformerDecoderLayerImpl& each = block(layer);
    weights[0].push_back(each.self_attention_weights(x, self_call()));
    weights[1].push_back(
        each.cross_attention_weights(x, memory.states, self_call(), cross_call(memory)));
    x = each.forward(x, memory.states, self_call(), cross_call(memory));
  }
  return weights;
}

const TransformerDecoderLayerImpl& Decoder::block(std::int64_t layer) const {
  return blocks_->at<TransformerDecoderLayerImpl>(layer);
}

std::vector<at::Tensor> Decoder::hidden_matrices() const { return matrices_of(*blocks_); }

at::Tensor Decoder::embed(const at::Tensor& tokens, const KeyValueCache* cache) const {
  return at::dropout(embedded(options_, tables_, tokens, {}, cache), options_.dropout,
                     is_training());
}

at::Tensor Decoder::logits(const at::Tensor& x) const {
  return ops::linear(final_norm_->forward(x), head_);
}

AttentionOptions Decoder::self_call() const {
  return self_attention_call(options_, head_.device()).backend(backend);
}

AttentionOptions Decoder::cross_call(const Memory& memory) const {
  return AttentionOptions()
      .scale(options_.scaled ? std::nullopt : std::optional(1.0))
      .key_mask(memory.real)
      .backend(backend);
}

}  // namespace headwise::model
