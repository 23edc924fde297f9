// The two attention modules that have no parameters.
//
// Both take what `attention` takes: [B,H,L,D], [B,L,D] or [L,D], and any of its options.
// Like every headwise module, they apply dropout only in training mode.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "headwise/nn/overloaded_forward.h"
#include "headwise/ops/attention.h"

namespace headwise {

/// softmax(Q K^T) V. Throws if `scale` is set to anything but 1.
class DotProductAttentionImpl : public torch::nn::Cloneable<DotProductAttentionImpl>,
                                public detail::OverloadedForward {
 public:
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return forward(x, x, x, call);
  }
  at::Tensor forward(const at::Tensor& x) { return forward(x, x, x); }

  /// softmax(Q K^T): [..., L, S].
  at::Tensor weights(const at::Tensor& query, const at::Tensor& key,
                     const AttentionOptions& call = {}) const;
  at::Tensor weights(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return weights(x, x, call);
  }

  void reset() override {}
  void pretty_print(std::ostream& stream) const override;
};
TORCH_MODULE(DotProductAttention);

/// softmax(Q K^T / sqrt(d_k)) V. The `scale` option replaces 1 / sqrt(d_k).
class ScaledDotProductAttentionImpl : public torch::nn::Cloneable<ScaledDotProductAttentionImpl>,
                                      public detail::OverloadedForward {
 public:
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return forward(x, x, x, call);
  }
  at::Tensor forward(const at::Tensor& x) { return forward(x, x, x); }

  /// softmax(Q K^T / sqrt(d_k)): [..., L, S].
  at::Tensor weights(const at::Tensor& query, const at::Tensor& key,
                     const AttentionOptions& call = {}) const;
  at::Tensor weights(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return weights(x, x, call);
  }

  void reset() override {}
  void pretty_print(std::ostream& stream) const override;
};
TORCH_MODULE(ScaledDotProductAttention);

}  // namespace headwise
