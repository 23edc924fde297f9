#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <vector>

#include "headwise/nn/transformer_layers.h"
#include "headwise/recipe/transformer_options.h"

namespace headwise {
namespace model {
class Stack;
}

/// A pre-norm transformer over tokens: a stack of `TransformerEncoderLayer`s, and then its `Head`.
///
/// A `key_mask` is bool [B,L], true for a real token. Padding on either side changes no result at
/// the real tokens, and may hold any number. Only a decoder takes an `answer`, int64 [B,T]: what it
/// has written so far, from the token 0 on.
/// Every function throws c10::Error on an argument that does not fit.
class TransformerImpl : public torch::nn::Cloneable<TransformerImpl>,
                        public detail::OverloadedForward {
 public:
  /// What the model keeps while it writes.
  struct Cache {
    std::vector<DecoderCache> layers;
    at::Tensor memory_mask;  ///< The `key_mask` of a decoder's input.

    std::int64_t length() const { return layers.at(0).tokens.length(); }
    /// These are as in `KeyValueCache`, for every layer.
    void select(const at::Tensor& rows);
    void truncate(std::int64_t length);
    void truncate(const at::Tensor& lengths);
  };

  /// After the same `torch::manual_seed`, both forms of attention get the same weights.
  explicit TransformerImpl(const TransformerOptions& model_options);
  /// With the given weights, as `load_state_dict` takes them, instead of random ones.
  TransformerImpl(const TransformerOptions& model_options, const StateDict& state);

  /// Integer tokens [B,L], with L at most the context -> logits. By its head, those are
  /// [B,L,vocab_size], [B,T,answer_vocab_size] or [B,1,answer_vocab_size].
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& key_mask,
                     const at::Tensor& answer = {}) const;
  at::Tensor forward(const at::Tensor& tokens) { return forward(tokens, at::Tensor()); }

  /// The embeddings and then each layer's output, all [B,L,width]. The last has been through the
  /// final norm, and is what the head is given.
  std::vector<at::Tensor> hidden_states(const at::Tensor& tokens,
                                        const at::Tensor& key_mask = {}) const;

  /// The logits [B,L,*] at each of `tokens`, which continue those in `cache`. Needs a causal model
  /// or a decoder, the fused form, and no gradients. `positions` and `key_ranges` are as in
  /// `AttentionOptions`, and serve learned and sinusoidal positions too. A window and ALiBi go by
  /// distances in the cache, so they refuse those two, and padding once a row has begun.
  at::Tensor forward(const at::Tensor& tokens, Cache& cache, const at::Tensor& key_mask = {},
                     const at::Tensor& positions = {}, const at::Tensor& key_ranges = {}) const;
  /// Only those logits [B,*] that follow each row's last real token. They mean nothing for a row
  /// that has none. The padding of `tokens` goes into the cache before them.
  at::Tensor next_logits(const at::Tensor& tokens, Cache& cache, const at::Tensor& key_mask = {});
  /// It starts with room for `capacity` tokens, by default the whole context.
  Cache make_cache(std::int64_t batch, std::optional<std::int64_t> capacity = {}) const;
  /// The cache in which a decoder answers `tokens`.
  Cache cache_for_answer(const at::Tensor& tokens, const at::Tensor& key_mask = {}) const;

  /// The weights [B,H,*,*] of each attention module.
  std::vector<at::Tensor> attention_weights(const at::Tensor& tokens,
                                            const at::Tensor& key_mask = {},
                                            const at::Tensor& answer = {});
  /// In either form. Those of the layers come first; then a decoder's self-attention in each layer,
  /// and then its cross-attention.
  MultiHeadAttentionBase& attention(std::int64_t index) const;

  /// The backend of every attention call. It is `Auto` at first, and is not saved with the model.
  Backend backend() const { return backend_; }
  void set_backend(Backend backend) { backend_ = backend; }
  at::Device device() const { return parameters().front().device(); }

  /// Copies of the weights, under names that are the same for both forms of attention.
  StateDict state_dict() const;
  /// Leaves the model unchanged if a tensor is missing, extra or misshapen.
  void load_state_dict(const StateDict& state);
  /// The weight matrices inside the layers, which are the ones that Muon suits.
  std::vector<at::Tensor> hidden_matrices() const;

  void reset() override;
  /// After the same `torch::manual_seed`, both forms and all devices get the same weights.
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  /// `causal`, `window`, `scaled`, `context` and how weights are drawn may be edited. After any
  /// other edit, calls throw.
  TransformerOptions options;

 private:
  using States = std::vector<at::Tensor>;

  /// Both give the last states, and add to any `inputs` what enters each layer.
  at::Tensor encode(const at::Tensor& tokens, const at::Tensor& key_mask,
                    States* inputs = nullptr) const;
  at::Tensor decode(const at::Tensor& answer, const at::Tensor& memory, const at::Tensor& key_mask,
                    States* inputs = nullptr) const;
  at::Tensor embed(const model::Stack& stack, const at::Tensor& tokens, const at::Tensor& key_mask,
                   const KeyValueCache* cache = nullptr, const at::Tensor& positions = {}) const;
  /// The last states of tokens that continue those in `cache`, before the final norm.
  at::Tensor continue_with(const at::Tensor& tokens, Cache& cache, AttentionOptions given) const;
  AttentionOptions self_call(const model::Stack& stack, const at::Tensor& key_mask = {}) const;
  AttentionOptions cross_call(const at::Tensor& key_mask) const;

  TransformerOptions built_ = options;
  std::shared_ptr<model::Stack> stack_;
  std::shared_ptr<model::Stack> decoder_;  // by the head: this, the next, or neither
  torch::nn::Linear classifier_{nullptr};
  Backend backend_ = Backend::Auto;
};
TORCH_MODULE(Transformer);

}  // namespace headwise
