// The optional steps between the projections and the scores.
#pragma once

#include "headwise/nn/key_value_cache.h"
#include "headwise/ops/rotary.h"

namespace headwise::nn {

/// `q` and `k` after their RMS norm and their rotary positions, where those are asked for.
/// `cache` holds the tokens that these continue, or is null.
std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     const AttentionOptions& call,
                                                     const KeyValueCache* cache = nullptr);

}  // namespace headwise::nn
