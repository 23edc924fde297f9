// Exact conversion between the two forms of multi-head attention. The result has its own copy
// of the weights, and the original's options, type, device, mode, gate and frozen parts.
#pragma once

#include "headwise/nn/multi_head_attention.h"
#include "headwise/nn/per_head_attention.h"

namespace headwise {

/// Throws if only some of the weights that become one parameter are frozen.
MultiHeadAttention to_fused(const PerHeadMultiHeadAttention& per_head);

/// Where heads share keys and values, each gets its own copy of their weights.
PerHeadMultiHeadAttention to_per_head(const MultiHeadAttention& fused);

}  // namespace headwise
