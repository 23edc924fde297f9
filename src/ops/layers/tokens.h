// The two ends of a language model. LibTorch's own operators take several passes and parallel
// regions for each, which a small model's step notices.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// Tokens [..., L] -> their rows of `table` [..., L, E], plus `positions` [L, E] if it is defined.
at::Tensor embedding(const at::Tensor& table, const at::Tensor& tokens,
                     const at::Tensor& positions = {});

/// The cross-entropy of logits [..., classes], summed over the `targets` that are not `ignored`,
/// which is negative.
at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                std::int64_t ignored);

}  // namespace headwise::ops
