// The optional steps between the projections and the scores.
#pragma once

#include "headwise/nn/key_value_cache.h"
#include "headwise/ops/layers/rotary.h"
#include "ops/attention/call.h"

namespace headwise::nn {

/// What `qk_norm` does to a query or a key.
at::Tensor rms_normed(const at::Tensor& x);

/// `q` and `k` after their RMS norm and their rotary positions, where those are asked for.
/// `cache` holds the tokens that these continue, or is null.
std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     const AttentionOptions& call,
                                                     const KeyValueCache* cache = nullptr);

/// The same in operations that any transform can follow. Sizes and the offset may be symbolic.
ops::CallTensors normed_and_rotated_for_tracing(ops::CallTensors call, bool qk_norm,
                                                const std::optional<RotaryOptions>& rotary,
                                                const std::optional<c10::SymInt>& query_offset);

}  // namespace headwise::nn
