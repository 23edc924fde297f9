// What the two forms of multi-head attention have in common.
#pragma once

#include <torch/arg.h>
#include <torch/serialize/archive.h>

#include "headwise/nn/projections.h"
#include "headwise/ops/layers/rotary.h"

namespace headwise {

struct MultiHeadAttentionOptions {
  MultiHeadAttentionOptions(std::int64_t d_model, std::int64_t num_heads)
      : d_model_(d_model), num_heads_(num_heads) {}

  /// E, the width of the query input and of the output.
  TORCH_ARG(std::int64_t, d_model);
  /// H.
  TORCH_ARG(std::int64_t, num_heads);
  /// G, a divisor of H and by default H. Only the fused form can share keys and values.
  TORCH_ARG(std::optional<std::int64_t>, num_kv_heads);
  /// A head's width of queries and keys, and of values. The default is `d_model / num_heads`.
  TORCH_ARG(std::optional<std::int64_t>, d_k);
  TORCH_ARG(std::optional<std::int64_t>, d_v);
  /// The widths of the key and value inputs. The default is `d_model`.
  TORCH_ARG(std::optional<std::int64_t>, kdim);
  TORCH_ARG(std::optional<std::int64_t>, vdim);
  /// Whether the projections have biases.
  TORCH_ARG(bool, bias) = true;
  /// Whether W_O has a bias. If this is set, `bias` is for the other three alone.
  TORCH_ARG(std::optional<bool>, output_bias);
  /// Dropout on the weights in training mode, for calls that set none of their own.
  TORCH_ARG(double, dropout) = 0;
  /// Rotary positions for queries and keys. They skip padding and restart in each segment.
  TORCH_ARG(std::optional<RotaryOptions>, rotary);
  /// Divides each head's queries and keys by their root mean square, before any rotation.
  TORCH_ARG(bool, qk_norm) = false;
  /// Gives that norm a learned gain for the queries and one for the keys, `q_gain` and `k_gain`.
  /// All heads share them, so only the fused form has them.
  TORCH_ARG(bool, qk_gain) = false;

 public:
  bool operator==(const MultiHeadAttentionOptions&) const = default;
};

/// The names that a state dict gives to the weights, each with a `bias` beside it.
enum class WeightLayout : std::uint8_t {
  Separate,  ///< `W_q.weight`, `W_k.weight`, `W_v.weight`, `W_o.weight`.
  PerHead,   ///< `heads.0.linear_q.weight`, ..., `linear_o.weight`.
  PyTorch,   ///< `nn.MultiheadAttention`'s: `in_proj_weight`, ..., `out_proj.weight`.
  Fused,     ///< The fused module's parameters: `linear_qkv.weight`, `linear_o.weight`.
};

class MultiHeadAttentionBase : public Projections {
 public:
  /// Copies of the weights. Throws if `layout` cannot hold this module's sizes.
  StateDict state_dict(WeightLayout layout = WeightLayout::Separate) const;
  /// Takes any layout. Throws, with the module unchanged, if a tensor is missing, extra or
  /// misshapen.
  void load_state_dict(const StateDict& state);

  /// Multiplies each head's output by `gate[h]` before W_O, so 0 switches a head off. `gate` is
  /// [H] and may require a gradient; an undefined tensor removes it. It is not a parameter. It is
  /// saved as `head_gate`; weights that have none leave it as it is.
  void set_head_gate(const at::Tensor& gate);
  const at::Tensor& head_gate() const { return head_gate_; }

  /// With every default filled in. `dropout` may be edited, and in the fused form `rotary` and
  /// `qk_norm` too. After any other edit, calls throw.
  MultiHeadAttentionOptions options;
  /// What they were at first.
  const MultiHeadAttentionOptions& built() const { return built_; }

 protected:
  explicit MultiHeadAttentionBase(const MultiHeadAttentionOptions& module_options);

  /// Applies the gate to the heads' outputs side by side, [..., H * d_v].
  at::Tensor gated(const at::Tensor& concatenated) const;
  /// For `torch::save` and `torch::load`.
  void save_gate(torch::serialize::OutputArchive& archive) const;
  void load_gate(torch::serialize::InputArchive& archive);

 private:
  MultiHeadAttentionOptions built_ = options;
  at::Tensor head_gate_;
};

}  // namespace headwise
