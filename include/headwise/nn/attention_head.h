#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "headwise/nn/dot_product.h"
#include "headwise/nn/overloaded_forward.h"
#include "headwise/nn/projections.h"
#include "headwise/ops/attention.h"
#include "headwise/ops/layers/rotary.h"

namespace headwise {

struct AttentionHeadOptions {
  AttentionHeadOptions(std::int64_t d_model, std::int64_t d_k) : d_model_(d_model), d_k_(d_k) {}

  /// E, the width of the query input.
  TORCH_ARG(std::int64_t, d_model);
  /// The width of queries and keys.
  TORCH_ARG(std::int64_t, d_k);
  /// The width of values and of the output. The default is `d_k`.
  TORCH_ARG(std::optional<std::int64_t>, d_v);
  /// The widths of the key and value inputs. The default is `d_model`.
  TORCH_ARG(std::optional<std::int64_t>, kdim);
  TORCH_ARG(std::optional<std::int64_t>, vdim);
  /// Whether the projections have biases.
  TORCH_ARG(bool, bias) = true;
  /// Dropout on the weights in training mode, for calls that set none of their own.
  TORCH_ARG(double, dropout) = 0;
  /// Rotary positions for queries and keys. They skip padding and restart in each segment.
  TORCH_ARG(std::optional<RotaryOptions>, rotary);
  /// Divides each query and key by its root mean square, before any rotation.
  TORCH_ARG(bool, qk_norm) = false;

 public:
  bool operator==(const AttentionHeadOptions&) const = default;
};

/// One head: Attention(query W_Q, key W_K, value W_V).
///
/// Inputs are batch-first, [B,L,E], or [L,E] without a batch. The constructor and every call
/// throw c10::Error on a size, type or device that does not fit.
class AttentionHeadImpl : public torch::nn::Cloneable<AttentionHeadImpl>,
                          public Projections,
                          public detail::OverloadedForward {
 public:
  AttentionHeadImpl(std::int64_t d_model, std::int64_t d_k)
      : AttentionHeadImpl(AttentionHeadOptions(d_model, d_k)) {}
  /// In the textbook's order.
  AttentionHeadImpl(std::int64_t d_k, std::int64_t d_v, std::int64_t d_model)
      : AttentionHeadImpl(AttentionHeadOptions(d_model, d_k).d_v(d_v)) {}
  explicit AttentionHeadImpl(const AttentionHeadOptions& head_options);

  /// [B,L,E], [B,S,kdim], [B,S,vdim] -> [B,L,d_v].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& call = {}) const;
  at::Tensor forward(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return forward(x, x, x, call);
  }
  at::Tensor forward(const at::Tensor& x) { return forward(x, x, x); }

  /// The attention weights, [B,L,S].
  at::Tensor weights(const at::Tensor& query, const at::Tensor& key,
                     const AttentionOptions& call = {}) const;
  at::Tensor weights(const at::Tensor& x, const AttentionOptions& call = {}) const {
    return weights(x, x, call);
  }

  /// Copies of `linear_q.weight`, `linear_q.bias`, and the same for k and v.
  StateDict state_dict() const;
  /// Throws, with the module unchanged, if a tensor is missing, extra or misshapen.
  void load_state_dict(const StateDict& state);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  /// `dropout`, `rotary` and `qk_norm` may be edited. After any other edit, calls throw.
  AttentionHeadOptions options;
  torch::nn::Linear linear_q{nullptr};
  torch::nn::Linear linear_k{nullptr};
  torch::nn::Linear linear_v{nullptr};
  ScaledDotProductAttention attention{nullptr};

 protected:
  Stored stored(Projection projection) const override;

 private:
  void check_options() const;

  AttentionHeadOptions built_ = options;
};
TORCH_MODULE(AttentionHead);

}  // namespace headwise
