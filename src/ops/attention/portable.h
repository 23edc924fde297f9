// Attention for a graph that leaves headwise: in LibTorch's operators alone, and with a batch and
// lengths that may stay symbols.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// The output or, for a call without values, the weights. `call` is from `checked_unplaced_call`.
at::Tensor portable_attention(Call call, const c10::SymInt& query_offset);

}  // namespace headwise::ops
