// What a model sees of a generated task's sequence, and which of its tokens are scored.
#pragma once

#include "headwise/data/dataset.h"

namespace headwise::data {

/// The tokens of a task's prompt, before its '>'. Its answer has as many.
std::int64_t prompt_length(const DataOptions& data);

/// `sequences` is int64 [B,L+1]: `prompt_length` tokens, '>', and an answer. Each position
/// predicts the next token, but only the answer is scored; a bidirectional model sees blanks
/// in its place.
Batch task_batch(const at::Tensor& sequences, std::int64_t prompt_length, const DataOptions& data,
                 bool causal);

}  // namespace headwise::data
