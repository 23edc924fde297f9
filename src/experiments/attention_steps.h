// One attention call, step by step.
#pragma once

#include "headwise/nn/projections.h"
#include "headwise/ops/attention.h"

namespace headwise::experiments {

struct AttentionStep {
  std::string key;
  std::string title;
  at::Tensor values;
};
using AttentionSteps = std::vector<AttentionStep>;

/// `inputs` holds q, k and v. The `seed` fixes any dropout.
AttentionSteps attention_steps(const StateDict& inputs, const AttentionOptions& options,
                               std::int64_t seed);
/// Multi-head self-attention. `inputs` holds x [L,E], wq, wk and wv [H,E,width], and perhaps wo.
AttentionSteps multi_head_steps(const StateDict& inputs, AttentionOptions options,
                                std::int64_t seed);

}  // namespace headwise::experiments
