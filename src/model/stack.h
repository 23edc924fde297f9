// What a recipe's `model` means for any stack of layers, an encoder's or a decoder's.
#pragma once

#include "headwise/model/transformer_options.h"
#include "headwise/nn/transformer_layers.h"

namespace headwise::model {

TransformerLayerOptions layer_options(const TransformerOptions& options);

/// The options of self-attention, but for padding and the backend.
AttentionOptions self_attention_call(const TransformerOptions& options, at::Device device);

/// [vocab_size,E], and [context,E] if positions are learned.
struct Embeddings {
  at::Tensor tokens;
  at::Tensor positions;
};

/// Tokens [B,L] -> [B,L,E], with their positions. Those count only real tokens, and go on from any
/// in the cache. Throws if the tokens do not fit the mask, the cache or the context.
at::Tensor embedded(const TransformerOptions& options, const Embeddings& tables,
                    const at::Tensor& tokens, const at::Tensor& key_mask,
                    const KeyValueCache* cache);

/// Draws all weights of a stack, whose tables are `token_embedding`, `position_embedding` and
/// `head`. After the same seed, both forms of attention and all devices get the same ones.
void draw_weights(torch::nn::Module& stack, const TransformerOptions& options);

std::vector<at::Tensor> matrices_of(const torch::nn::Module& layers);

}  // namespace headwise::model
