#pragma once

#include <torch/nn/modules/container/modulelist.h>

#include "model/stack.h"
#include "nn/layers/normalization.h"

namespace headwise::model {

/// What an encoder made of a batch of inputs.
struct Memory {
  at::Tensor states;  // [B,S,E]
  at::Tensor real;    // [B,S], false for padding
};

/// The causal half of an encoder-decoder: `Transformer`, with cross-attention in each layer.
class Decoder : public torch::nn::Module {
 public:
  using Cache = std::vector<DecoderCache>;

  explicit Decoder(const TransformerOptions& options);

  /// Tokens [B,L], padded on the right, -> logits [B,L,vocab_size].
  at::Tensor forward(const at::Tensor& tokens, const Memory& memory) const;

  /// The logits [B,vocab_size] for what follows. Both need fused attention.
  at::Tensor next_logits(const at::Tensor& tokens, const Memory& memory, Cache& cache) const;
  Cache make_cache(const Memory& memory) const;

  /// For each layer, the weights of self-attention and those of cross-attention.
  std::array<std::vector<at::Tensor>, 2> attention_weights(const at::Tensor& tokens,
                                                           const Memory& memory) const;
  const TransformerDecoderLayerImpl& block(std::int64_t layer) const;
  std::vector<at::Tensor> hidden_matrices() const;

  Backend backend = Backend::Auto;

 private:
  at::Tensor embed(const at::Tensor& tokens, const KeyValueCache* cache = nullptr) const;
  at::Tensor logits(const at::Tensor& x) const;
  AttentionOptions self_call() const;
  AttentionOptions cross_call(const Memory& memory) const;

  TransformerOptions options_;
  Embeddings tables_;
  at::Tensor head_;
  torch::nn::ModuleList blocks_;
  std::shared_ptr<nn::Normalization> final_norm_;
};

}  // namespace headwise::model
