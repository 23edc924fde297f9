// How far each head of a model does what an induction circuit needs. docs/inspect.md defines both.
#pragma once

#include "headwise/model/transformer.h"

namespace headwise::model {

/// Of the induction task's held-out ones, so that a run's metrics and `inspect` agree.
constexpr std::int64_t kScoredSequences = 32;

/// Both are [layers,H], on the CPU.
struct HeadScores {
  at::Tensor induction;
  at::Tensor previous_token;
};

/// On int64 `tokens` [B,L], of which some come again in their row.
HeadScores head_scores(Transformer model, const at::Tensor& tokens);

}  // namespace headwise::model
