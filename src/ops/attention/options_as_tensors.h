// A call's options as tensors, for the backends that are made of tensor operations.
// Each result broadcasts to [B,H,L,S], and is undefined where its options are not in use.
#pragma once

#include <limits>

#include "ops/attention/call.h"

namespace headwise::ops {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

/// True where `causal`, `window`, `mask`, `key_mask` or `segments` hides a key.
at::Tensor hidden_keys(const Call& call);

/// `bias` plus ALiBi, in `call.sum_type()`.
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
