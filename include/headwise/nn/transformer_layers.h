// The layers of a transformer: attention and an MLP, each with a norm and a residual connection.
//
// Inputs are batch-first, [B,L,E], or [L,E] without a batch. Nothing is causal unless a call's
// options say so. The constructors and every call throw c10::Error on what does not fit.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "headwise/nn/multi_head_attention.h"
#include "headwise/nn/transformer_layer_options.h"

namespace headwise {

/// What the two layers have in common. A call uses the children that the layer has then, so
/// `replace_module` takes effect; one of another type makes it throw.
class TransformerLayerBase {
 public:
  /// In either form. It gives W_Q, W_K, W_V and W_O, and has the gate.
  MultiHeadAttentionBase& self_attention() const;
  /// The weights of self-attention, [B,H,L,L].
  at::Tensor self_attention_weights(const at::Tensor& x, const AttentionOptions& call = {}) const;

  /// Copies of the weights, under names that are the same for both forms of attention.
  StateDict state_dict() const;
  /// Also takes the weights of PyTorch's layer of the same name. Throws, with the layer unchanged,
  /// if a tensor is missing, extra or misshapen.
  void load_state_dict(const StateDict& state);
  void reset_parameters();

  virtual ~TransformerLayerBase() = default;

  /// The three dropouts and `norm_first` may be edited. After any other edit, calls throw.
  TransformerLayerOptions options;
  /// What they were at first.
  const TransformerLayerOptions& built() const { return built_; }

 protected:
  explicit TransformerLayerBase(TransformerLayerOptions layer_options);

 private:
  TransformerLayerOptions built_ = options;
};

/// Self-attention, then the MLP.
class TransformerEncoderLayerImpl : public torch::nn::Cloneable<TransformerEncoderLayerImpl>,
                                    public TransformerLayerBase,
                                    public detail::OverloadedForward {
 public:
  TransformerEncoderLayerImpl(std::int64_t d_model, std::int64_t num_heads)
      : TransformerEncoderLayerImpl(TransformerLayerOptions(d_model, num_heads)) {}
  explicit TransformerEncoderLayerImpl(const TransformerLayerOptions& layer_options);

  /// [B,L,E] -> [B,L,E].
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x) { return forward(x, AttentionOptions()); }

  /// The same for new tokens that continue those in `cache`, as in `MultiHeadAttention`.
  at::Tensor forward(const at::Tensor& x, KeyValueCache& cache,
                     const AttentionOptions& call = {}) const;
  /// Throws for per-head attention, which has no cache.
  KeyValueCache make_cache(const KeyValueCacheOptions& cache_options) const;

  void reset() override;
  void pretty_print(std::ostream& stream) const override;
};
TORCH_MODULE(TransformerEncoderLayer);

/// What a decoder layer keeps while it decodes a batch of sequences.
struct DecoderCache {
  KeyValueCache tokens;
  ProjectedMemory memory;

  /// As `KeyValueCache::select`, for the memory too.
  void select(const at::Tensor& rows);
};

/// Self-attention, then cross-attention over the memory that an encoder gives, then the MLP.
class TransformerDecoderLayerImpl : public torch::nn::Cloneable<TransformerDecoderLayerImpl>,
                                    public TransformerLayerBase,
                                    public detail::OverloadedForward {
 public:
  TransformerDecoderLayerImpl(std::int64_t d_model, std::int64_t num_heads)
      : TransformerDecoderLayerImpl(TransformerLayerOptions(d_model, num_heads)) {}
  explicit TransformerDecoderLayerImpl(const TransformerLayerOptions& layer_options);

  /// [B,L,E], [B,S,memory_dim] -> [B,L,E]. The memory's padding is `cross_options.key_mask`.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& memory,
                     const AttentionOptions& self_options = {},
                     const AttentionOptions& cross_options = {}) const;
  at::Tensor forward(const at::Tensor& x, const at::Tensor& memory) {
    return forward(x, memory, AttentionOptions());
  }

  /// The same for new tokens that continue those in `cache`, over the memory that it holds.
  /// `causal`, `window` and `alibi` in `cross_options` need its `query_offset`, which is that of
  /// the sequence's first token. After an error the cache is as it was.
  at::Tensor forward(const at::Tensor& x, DecoderCache& cache,
                     const AttentionOptions& self_options = {},
                     const AttentionOptions& cross_options = {}) const;
  /// Projects the memory's keys and values, once. Throws for per-head attention.
  DecoderCache make_cache(const KeyValueCacheOptions& cache_options,
                          const at::Tensor& memory) const;

  MultiHeadAttentionBase& cross_attention() const;
  /// The weights of cross-attention, [B,H,L,S].
  at::Tensor cross_attention_weights(const at::Tensor& x, const at::Tensor& memory,
                                     const AttentionOptions& self_options = {},
                                     const AttentionOptions& cross_options = {}) const;

  void reset() override;
  void pretty_print(std::ostream& stream) const override;
};
TORCH_MODULE(TransformerDecoderLayer);

}  // namespace headwise
