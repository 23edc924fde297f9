#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "headwise/nn/attention_head.h"
#include "headwise/nn/multi_head_base.h"
#include "headwise/nn/overloaded_forward.h"

namespace headwise {

/// Multi-head attention as the textbook writes it: Concat(head_1, ..., head_H) W_O.
///
/// Inputs are batch-first, [B,L,E], or [L,E] without a batch. A 3-D mask or bias is [B,L,S].
/// The constructor and every call throw c10::Error on a size, type or device that does not fit.
class PerHeadMultiHeadAttentionImpl : public torch::nn::Cloneable<PerHeadMultiHeadAttentionImpl>,
                                      public MultiHeadAttentionBase,
                                      public detail::OverloadedForward {
 public:
  PerHeadMultiHeadAttentionImpl(std::int64_t d_model, std::int64_t num_heads)
      : PerHeadMultiHeadAttentionImpl(MultiHeadAttentionOptions(d_model, num_heads)) {}
  /// In the textbook's order.
  PerHeadMultiHeadAttentionImpl(std::int64_t n_heads, std::int64_t d_k, std::int64_t d_v,
                                std::int64_t d_model)
      : PerHeadMultiHeadAttentionImpl(
            MultiHeadAttentionOptions(d_model, n_heads).d_k(d_k).d_v(d_v)) {}
  explicit PerHeadMultiHeadAttentionImpl(const MultiHeadAttentionOptions& module_options);

  /// [B,L,E], [B,S,kdim], [B,S,vdim] -> [B,L,E].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return forward(x, x, x, call);
  }
  at::Tensor forward(const at::Tensor& x) { return forward(x, x, x); }

  /// Each head's attention weights, [B,H,L,S].
  at::Tensor weights(const at::Tensor& query, const at::Tensor& key,
                     const AttentionOptions& call = {}) const;
  at::Tensor weights(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return weights(x, x, call);
  }

  /// One of `heads`, as its own type.
  AttentionHead head(std::int64_t index) const;

  void reset() override;
  void reset_parameters();
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
  void pretty_print(std::ostream& stream) const override;

  torch::nn::ModuleList heads{nullptr};
  torch::nn::Linear linear_o{nullptr};

 protected:
  Stored stored(Projection projection) const override;
};
TORCH_MODULE(PerHeadMultiHeadAttention);

}  // namespace headwise
