// A call's options as tensors, for the backends that are made of tensor operations.
// Each result broadcasts to [B,H,L,S], and is undefined where its options are not in use.
#pragma once

#include <limits>

#include "ops/attention/call.h"

namespace headwise::ops {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

/// True where `causal`, `window`, a mask, segments or `key_ranges` hide a key.
at::Tensor hidden_keys(const Call& call);

/// Between the scores and a table shaped like `relative_bias`. It goes by way of the diagonals, or
/// an entry's gradient would be one sum of up to L x S terms, and lose its digits.
class Diagonals {
 public:
  explicit Diagonals(const Call& call);

  /// [1,H,L,S].
  at::Tensor spread(const at::Tensor& table) const;
  /// The transpose of that, for `scores` [B,H,L,S].
  at::Tensor summed_like(const at::Tensor& table, const at::Tensor& scores) const;

 private:
  c10::SymInt queries_;
  c10::SymInt keys_;
  at::Tensor entries_;    // [L + S]: of each diagonal
  at::Tensor of_scores_;  // [L * S]: each one's diagonal
};

/// Both biases plus ALiBi, in `call.sum_type()`.
at::Tensor total_bias(const Call& call);

/// True where dropout removes a weight: the kernel's pattern, on any device.
at::Tensor dropped_weights(const Call& call);

/// Keys or values with zeros for padding, since even a weight of 0 would let a NaN through.
at::Tensor without_padding(const Call& call, const at::Tensor& x);

/// Keys or values, [B,G,S,*] -> [B,H,S,*].
at::Tensor repeat_kv_heads(const Call& call, const at::Tensor& x);

/// Both of those, in `call.sum_type()`. An undefined `x` is passed on.
at::Tensor for_each_query_head(const Call& call, const at::Tensor& x);

}  // namespace headwise::ops
