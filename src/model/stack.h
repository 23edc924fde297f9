#pragma once

#include <torch/nn/modules/container/modulelist.h>

#include "headwise/nn/transformer_layers.h"
#include "headwise/recipe/transformer_options.h"
#include "nn/layers/normalization.h"

namespace headwise::model {

/// The weights of an encoder or a decoder: embeddings, layers, a final norm, and any output layer.
class Stack : public torch::nn::Cloneable<Stack> {
 public:
  Stack(const TransformerOptions& options, bool is_decoder);

  /// Tokens [B,L] -> [B,L,E], with their positions. Those count only real tokens, and go on from
  /// any in the cache, unless they are `given` beside one. Throws if the tokens do not fit the
  /// mask, the cache or the `context`.
  at::Tensor embed(const at::Tensor& tokens, const at::Tensor& key_mask, const KeyValueCache* cache,
                   std::int64_t context, const at::Tensor& given = {}) const;
  template <class Layer = TransformerEncoderLayerImpl>
  const Layer& block(std::int64_t layer) const {
    return blocks->at<Layer>(layer);
  }

  void reset() override;

  at::Tensor token_embedding;     // [tokens, E]
  at::Tensor position_embedding;  // [context, E], if learned
  at::Tensor head;                // [tokens, E]; the embedding itself if tied
  torch::nn::ModuleList blocks{nullptr};
  std::shared_ptr<nn::Normalization> final_norm;

 private:
  TransformerOptions options_;
  bool is_decoder_;
};

/// The options of self-attention, but for padding and the backend.
AttentionOptions self_attention_call(const TransformerOptions& options, at::Device device);

/// After the same seed, both forms of attention and all devices get the same weights.
void draw_weights(Stack& stack, const TransformerOptions& options);

}  // namespace headwise::model
