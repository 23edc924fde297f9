#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "headwise/nn/key_value_cache.h"
#include "headwise/nn/multi_head_base.h"
#include "headwise/nn/overloaded_forward.h"
#include "headwise/ops/attention.h"

namespace headwise {

/// The keys and values of a sequence that many calls attend to, such as an encoder's output.
struct ProjectedMemory {
  at::Tensor keys;    ///< [B,G,S,d_k]
  at::Tensor values;  ///< [B,G,S,d_v]
};

/// Fused multi-head attention: all heads in one projection and one attention call, then W_O.
///
/// Inputs are batch-first, [B,L,E], or [L,E] without a batch. A 3-D mask or bias is [B,L,S].
/// The constructor and every call throw c10::Error on a size, type or device that does not fit.
class MultiHeadAttentionImpl : public torch::nn::Cloneable<MultiHeadAttentionImpl>,
                               public MultiHeadAttentionBase,
                               public detail::OverloadedForward {
 public:
  MultiHeadAttentionImpl(std::int64_t d_model, std::int64_t num_heads)
      : MultiHeadAttentionImpl(MultiHeadAttentionOptions(d_model, num_heads)) {}
  /// In the textbook's order.
  MultiHeadAttentionImpl(std::int64_t n_heads, std::int64_t d_k, std::int64_t d_v,
                         std::int64_t d_model)
      : MultiHeadAttentionImpl(MultiHeadAttentionOptions(d_model, n_heads).d_k(d_k).d_v(d_v)) {}
  explicit MultiHeadAttentionImpl(const MultiHeadAttentionOptions& module_options);

  /// [B,L,E], [B,S,kdim], [B,S,vdim] -> [B,L,E].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return forward(x, x, x, call);
  }
  at::Tensor forward(const at::Tensor& x) { return forward(x, x, x); }

  /// Self-attention of the new tokens `x` over themselves and all that `cache` has seen, which
  /// they then join. `KeyValueCache::attend` says how it reads the options.
  at::Tensor forward(const at::Tensor& x, KeyValueCache& cache,
                     const AttentionOptions& call = {}) const;
  /// An empty cache with this module's heads, widths, type and device.
  KeyValueCache make_cache(const KeyValueCacheOptions& cache_options) const;

  /// Cross-attention in two steps, so that decoding projects its memory once. Both throw if the
  /// module has rotary positions.
  ProjectedMemory project_memory(const at::Tensor& key, const at::Tensor& value) const;
  at::Tensor forward(const at::Tensor& query, const ProjectedMemory& memory,
                     const AttentionOptions& call = {}) const;

  /// Each head's attention weights, [B,H,L,S].
  at::Tensor weights(const at::Tensor& query, const at::Tensor& key,
                     const AttentionOptions& call = {}) const;
  at::Tensor weights(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return weights(x, x, call);
  }

  void reset() override;
  void reset_parameters();
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
  void pretty_print(std::ostream& stream) const override;

  /// W_Q, W_K and W_V stacked, where all three inputs have the same width; else empty.
  torch::nn::Linear linear_qkv{nullptr};
  /// The three apart, where `kdim` or `vdim` differs from `d_model`; else empty.
  torch::nn::Linear linear_q{nullptr};
  torch::nn::Linear linear_k{nullptr};
  torch::nn::Linear linear_v{nullptr};
  torch::nn::Linear linear_o{nullptr};
  /// [d_k] each, with `qk_gain`.
  at::Tensor q_gain;
  at::Tensor k_gain;

 protected:
  Stored stored(Projection projection) const override;
};
TORCH_MODULE(MultiHeadAttention);

}  // namespace headwise
