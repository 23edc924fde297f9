// The torch backend: the whole contract, lowered onto LibTorch's fused kernels.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

at::Tensor torch_attention(const Call& call);

}  // namespace headwise::ops
