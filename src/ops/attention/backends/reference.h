// The definition of attention, in plain tensor operations on any device.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// What the softmax takes: [B,H,L,S], with -inf for hidden keys.
at::Tensor reference_scores(const Call& call);

/// [B,H,L,S], in `call.sum_type()`.
at::Tensor reference_weights(const Call& call);

at::Tensor reference_attention(const Call& call);

}  // namespace headwise::ops
