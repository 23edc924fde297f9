#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/pimpl.h>

#include <vector>

#include "headwise/model/transformer_options.h"
#include "headwise/nn/key_value_cache.h"
#include "headwise/nn/multi_head_base.h"
#include "headwise/nn/overloaded_forward.h"

namespace headwise {

/// A pre-norm transformer over tokens, built from `TransformerEncoderLayer`s.
///
/// A `key_mask` is bool [B,L], true for a real token. Padding on either side changes no result at
/// the real tokens, and may hold any number.
/// Every function throws c10::Error on an argument that does not fit.
class TransformerImpl : public torch::nn::Cloneable<TransformerImpl>,
                        public detail::OverloadedForward {
 public:
  /// One cache for each layer.
  using Cache = std::vector<KeyValueCache>;

  explicit TransformerImpl(const TransformerOptions& model_options);
  /// With the given weights, as `load_state_dict` takes them, instead of random ones.
  TransformerImpl(const TransformerOptions& model_options, const StateDict& state);

  /// Integer tokens [B,L], with L at most the context -> logits [B,L,vocab_size].
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& key_mask) const;
  at::Tensor forward(const at::Tensor& tokens) { return forward(tokens, at::Tensor()); }

  /// The embeddings and then each layer's output, all [B,L,width]. The last has been through the
  /// final norm, and is what the logits are computed from.
  std::vector<at::Tensor> hidden_states(const at::Tensor& tokens,
                                        const at::Tensor& key_mask = {}) const;

  /// The logits [B,vocab_size] for what follows `tokens`, which continue those in `cache`.
  /// Needs a causal model in the fused form, and no gradients. They follow each row's last real
  /// token, and mean nothing for a row that has none. With a window or ALiBi, whose distances would
  /// count it, padding is refused once a row has begun.
  at::Tensor next_logits(const at::Tensor& tokens, Cache& cache, const at::Tensor& key_mask = {});
  /// It starts with room for `capacity` tokens, by default the whole context.
  Cache make_cache(std::int64_t batch, std::optional<std::int64_t> capacity = {}) const;

  /// For each layer, the attention weights [B,H,L,L].
  std::vector<at::Tensor> attention_weights(const at::Tensor& tokens,
                                            const at::Tensor& key_mask = {});
  /// A layer's attention module, in either form.
  MultiHeadAttentionBase& attention(std::int64_t layer) const;

  /// The backend of every attention call. It is `Auto` at first, and is not saved with the model.
  Backend backend() const { return backend_; }
  void set_backend(Backend backend) { backend_ = backend; }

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
  at::Tensor embed(const at::Tensor& tokens, const at::Tensor& key_mask,
                   const KeyValueCache* cache = nullptr) const;
  at::Tensor normed(const at::Tensor& x) const;
  at::Tensor logits(const at::Tensor& hidden) const;
  AttentionOptions attention_call(const at::Tensor& key_mask) const;

  TransformerOptions built_ = options;
  at::Tensor token_embedding_;     // [vocab_size, E]
  at::Tensor position_embedding_;  // [context, E], if learned
  at::Tensor head_;                // [vocab_size, E], if not tied
  torch::nn::ModuleList blocks_{nullptr};
  std::shared_ptr<torch::nn::Module> final_norm_;
  Backend backend_ = Backend::Auto;
};
TORCH_MODULE(Transformer);

}  // namespace headwise
