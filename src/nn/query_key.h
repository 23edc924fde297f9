// The optional steps between the projections and the scores.
#pragma once

#include "headwise/nn/key_value_cache.h"
#include "headwise/ops/layers/rotary.h"
#include "ops/attention/call.h"
#include "ops/attention/heads.h"

namespace headwise::nn {

/// `q` and `k` after their RMS norm and their rotary positions, where those are asked for.
/// `cache` holds the tokens that these continue, or is null. Rotating takes any `positions` out of
/// `call`.
std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     AttentionOptions& call,
                                                     const KeyValueCache* cache = nullptr);

/// The same for all of self-attention's one `projection`, which may be overwritten.
ops::Qkv split_normed_and_rotated(const at::Tensor& projection, const ops::QkvHeads& heads,
                                  bool qk_norm, const std::optional<RotaryOptions>& rotary,
                                  AttentionOptions& call, const KeyValueCache* cache);

/// The same in operations that any transform can follow. Sizes and the offset may be symbolic.
ops::CallTensors normed_and_rotated_for_tracing(ops::CallTensors call, bool qk_norm,
                                                const std::optional<RotaryOptions>& rotary,
                                                const std::optional<c10::SymInt>& query_offset,
                                                const at::Tensor& positions);

}  // namespace headwise::nn
